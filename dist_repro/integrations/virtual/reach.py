"""Finds the objects besides the weights that a turn may change, and gives each a cell and a name."""

from __future__ import annotations

import functools
import io
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch

from dist_repro import objects
from dist_repro.checkpoint import leaves
from dist_repro.errors import ReproError
from dist_repro.integrations import listeners
from dist_repro.integrations.trainer_state import Part
from dist_repro.integrations.user_code import VARIABLES, Use, UserCode, variables_of
from dist_repro.integrations.virtual import cells
from dist_repro.integrations.virtual.cells import Cell
from dist_repro.process.counters import is_iterator
from dist_repro.rng import global_generators
from dist_repro.state import signatures
from dist_repro.state.sorts import Sort, Sorter
from dist_repro.torch import private
from dist_repro.torch.state.inspector import is_part
from dist_repro.torch.state.tensors import is_sharded

#: What has more items or bytes is costly to follow, so that is done only as far as the step's code uses it.
_LONG, _LARGE = 64, 1 << 20

Place = tuple[Cell, str]
#: By place, what it holds for one rank.
Contents = dict[Place, Any]


def _of_object(owner: Any, exempt: Container[str] = ()) -> Cell:
    has_slots = any("__slots__" in vars(cls) for cls in type(owner).__mro__ if listeners.is_users(cls))
    view = functools.partial(objects.attributes_of if has_slots or not hasattr(owner, "__dict__") else vars, owner)

    def assign(name: str, value: object) -> None:
        if value is not ...:
            objects.set_attribute(owner, name, value)
        elif name in view():
            object.__delattr__(owner, name)

    own = objects.exempt_names(type(owner), view())
    return cells.Variables(owner, view, assign, lambda name: name not in exempt and name not in own)


def _of_mapping(owner: object, values: Any, exempt: Container[str] = ()) -> Cell:
    """A buffer that a turn has added stays, since the module knows of it in other places too."""

    def assign(name: str, value: object) -> None:
        if value is not ... or not isinstance(values, dict):
            values[name] = value

    return cells.Variables(owner, lambda: dict(values), assign, lambda name: name not in exempt)


class Reach:
    def __init__(self, model: torch.nn.Module, parts: Mapping[str, Part]) -> None:
        owners = [part.owner for part in parts.values()]
        self._code = UserCode(model, owners, only_steps=True)
        variables = variables_of(self._code, UserCode(model, owners))
        self._variables = _of_mapping(variables, variables.__dict__)
        self.sorter = Sorter()
        self.sorter.home.update(self._code.home)
        #: By name, what is never looked into, or only in a way of its own.
        self._fixed: dict[str, object] = {
            **dict(model.named_modules(prefix="model")),
            **dict(model.named_parameters(prefix="model")),
            "the trainer": getattr(model, "_trainer", None),
        }
        self._roots = {label: _of_object(part.owner, part) for label, part in parts.items()}
        self._roots[VARIABLES] = self._variables
        self._modules: set[int] = set()
        self._add_modules("model", model, has_own_buffers=False)
        #: By id, all cells, and all objects that any rank reaches.
        self.cells: dict[int, Cell] = {}
        self.known: dict[int, object] = {}
        #: The objects that all ranks reach, by name, and their names by id.
        self.named: dict[str, object] = {}
        self.names: dict[int, str] = {}
        self.find([])

    def _add_modules(self, prefix: str, model: torch.nn.Module, *, has_own_buffers: bool) -> None:
        """The trained model's persistent buffers follow DDP's rule, which the ranks see to."""
        for name, module in model.named_modules(prefix=prefix):
            is_users = any(map(listeners.is_users, type(module).__mro__))  # FSDP2 gives a module a class of torch's
            if is_users and id(module) not in self._modules:
                kept = {} if has_own_buffers else private.persistent_buffers(module)
                exempt: Any = objects.exempt_names(type(module), vars(module))
                self._code.read(module)
                self._roots[name] = _of_object(module, private.module_machinery())
                buffers = private.buffer_table(module)
                self._roots[f"{name} buffers"] = _of_mapping(buffers, buffers, {*kept, *exempt})
            if not has_own_buffers:
                self._fixed |= {f"{name}.{key}": one for key, one in private.persistent_buffers(module).items()}
            self._modules.add(id(module))

    def find(self, own: Iterable[Contents]) -> None:
        """Look again, when the cells hold what all ranks start from. `own` is where ranks differ from that."""
        by_cell: dict[Cell, list[tuple[str, Any]]] = {}
        for (cell, key), contents in (pair for one in own for pair in one.items()):
            by_cell.setdefault(cell, []).append((key, contents))
        size = None
        while size != (size := (len(self._code), len(self._roots))):  # objects have code, which leads to more objects
            self._variables.remember()
            self._walk(by_cell)
        for cell in self.cells.values() if self._code.hides_writes() else ():
            if isinstance(cell, cells.Tensor):
                cell.go_by_values()

    def _walk(self, own: Mapping[Cell, list[tuple[str, Any]]]) -> None:
        """What all ranks reach comes first, so that its names do not depend on this process's ranks."""
        before, self.cells = self.cells, {}
        self.named = {**self._fixed, **{path: cell.value for path, cell in self._roots.items()}}
        self.names = {id(value): path for path, value in reversed(self.named.items())}
        self.known = {id(value): value for value in self.named.values()}
        waiting: deque[tuple[str | None, object, Use, Place | None]] = deque()

        def enter(cell: Cell, path: str | None, use: Use, above: Place | None) -> None:
            self.cells[id(cell.value)], cell.path, cell.above = cell, path, above
            for key in cell.places():
                waiting.extend(self._below(cell, key, cell.held(key), path, use))
            for key, contents in own.get(cell, ()):
                later.extend(self._below(cell, key, contents, None, use))

        later: list[tuple[str | None, object, Use, Place | None]] = []
        for name, cell in list(self._roots.items()):
            if id(cell.value) not in self.cells:
                enter(cell, name, Use.NONE, None)
        while waiting or later:
            path, value, use, above = waiting.popleft() if waiting else later.pop()
            if id(value) in self.known:
                continue
            self.known[id(value)] = value
            if path is not None:
                self.named[path], self.names[id(value)] = value, path
            waiting.extend((path and f"{path}[{n}]", one, use, above) for n, one in enumerate(_inside(value)))
            if self._is_followed(path, value, use):
                enter(before.get(id(value)) or self._cell(value), path, use, above)

    def _below(
        self, cell: Cell, key: str, contents: Any, path: str | None, use: Use
    ) -> Iterator[tuple[str | None, object, Use, Place]]:
        if key:
            is_library = not self.sorter.is_users(type(cell.value)) and cell.above is not None
            use = use if is_library else self._code.use_of(key)
        is_long = isinstance(cell, cells.Items) and len(contents) > _LONG
        for place, item in () if is_long and use <= Use.APPENDS else cell.objects_in(contents):
            is_skipped = is_long and use is Use.APPENDS_INSIDE and not isinstance(item, (dict, list, deque))
            if type(item) not in signatures.SCALARS and not is_skipped:
                step = f".{key}" if key else f"[{place!r}]"
                yield path if path is None else path + step, item, use, (cell, key)

    def _is_followed(self, path: str | None, value: Any, use: Use) -> bool:
        """It also takes note of the code and the models that it meets."""
        sort = self.sorter.sort(value)
        if use and is_iterator(value) and not isinstance(value, io.IOBase):
            raise ReproError(
                f"The step uses the iterator {path}, of which virtual ranks cannot each have their own. Have the "
                "training loader deliver its items, or look them up by the step's number."
            )
        if isinstance(value, torch.nn.Module) and path is not None:
            self._add_modules(path, value, has_own_buffers=True)
        elif sort in (Sort.CODE, Sort.OBJECT, Sort.STATEFUL):
            self._code.read(value)
        if sort is Sort.ARRAY:
            is_constant = isinstance(value, torch.nn.Parameter) or is_sharded(value) or _is_read_only(value)
            return not is_constant and (use is Use.ANY or signatures.array_bytes(value) <= _LARGE)
        if isinstance(value, (dict, list, deque, set, bytearray)):
            return sort is not Sort.LAUNCH and (bool(use) or len(value) <= _LONG)
        if sort is Sort.LEAF:  # memory that other processes share cannot be each rank's own
            return bool(use) and leaves.leaf_of(value) is not leaves.SHARED
        return sort in (Sort.OBJECT, Sort.STATEFUL) and not (isinstance(value, torch.nn.Module) or is_part(value))

    def _cell(self, value: Any) -> Cell:
        if isinstance(value, torch.Tensor):
            return cells.Tensor(value)
        if isinstance(value, (dict, list, deque)):
            return cells.Items(value)
        if self.sorter.sort(value) not in (Sort.OBJECT, Sort.STATEFUL) or global_generators.kind_of(value):
            return cells.Data(value)
        return _of_object(value)


def _is_read_only(array: Any) -> bool:
    return not isinstance(array, torch.Tensor) and not array.flags.writeable


def _inside(value: object) -> Iterable[object]:
    """What an object holds that cannot itself be changed."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, *value.keywords.values()]
    if type(value) is MethodType:
        return [value.__self__, value.__func__]
    return [one for one in value if type(one) not in signatures.SCALARS] if isinstance(value, tuple) else ()
