"""Tells from a script's code what some of its statements would change.

A save that the script asks for may stand in the middle of a loop's body. A resume goes on with the loop's next round,
so the rest of that body must change nothing.
"""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Callable

from dist_repro import objects
from dist_repro.process import bytecode
from dist_repro.process.bytecode import Kind, Statement
from dist_repro.process.flow import flow_of
from dist_repro.state.sorts import Sort, parts_of
from dist_repro.state.variables import Variables

_MUTABLE = (Sort.ARRAY, Sort.CONTAINER, Sort.LEAF, Sort.STATEFUL, Sort.OBJECT)
#: A save holds a model in the mode that the steps had it in.
_HARMLESS = ("train", "eval")
#: So many calls deep, the user's functions are read too.
_DEPTH = 3


class Effects:
    def __init__(self, variables: Variables) -> None:
        self._variables, self._sorter = variables, variables.sorter

    def of(
        self, statements: Iterable[Statement], values: Mapping[str, object], kept: Collection[str], depth: int = 0
    ) -> Iterator[str]:
        """Yield the names of what they may change. Of the variables that they assign, only those in `kept` count."""
        for statement in statements:
            names = [name for name in statement.stores if name in kept]
            objects_read = [chain for chain in statement.chains if self._is_mutable(objects.follow(chain, values)[0])]
            if statement.kind is Kind.WRITE and objects_read:
                names += statement.sets or [".".join(objects_read[0])]
            elif statement.kind is Kind.CALL and statement.chains:
                names += self._of_call(statement, values, depth)
            yield from (name for name in names if name not in self._variables.timed | self._variables.exempt)

    def reads(
        self, chain: tuple[str, ...], values: Mapping[str, object], is_wanted: Callable[[object], bool], depth: int = 0
    ) -> bool:
        """Whether a chain leads to a wanted object, or to a function of the user's that reads one."""
        owner, rest = objects.follow(chain, values)
        if is_wanted(values.get(chain[0])) or is_wanted(owner):
            return True
        function = inspect.getattr_static(type(owner), rest[0], None) if rest else owner
        function = inspect.unwrap(function) if type(function) is FunctionType else None
        if type(function) is not FunctionType or not self._sorter.is_users(function) or depth >= _DEPTH:
            return False
        code = function.__code__
        inner = ChainMap(parts_of(function, Sort.CODE, self._sorter), function.__globals__)
        inner = inner.new_child(dict(zip(code.co_varnames, [owner] * bool(rest))))
        chains = (one for part in bytecode.nested(code) for s in flow_of(part).statements for one in s.chains)
        is_default = any(map(is_wanted, function.__defaults__ or ()))
        return is_default or any(self.reads(one, inner, is_wanted, depth + 1) for one in set(chains))

    def _is_mutable(self, value: object) -> bool:
        return self._sorter.sort(value) in _MUTABLE

    def _of_call(self, call: Statement, values: Mapping[str, object], depth: int) -> list[str]:
        chain = call.chains[0]
        owner, rest = objects.follow(chain, values)
        function = inspect.getattr_static(type(owner), rest[0], None) if rest else owner
        if type(function) is not FunctionType or not self._sorter.is_users(function) or depth >= _DEPTH:
            changes = self._is_mutable(owner) and chain[-1] not in _HARMLESS
            return [".".join(chain[: len(chain) - len(rest)])] if changes else []
        code, arguments = function.__code__, [objects.follow(one, values)[0] for one in call.chains[1:]]
        parameters = code.co_varnames[: code.co_argcount]
        given = dict(zip(parameters, [owner, *arguments] if rest else arguments))
        if len(arguments) + bool(rest) != len(parameters):  # some are constants, so any parameter may have any value
            given.update(dict.fromkeys(parameters[bool(rest) :], next(filter(self._is_mutable, arguments), None)))
        inner, shared = ChainMap(given, function.__globals__), {*code.co_freevars, *bytecode.globals_used(code)}
        return list(self.of(flow_of(code).statements, inner, shared, depth + 1))
