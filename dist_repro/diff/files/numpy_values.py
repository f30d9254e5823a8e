"""NumPy's arrays and scalars, from a pickle or a .npy file, whatever their layout and byte order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dist_repro.diff.files import pickles
from dist_repro.diff.files.pickles import Call
from dist_repro.diff.files.spans import Span
from dist_repro.diff.files.values import Object, Tensor

SCALAR = "NumPy scalar"
_ARRAY = "NumPy array"
#: The x87's long double fills this many bytes, and the rest are whatever was in memory.
_X87_BYTES, _X87_MANTISSA = 10, 63


def _dtype(call: Call) -> np.dtype[Any] | None:
    """None for a type whose elements are pickled one by one."""
    if call.name != "numpy.dtype":
        return None
    _, byte_order, subarray, names, fields, size, _, _, *extra = call.state
    code = call.arguments[0]
    if names is not None:
        formats = [_dtype(fields[name][0]) for name in names]
        if any(one is None for one in formats):
            return None
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if subarray is not None:
        return None if (base := _dtype(subarray[0])) is None else np.dtype((base, subarray[1]))
    if code[0] in "mM":
        unit, count, *_ = extra[0][1]
        code = f"{code}[{count}{unit.decode()}]"
    dtype = np.dtype(code).newbyteorder(byte_order)
    return None if dtype.hasobject else dtype


def _raw(array: NDArray[Any]) -> NDArray[Any]:
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    if array.dtype.char in "gG" and np.finfo(array.dtype).nmant == _X87_MANTISSA:
        array = array.copy()
        array.reshape(-1).view(np.uint8).reshape(-1, np.dtype("g").itemsize)[:, _X87_BYTES:] = 0
    return array.view(f"V{array.itemsize}")


def _value(read: Callable[[], NDArray[Any]], kind: str) -> object:
    """An array of records is compared field by field, since the gaps between them hold no values."""
    array = read()
    if array.dtype.names is not None:
        fields = {name: _value(lambda name=name: read()[name], kind) for name in array.dtype.names}  # type: ignore[misc]
        return Object(f"{kind} of records {array.shape}", fields)
    dtype = array.dtype.newbyteorder("<")
    return Tensor(dtype.name if dtype.kind in "biufcmM" else dtype.str, array.shape, lambda: _raw(read()), kind)


def _array(data: Span, dtype: np.dtype[Any], shape: Sequence[int], fortran: bool, kind: str = _ARRAY) -> object:
    if math.prod(shape) * dtype.itemsize != data.size:
        raise ValueError("an array does not have the size of its data")
    return _value(lambda: np.ndarray(shape, dtype, data.view(), order="F" if fortran else "C"), kind)


def _pickled(shape: tuple[int, ...], pickled_dtype: Call, fortran: bool, data: Any, kind: str = _ARRAY) -> object:
    if (dtype := _dtype(pickled_dtype)) is None or isinstance(data, list):
        return Object(f"{kind} {shape}", {"": data, "dtype": pickled_dtype})
    return _array(Span.of(bytes(data)), dtype, shape, fortran, kind)


def _reconstructed(call: Call) -> object:
    cls = call.arguments[0].name
    if cls == "numpy.ndarray":
        return _pickled(*call.state[1:])
    if isinstance(call.state, tuple) and len(call.state) >= 5 and isinstance(call.state[2], Call):
        return Object(cls, {"": _pickled(*call.state[1:5]), "state": call.state[5:]})
    return None


def _masked(call: Call) -> object:
    _, shape, dtype, fortran, data, mask, fill_value = call.state
    if len(mask) == math.prod(shape):
        mask = _array(Span.of(mask), np.dtype(bool), shape, fortran)
    parts = {"": _pickled(shape, dtype, fortran, data), "mask": mask, "fill_value": fill_value}
    return Object(call.arguments[0].name, parts)


def _from_buffer(call: Call) -> object:
    data, dtype, shape, order, *axes = call.arguments
    array = _pickled(shape, dtype, order == "F", data)
    if not axes or axes[0] is None:
        return array
    if not isinstance(array, Tensor):
        return None
    return array._replace(shape=tuple(shape[axis] for axis in axes[0]), read=lambda: array.read().transpose(axes[0]))


#: By the name of the function that a pickle calls. Each returns None for a call that it does not understand.
REBUILDERS: dict[str, Callable[[Call], object]] = {
    "numpy._core.multiarray._reconstruct": _reconstructed,
    "numpy._core.multiarray.scalar": lambda call: _pickled((), call.arguments[0], False, call.arguments[1], SCALAR),
    "numpy._core.numeric._frombuffer": _from_buffer,
    "numpy.ma.core._mareconstruct": _masked,
}


def read_npy(span: Span) -> object:
    """Several arrays that were saved into one open file make a list."""
    file, arrays = span.open(), []
    while file.tell() < span.size:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if dtype.hasobject:
            arrays.append(pickles.load(file))
        else:
            data = span.part(file.tell(), math.prod(shape) * dtype.itemsize)
            arrays.append(_array(data, dtype, shape, fortran, kind=""))
            file.seek(file.tell() + data.size)
    return arrays[0] if len(arrays) == 1 else arrays
