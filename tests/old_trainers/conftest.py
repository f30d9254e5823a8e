import os

from tests.torch.conftest import three  # noqa: F401

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
