"""torch's tensors from a pickle. Their device, strides and `requires_grad` are no part of their value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dist_repro.diff.files import pickles, values
from dist_repro.diff.files.pickles import Call
from dist_repro.diff.files.spans import Span
from dist_repro.diff.files.values import Object, Tensor, raw_type

_KIND = "tensor"
_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
}
#: What a DTensor's mesh and spec hold of the process that saved them.
_OF_THE_PROCESS = frozenset(
    {"_hash", "_thread_id", "_dim_group_infos", "_dim_group_names", "_pg_registry", "_flatten_mapping"}
    | {"_root_mesh", "_parent_mesh", "device_type", "_device_type", "tensor_meta"}
)


class Storage(NamedTuple):
    dtype: str
    key: str
    #: By key, all of the file's storages. The oldest format has them after the pickle.
    spans: Mapping[str, Span]

    @classmethod
    def of(cls, identifier: Any, spans: Mapping[str, Span]) -> Storage:
        """From the identifier that stands for it in a pickle."""
        _, kind, key, *_ = identifier
        name = kind.name.rpartition(".")[2].removesuffix("Storage")
        return cls(_STORAGES.get(name, name.lower()), key, spans)

    def whole(self) -> Tensor:
        span = self.spans[self.key]
        return values.stored(span, self.dtype, [span.size // raw_type(self.dtype).itemsize])


def _with_signs(array: NDArray[Any], dtype: str, conj: bool, neg: bool) -> NDArray[Any]:
    """Carry out the conjugation and negation that a view has put off."""
    once = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)].copy()
    flat = once.reshape(-1)
    if "int" in dtype:
        np.negative(flat.view(dtype), out=flat.view(dtype), where=neg)
    else:
        last_bytes = flat.view(np.uint8).reshape(len(flat), array.itemsize)
        last_bytes[:, -1] ^= 0x80 * (neg != conj)
        if dtype.startswith("complex"):
            last_bytes[:, array.itemsize // 2 - 1] ^= 0x80 * neg
    return np.broadcast_to(once, array.shape)


def _view(
    storage: Storage, offset: int, shape: Sequence[int], strides: Sequence[int], conj: bool = False, neg: bool = False
) -> Tensor:
    raw, span = raw_type(storage.dtype), storage.spans[storage.key]
    if not all(shape):
        return Tensor(storage.dtype, tuple(shape), lambda: np.empty(shape, raw), _KIND)
    if min([0, *shape, *strides]) < 0:
        raise ValueError("a tensor has a negative size or stride")
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    used = span.part(offset * raw.itemsize, reach * raw.itemsize)

    def read() -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, raw, used.view(), 0, [stride * raw.itemsize for stride in strides])
        return _with_signs(array, storage.dtype, conj, neg) if conj or neg else array

    return Tensor(storage.dtype, tuple(shape), read, _KIND)


def _dense(call: Call) -> Tensor | None:
    storage, offset, shape, strides, *rest = call.arguments
    rest = rest[2:]  # after requires_grad and the hooks, which are always empty
    if call.name.endswith("v3"):
        storage = storage._replace(dtype=rest.pop(0).name.removeprefix("torch."))
    flags = dict(rest.pop() or {}) if rest else {}
    if rest or flags.keys() - {"conj", "neg"} or call.state is not None:
        return None
    return _view(storage, offset, shape, strides, **flags)


def _with_attributes(name: str, tensor: object, state: object) -> Object:
    attributes = pickles.attributes(state)
    return Object(name, {"": tensor, **({"state": state} if attributes is None or "" in attributes else attributes)})


def _parameter(call: Call) -> object:
    tensor, _, _, *state = call.arguments
    return _with_attributes("torch.Tensor", tensor, *state) if any(state) else tensor


def _subclass(call: Call) -> object:
    function, cls, arguments, state = call.arguments
    tensor = _with_attributes(cls.name, function(*arguments), state)
    if cls.name.startswith("torch.distributed.") and "_spec" in tensor.parts:
        tensor.parts["_spec"] = _without_process(tensor.parts["_spec"])
    return tensor


def _without_process(value: Any) -> object:
    if not isinstance(value, Call) or (attributes := value.attributes()) is None:
        return value
    parts = {name: part for name, part in attributes.items() if name not in _OF_THE_PROCESS}
    if value.name.endswith("Spec"):
        parts["mesh"] = _without_process(parts.get("mesh"))
    return Object(value.name, parts)


def _wrapper(call: Call) -> object:
    _, dtype, shape, _, _, layout, *_ = call.arguments
    return Object("tensor wrapper", {"dtype": dtype, "shape": shape, "layout": layout})


def _quantized(call: Call) -> object:
    storage, offset, shape, strides, scheme, *_ = call.arguments
    if "x" in storage.dtype:  # several values to a byte
        integers: object = (storage, offset, shape, strides)
    else:
        integers = _view(storage._replace(dtype=storage.dtype.removeprefix("q")), offset, shape, strides)
    return Object(f"{storage.dtype} tensor", {"": integers, "quantization": scheme})


def _coalesced(indices: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
    """Sort a sparse tensor's entries, and add those of one index in their order, if NumPy has their type."""
    where = indices.read().view("<i8")
    order = np.lexsort(where[::-1]) if len(where) else np.arange(where.shape[1])
    where, what = where[:, order], entries.read()[order]
    is_first = np.ones(len(order), bool)
    if entries.dtype in np.sctypeDict:
        is_first[1:] = (where[:, 1:] != where[:, :-1]).any(axis=0)
    where, sums = where[:, is_first].view("V8"), what[is_first]
    if not is_first.all():
        with np.errstate(all="ignore"):
            np.add.at(sums.view(entries.dtype), is_first.cumsum()[~is_first] - 1, what[~is_first].view(entries.dtype))
    return Tensor("int64", where.shape, lambda: where), Tensor(entries.dtype, sums.shape, lambda: sums)


def _sparse(call: Call) -> object:
    layout, parts = call.arguments
    name = layout.arguments[0]
    if name != "torch.sparse_coo":
        return Object(name, dict(zip(("compressed_indices", "plain_indices", "values", "size"), parts)))
    indices, entries = map(_dense, parts[:2])
    if indices is None or entries is None:
        return None
    return Object(name, dict(zip(("indices", "values", "size"), (*_coalesced(indices, entries), parts[2]))))


#: By the name of the function that a pickle calls. Each returns None for a call that it does not understand.
REBUILDERS: dict[str, Callable[[Call], object]] = {
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}
