"""Reads the user's code that a trainer calls, for how it uses each name, and for its variables outside of objects."""

from __future__ import annotations

import enum
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.integrations import listeners
from dist_repro.process import bytecode
from dist_repro.process.bytecode import Kind, Statement
from dist_repro.process.flow import flow_of
from dist_repro.state.sorts import cells_of
from dist_repro.torch.state.inspector import is_part

#: What the names of the variables begin with.
VARIABLES = "[variables]"
#: The methods of a listener that run before training, and those that run between its steps.
_SET_UP = re.compile(r"__init__|setup|teardown|prepare_data|configure_\w+|\w+_dataloader|(load_)?state_dict")
_BETWEEN_STEPS = re.compile(r"on_\w+_(start|begin|end|checkpoint)|on_(log|save|evaluate)")
_ADDING = {"append", "extend"}


class Use(enum.IntEnum):
    NONE = 0
    #: As in `self.losses.append(loss)`.
    APPENDS = 1
    #: As in `self.losses[name].append(loss)`.
    APPENDS_INSIDE = 2
    ANY = 3


class UserCode:
    def __init__(self, model: torch.nn.Module, others: Sequence[object], *, only_steps: bool = False) -> None:
        """`others` are the trainer and its listeners."""
        owners, outermost = [*model.modules(), *others], map(type, [model, *others])
        #: The packages that are the user's although they have a version.
        self.home = {objects.package_of(cls.__module__) for cls in outermost if listeners.is_users(cls)}
        self._read, self._only_steps = set[object](), only_steps
        self._uses = defaultdict[str, Use](lambda: Use.NONE)
        #: The texts in functions that look attributes up by name. They may be parts of a name.
        self._texts: set[str] = set()
        #: By a label that ends in its name, the module, class or closure's cell in which each variable is.
        self.holders: dict[str, Any] = {}
        for owner in owners:
            self._read_class(type(owner), is_listener=True)
        for function in (one for owner in owners for one in vars(owner).values() if type(one) is FunctionType):
            self.read(function)

    def __len__(self) -> int:
        return len(self._read)

    def use_of(self, label: str) -> Use:
        name = label.rpartition(":")[2]
        return Use.ANY if any(text in name for text in self._texts) else self._uses[name]

    def hides_writes(self) -> bool:
        """Whether it may write into a tensor so that the tensor's count of changes stays."""
        return any(self._uses[name] for name in ("data", "numpy", "data_ptr"))

    def read(self, value: object) -> None:
        """Add a function, a class, or an object's class."""
        if type(value) is FunctionType:
            self._read_function(value)
        elif not is_part(value):  # a dataset's code runs in its loader
            self._read_class(value if isinstance(value, type) else type(value))

    def _is_new(self, code: object) -> bool:
        is_new = code not in self._read and classes.is_users(code, self.home)
        self._read.update([code] if is_new else [])
        return is_new

    def _read_class(self, cls: type, *, is_listener: bool = False) -> None:
        for base in filter(self._is_new, cls.__mro__):
            plain = [name for name, one in vars(base).items() if name[-2:] != "__" and not hasattr(one, "__get__")]
            self._add(classes.code_name(base), dict.fromkeys(plain, base), getattr(base, objects.EXEMPT, ()))
            for function in classes.functions_in(vars(base)):
                name = function.__name__ if is_listener else ""
                if not (_SET_UP.fullmatch(name) or (self._only_steps and _BETWEEN_STEPS.fullmatch(name))):
                    self._read_function(function)

    def _read_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        codes = list(bytecode.nested(function.__code__))
        for code in codes:
            for statement in flow_of(code).statements:
                self._note(statement, {*code.co_varnames} - {*code.co_names})
            if not {"getattr", "vars", "__dict__"}.isdisjoint(code.co_names):
                self._texts.update(one for one in code.co_consts if type(one) is str and one.isidentifier())
        values, used = function.__globals__, sorted(bytecode.globals_used(function.__code__))
        self._add(classes.code_name(function), cells_of(function), values.get(objects.EXEMPT, ()))
        self._add_globals(values, used)
        for module in (one for one in map(values.get, used) if type(one) is ModuleType):
            package = objects.package_of(module.__name__)
            if package not in objects.MACHINERY and not objects.is_library(package, self.home):
                self._add_globals(
                    vars(module), [name for code in codes for name in code.co_names if name in vars(module)]
                )

    def _add_globals(self, values: dict[str, Any], names: Iterable[str]) -> None:
        module = str(values.get("__name__")).replace("__mp_main__", "__main__")
        self._add([module], dict.fromkeys(names, values), values.get(objects.EXEMPT, ()))

    def _add(self, where: list[str], holders: Mapping[str, object], exempt: Any) -> None:
        for name, holder in holders.items():
            value = _get(holder, name)
            if not (name in exempt or name == objects.EXEMPT or type(value) is ModuleType):
                self.holders[":".join([*where, name]).replace(".", "/")] = holder
                self.read(value)

    def _note(self, statement: Statement, local: set[str]) -> None:
        adds = statement.kind is Kind.CALL and statement.chains and _ADDING & statement.mentions
        target = statement.chains[0] if adds else ()
        is_direct = bool(target) and target[-1] in _ADDING
        others = {name for chain in statement.chains[1:] for name in chain}
        for name in statement.mentions - local:
            use = Use.ANY if name not in target or name in others else Use.APPENDS if is_direct else Use.APPENDS_INSIDE
            self._uses[name] = max(use, self._uses[name])


def _get(holder: Any, name: str) -> object:
    """`...` if it is not set."""
    if type(holder) is not CellType:
        return (holder if isinstance(holder, dict) else vars(holder)).get(name, ...)
    with suppress(ValueError):
        return holder.cell_contents
    return ...


class _ByLabel(Mapping[str, object]):
    def __init__(self, code: UserCode, readers: Sequence[UserCode]) -> None:
        self._code, self._readers, self._holders = code, [code, *readers], code.holders
        self._labels: list[str] = []
        self._size = -1

    def __iter__(self) -> Iterator[str]:
        if self._size != len(self._code):
            self._size = len(self._code)
            self._labels = sorted(filter(self._is_read, self._holders))
        return (label for label in self._labels if self[label] is not ...)

    def _is_read(self, label: str) -> bool:
        return any(code.use_of(label) is Use.ANY for code in self._readers)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, label: str) -> object:
        return _get(self._holders.get(label, {}), label.rpartition(":")[2])

    def __setitem__(self, label: str, value: object) -> None:
        """`...` deletes it. A variable that the script no longer has is passed over."""
        holder, name = self._holders.get(label, {}), label.rpartition(":")[2]
        if isinstance(holder, dict):
            holder.pop(name, None) if value is ... else holder.update({name: value})
        else:
            name = "cell_contents" if type(holder) is CellType else name
            delattr(holder, name) if value is ... else setattr(holder, name, value)


def variables_of(code: UserCode, *readers: UserCode) -> Any:
    """An object whose attributes are the code's globals, the variables of its closures, and its classes' attributes.

    One that nothing reads, such as a list that is only appended to, cannot steer training and is the process's own.
    """
    values = _ByLabel(code, readers)
    return type("Variables", (), {"__dict__": property(lambda _: values), "__module__": "__main__"})()
