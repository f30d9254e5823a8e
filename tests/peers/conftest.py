import os

from tests.torch.conftest import release, three  # noqa: F401

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
