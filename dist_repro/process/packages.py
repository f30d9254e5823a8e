"""Tells libraries from the user's code by what a package is, and never by where it is installed."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig

#: Large libraries whose globals hold no generator that a dataset draws from. Searching them would take seconds.
_KNOWN = frozenset(
    """accelerate albumentations cv2 datasets dist_repro fsspec h5py jax keras kornia lhotse librosa lightning
    matplotlib monai numba numpy pandas PIL pyarrow pydantic pytorch_lightning scipy skimage sklearn tensorflow timm
    tokenizers torch torchaudio torchdata torchvision tqdm transformers webdataset""".split()  # noqa: SIM905
)


def top(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


@functools.cache
def is_standard(package: str) -> bool:
    """Whether it is part of Python. A user's `code.py` or `random.py` is not."""
    module = sys.modules.get(package)
    filename = getattr(module, "__file__", None)
    if not isinstance(filename, str):
        return package != "__main__" and module is not None and not hasattr(module, "__path__")
    inside = os.path.relpath(filename, sysconfig.get_path("stdlib")).split(os.sep)
    return inside[0] not in ("..", "site-packages", "dist-packages")


def is_versioned(package: str) -> bool:
    """Whether it has a `__version__`. Published libraries nearly always do, and a script's helpers hardly ever."""
    return package != "__main__" and "__version__" in getattr(sys.modules.get(package), "__dict__", ())


def is_known_library(package: str) -> bool:
    """Whether it is part of Python, or a large library that we know. A user's own `datasets.py` has no version."""
    return is_standard(package) or (package in _KNOWN and is_versioned(package))
