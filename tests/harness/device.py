"""The device of the tests that scripts/gpu runs. Elsewhere it is the CPU, sent down the paths of a GPU."""

import os
from contextlib import contextmanager

import pytest

from dist_repro.torch import devices

DEVICE = os.environ.get("TEST_DEVICE", "cpu")


@contextmanager
def gpu_paths():
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            patch.setattr(devices, "is_gpu", lambda tensor: True)
        yield patch
