"""The script's live variables, and the attributes of its objects, as text that another run can be compared with."""

from __future__ import annotations

import dis
import functools
import itertools
import json
import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from dist_repro import objects
from dist_repro.frameworks import is_instance
from dist_repro.process import secrets
from dist_repro.process.frames import running
from dist_repro.state import signatures
from dist_repro.trace import fingerprints

#: How a value that is not shown begins, and one that has the shapes of the weights.
HASHED, LIKE_WEIGHTS = "#", "#weights "
_MAX_VALUES, _MAX_ITEMS, _MAX_DEPTH, _MAX_ELEMENTS = 2000, 64, 4, 4096


class Variable(NamedTuple):
    name: str
    value: Any
    #: The file and the line at which it is first assigned.
    place: str


@functools.lru_cache(256)
def _assignments(code: CodeType) -> dict[str, int]:
    starts, line, found = dict(dis.findlinestarts(code)), code.co_firstlineno, dict[str, int]()
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname.startswith("STORE_") and instruction.opname != "STORE_ATTR":
            for name in instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]:
                found.setdefault(name, line)
    return found


def live() -> list[Variable]:
    """The variables of the user's functions that are running, innermost first, and of their modules."""
    found: dict[str, Variable] = {}
    frames = [frame for frame, _ in running() if not objects.is_machinery(frame.f_globals)]
    for frame, names in [*((one, one.f_locals) for one in frames), *((one, one.f_globals) for one in frames)]:
        file, lines = os.path.basename(frame.f_code.co_filename), _assignments(frame.f_code)
        for name, value in list(names.items()):
            if not name.startswith("__") and name not in found:
                found[name] = Variable(name, value, f"{file}:{lines[name]}" if name in lines else file)
    return list(found.values())


def _parts(node: objects.Node[str]) -> list[tuple[str, object]]:
    value, cls = node.value, type(node.value)
    if issubclass(cls, dict):
        items = list(dict.items(value)) if len(value) <= _MAX_ITEMS else []
        return [(f"[{key!r}]", item) for key, item in items if type(key) in (str, int)]
    if cls in (list, tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)] if len(value) <= 8 else []
    if cls in signatures.SCALARS or issubclass(cls, (type, ModuleType, FunctionType, MethodType)):
        return []
    is_module = is_instance(value, "torch.nn", "Module")
    if not is_module and objects.package_of(cls.__module__) in objects.MACHINERY:
        return []
    # Exempt attributes count too: one that training does read is what makes a resume differ.
    attributes = objects.attributes_of(value)
    return [(f".{name}", item) for name, item in attributes.items() if not (is_module and name.startswith("_"))]


def reachable(variables: list[Variable]) -> Iterator[Variable]:
    """The variables and what they hold, each under its shortest path."""
    places = {one.name: one.place for one in variables}
    nodes = objects.walk([(one.name, one.value) for one in variables], _parts, max_depth=_MAX_DEPTH)
    for node in itertools.islice(nodes, _MAX_VALUES):
        root = [node, *node.ancestors()][-1]
        yield Variable(node.path, node.value, places[root.path])


def _is_plain_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor") and type(value).__name__ == "Tensor" and not value.is_sparse


def _text(name: str, value: Any) -> str | None:
    cls = type(value)
    if value is None or cls in (bool, float) or (cls is int and abs(value) < 1 << 128):
        return repr(value)
    if cls is str:
        if len(value) > 40:
            return None
        is_secret = secrets.masks_by_name(name, value) or secrets.masked(value) != value
        return secrets.MASK if is_secret else repr(value)
    if _is_plain_tensor(value) and not (value.dim() or value.requires_grad or value.is_meta):
        return repr(value.item())
    if is_instance(value, "numpy.random", "Generator"):
        return HASHED + fingerprints.of(value.bit_generator.state).result()
    if is_instance(value, "torch", "Generator") or is_instance(value, "numpy.random", "RandomState"):
        return HASHED + fingerprints.of(value.get_state()).result()
    if cls is list and len(value) > 8:
        return f"a list of {len(value)}"
    if signatures.is_array(value) and all(isinstance(size, int) for size in value.shape):
        small = math.prod(value.shape) <= _MAX_ELEMENTS
        return HASHED + fingerprints.of(value).result() if small and "torch" not in cls.__module__ else None
    return None


def _shapes(weights: Sequence[Any]) -> set[tuple[int, ...]]:
    """The shapes by which a copy of the weights is known. A bias has the shape of too many other things."""
    shapes = [tuple(weight.shape) for weight in weights]
    telling = {shape for shape in shapes if len(shape) > 1} or set(shapes)
    return {shape for shape in (*telling, (sum(map(math.prod, shapes)),)) if math.prod(shape) > 1}


def _like_weights(value: Any, shapes: Collection[tuple[int, ...]]) -> str | None:
    """A hash of a copy or an average of the weights: an array with the shape of one, or a dict or list of them."""
    cls = type(value)
    items = dict.values(value) if issubclass(cls, dict) else value if cls in (list, tuple) else [value]
    if not shapes or len(items) > _MAX_VALUES:
        return None
    arrays = [one for one in items if signatures.is_array(one) and type(one).__name__ != "Parameter"]
    alike = [one for one in arrays if not getattr(one, "is_nested", False) and tuple(one.shape) in shapes]
    return LIKE_WEIGHTS + fingerprints.of(list(map(start_of, alike))).result() if alike else None


def start_of(array: Any) -> Any:
    """Only the start of a large tensor. That shows whether it was restored."""
    is_long = _is_plain_tensor(array) and array.numel() > _MAX_ELEMENTS and array.is_contiguous()
    return array.view(-1)[:_MAX_ELEMENTS] if is_long else array


def record(home: Path, rank: int, step: int, variables: list[Variable], weights: Sequence[Any] = ()) -> None:
    shapes, found = _shapes(weights), {}
    for name, value, place in variables:
        if (text := _like_weights(value, shapes) or _text(name, value)) is not None:
            found[name] = [text, place]
    with open(home / f"variables-{rank:05d}.jsonl", "a") as file:
        print(json.dumps([step, found]), file=file)


def recorded(home: Path, rank: int) -> dict[int, dict[str, list[str]]]:
    """By step and name, the value and the place. Of a repeated step, the later record counts."""
    path = home / f"variables-{rank:05d}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return dict(json.loads(line) for line in lines if line.endswith("\n"))
