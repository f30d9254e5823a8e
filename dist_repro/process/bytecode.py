"""Reads a function's bytecode into statements, alike on every Python that we support.

Bytecode is used, and not the source, because a script may have none, or may have been edited since it started.
"""

from __future__ import annotations

import dis
import enum
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_VARIABLE = re.compile(r"(LOAD|STORE|DELETE)_(FAST|NAME|GLOBAL|DEREF|CLASSDEREF|CLOSURE)")
#: The next instruction does not follow these.
_LEAVES = re.compile(r"RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|ABSOLUTE|BACKWARD.*)")
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])


class Kind(enum.Enum):
    #: It sets an attribute or an item.
    WRITE = enum.auto()
    #: It calls something, and drops the result.
    CALL = enum.auto()
    #: It takes a `for` loop's next item.
    NEXT = enum.auto()
    #: It ends a round of a comprehension.
    COLLECT = enum.auto()
    #: It begins an exception handler.
    HANDLER = enum.auto()
    OTHER = enum.auto()


@dataclass(eq=False)
class Statement:
    """A run of instructions without a branch. A line of source with `and`, `or` or `if` in it makes several."""

    start: int
    kind: Kind = Kind.OTHER
    #: Each variable that it reads, followed by the attributes that it takes of that, as in ("self", "model", "train").
    chains: list[tuple[str, ...]] = field(default_factory=list)
    #: The names of all variables and attributes that it reads.
    mentions: set[str] = field(default_factory=set)
    #: The variables that it assigns, in order, and the attributes.
    stores: list[str] = field(default_factory=list)
    sets: list[str] = field(default_factory=list)
    #: Whether it writes as `a[i] += b` does, and so reads its target first.
    is_augmented: bool = False
    returns: bool = False
    #: Where the statements begin that can come next, unless an exception is raised.
    successors: list[int] = field(default_factory=list)

    @property
    def reads(self) -> set[str]:
        return {chain[0] for chain in self.chains}

    @property
    def written(self) -> set[str]:
        """Those that it may write into, if it is a call or a write."""
        return {chain[0] for chain in (self.chains[:1] if self.is_augmented else self.chains)}


class _Operation(NamedTuple):
    """An instruction, or half of one that does two things."""

    offset: int
    #: For a variable it is only "LOAD", "STORE" or "DELETE".
    name: str
    argument: Any
    jumps: bool = False


def _operations(code: CodeType) -> Iterator[_Operation]:
    """From Python 3.13 on, one instruction may use two variables. The second gets the odd offset."""
    extended = None
    for one in dis.get_instructions(code):
        offset, extended = one.offset if extended is None else extended, None
        if one.opname == "EXTENDED_ARG":
            extended = offset
        elif one.opname != "LOAD_FAST_AND_CLEAR" and (accesses := _VARIABLE.findall(one.opname)):
            names = one.argval if isinstance(one.argval, tuple) else (one.argval,)
            for index, ((verb, _), name) in enumerate(zip(accesses, names)):
                yield _Operation(offset + index, verb, name)
        else:
            yield _Operation(offset, one.opname, one.argval, one.opcode in _JUMPS)


def statements(code: CodeType) -> list[Statement]:
    operations = list(_operations(code))
    targets = {one.argument for one in operations if one.jumps}
    found = [Statement(0)]
    for before, one, following in zip([operations[0], *operations], operations, [*operations[1:], None]):
        current = found[-1]
        _add(current, one, before)
        branches = one.jumps and not one.name.startswith("SETUP_")  # those lead to exception handlers
        if branches:
            current.successors.append(one.argument)
        if following is None:
            break
        leaves = _LEAVES.fullmatch(one.name)
        # The stores of `a, b = pair` stay together.
        has_stored = one.name.startswith(("STORE", "DELETE")) and not following.name.startswith(("STORE", "UNPACK"))
        ends = leaves or branches or has_stored or one.name == "POP_TOP"
        if ends or following.offset in targets or following.name == "FOR_ITER":
            if not leaves:
                current.successors.append(following.offset)
            found.append(Statement(following.offset))
    return found


def _add(statement: Statement, operation: _Operation, before: _Operation) -> None:
    name, argument = operation.name, operation.argument
    if name == "LOAD":
        statement.chains.append((argument,))
        statement.mentions.add(argument)
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        statement.mentions.add(argument)
        if statement.chains and before.name in ("LOAD", "LOAD_ATTR"):
            statement.chains[-1] += (argument,)
    elif name == "STORE":
        statement.stores.append(argument)
    elif re.fullmatch(r"(STORE|DELETE)_(ATTR|SUBSCR|SLICE)", name):
        statement.kind = Kind.WRITE
        statement.sets += [argument] if name.endswith("ATTR") else []
        statement.is_augmented = before.name in ("SWAP", "ROT_TWO", "ROT_THREE", "ROT_FOUR")
    elif name.startswith(("RETURN_VALUE", "RETURN_CONST")):
        statement.returns = True
    elif name == "FOR_ITER":
        statement.kind = Kind.NEXT
    elif name == "POP_TOP" and before.name.startswith("CALL") and statement.kind is Kind.OTHER:
        statement.kind = Kind.CALL
    elif operation.jumps and before.name in ("LIST_APPEND", "SET_ADD", "MAP_ADD"):
        statement.kind = Kind.COLLECT
    elif name in ("PUSH_EXC_INFO", "CLEANUP_THROW"):
        statement.kind = Kind.HANDLER
    elif name == "DELETE":
        statement.chains.append((argument,))  # it must exist


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of all functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(4096)
def globals_used(code: CodeType) -> frozenset[str]:
    """The globals that a function reads or assigns, itself or in code inside it."""
    instructions = (one for inner in nested(code) for one in dis.get_instructions(inner))
    return frozenset(one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
