"""What the call stack tells about the running script: the loops that it is in, and how it is leaving one."""

from __future__ import annotations

import dis
import functools
import linecache
import re
import sys
from types import CodeType, FrameType

from dist_repro.process.steps import Exit

#: Each running function, and the offset of the instruction that it is at.
Stack = tuple[tuple[CodeType, int], ...]
#: A function, and the offset at which one of its loops begins.
Loop = tuple[CodeType, int]

#: A frame at one of these is a generator, such as a progress bar's, that is being closed in its turn.
_SUSPENDED = ("YIELD_VALUE", "YIELD_FROM", "RESUME")
#: These let go of an iterator on purpose: `break`, `return`, the end of an `islice` or a `zip`, and rebinding its name.
_DELIBERATE = re.compile(r"POP_(TOP|ITER)|RETURN_.*|FOR_ITER|END_FOR|(STORE|DELETE)_(FAST|NAME)")


def stack() -> Stack:
    found, frame = [], sys._getframe().f_back
    while frame is not None:
        found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


@functools.lru_cache(256)
def _loops_in(code: CodeType) -> list[range]:
    """A loop ends in a jump backwards."""
    found = []
    for instruction in dis.get_instructions(code):
        if sys.version_info >= (3, 12) and instruction.opname in ("PUSH_EXC_INFO", "CLEANUP_THROW"):
            break  # exception handlers come last, and jump back without being loops
        if "JUMP" in instruction.opname and isinstance(instruction.argval, int):
            found.append(range(instruction.argval, instruction.offset))
    return found


def open_loops(of: Stack) -> set[Loop]:
    return {(code, loop.start) for code, offset in of for loop in _loops_in(code) if offset in loop}


def how_left(frame: FrameType | None) -> Exit:
    """How this frame has come to close a generator, to which `break` and an exception look alike.

    A frame that is unwinding still stands at the instruction that has raised.
    """
    while frame is not None:
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if _DELIBERATE.fullmatch(instruction):
            return Exit.BREAK
        if instruction not in _SUSPENDED:
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
            return Exit.SYSTEM_EXIT if re.match(r"\s*((sys\.)?exit\(|raise SystemExit\b)", line) else Exit.EXCEPTION
        frame = frame.f_back
    return Exit.BREAK
