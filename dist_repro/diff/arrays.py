"""Says by how much two arrays differ."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dist_repro.process.memory import Data


def elements(data: Data, dtype: str) -> NDArray[np.generic] | None:
    """The values as a flat array, or None for a type that NumPy lacks."""
    if dtype == "bfloat16":
        return np.frombuffer(np.frombuffer(data, "<u2").astype("<u4") << 16, "<f4")
    try:
        return np.frombuffer(data, dtype)
    except TypeError:
        return None


def difference(left: NDArray[np.generic] | None, right: NDArray[np.generic] | None) -> str:
    """Describe how two results of `elements` differ, given that their stored bytes do."""
    if left is None or right is None:
        return "other bytes"
    raw = f"V{left.dtype.itemsize}"
    unequal = left.view(raw) != right.view(raw)
    if not unequal.any():
        return "equal values in another memory layout or on another kind of device"
    text = f"{int(unequal.sum()):,} of {left.size:,} elements"
    if left.dtype.kind not in "iuf":
        return text
    with np.errstate(all="ignore"):
        return f"{text}, by at most {np.abs(left[unequal].astype(float) - right[unequal]).max():.3g}"
