"""Says by how much two arrays differ."""

from __future__ import annotations

from typing import Any

import numpy as np


def elements(data: Any, dtype: str) -> Any:
    """The values as a flat array, or None for a type that NumPy lacks."""
    if dtype == "bfloat16":
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    try:
        return np.frombuffer(data, dtype)
    except TypeError:
        return None


def difference(left: Any, right: Any) -> str:
    """Describe how two results of `elements` differ, given that their stored bytes do."""
    if left is None:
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
