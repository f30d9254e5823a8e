"""Turns a pickle's calls into values. A call that is not understood keeps all of its parts."""

from __future__ import annotations

from typing import Any, Callable

from dist_repro.diff.files import numpy_values, torch_values
from dist_repro.diff.files.pickles import Call
from dist_repro.diff.files.torch_values import Storage
from dist_repro.diff.files.values import Object


class Ordered(dict[Any, object]):
    """A mapping whose order is part of its value."""


def _is_tensor(value: object) -> bool:
    return isinstance(value, Call) and value.name in torch_values.REBUILDERS


def _ordered_dict(call: Call) -> object:
    """A state_dict is loaded by name, so its order does not count. Its `_metadata` has the modules' versions."""
    attributes = call.attributes()
    if call.arguments or attributes is None or attributes.keys() - {"_metadata"}:
        return None
    return call.items if attributes or all(map(_is_tensor, call.items.values())) else Ordered(call.items)


_REBUILDERS: dict[str, Callable[[Call], object]] = {
    **numpy_values.REBUILDERS,
    **torch_values.REBUILDERS,
    "collections.OrderedDict": _ordered_dict,
}


def _object(call: Call) -> Object:
    attributes = call.attributes()
    parts = {"(arguments)": call.arguments, "(keywords)": call.keywords, "(elements)": call.elements}
    kept: dict[Any, object] = {name: part for name, part in parts.items() if part}
    if call.items:
        kept[""] = Ordered(call.items) if call.name == "collections.OrderedDict" else call.items
    if attributes is None or attributes.keys() & {"", "(state)", *parts}:
        return Object(call.name, {**kept, "(state)": call.state})
    if type(attributes.get("_modules")) is dict:  # a Sequential calls them in this order
        attributes["_modules"] = Ordered(attributes["_modules"])
    return Object(call.name, {**kept, **attributes})


def rebuild(value: object) -> object:
    """Only the outermost value is rebuilt, so that shared values and cycles stay as they are."""
    if isinstance(value, Call):
        rebuilder = _REBUILDERS.get(value.name)
        rebuilt = rebuilder(value) if rebuilder else None
        return _object(value) if rebuilt is None else rebuild(rebuilt)
    return value.whole() if isinstance(value, Storage) else value
