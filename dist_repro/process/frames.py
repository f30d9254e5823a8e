"""What the call stack tells about the running script: the loops that it is in, and how it is leaving one."""

from __future__ import annotations

import dis
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from dist_repro import objects
from dist_repro.process.flow import flow_of
from dist_repro.process.steps import Exit

#: A function, and the offset of the instruction that it is at.
Site = tuple[CodeType, int]
Stack = tuple[Site, ...]
#: A function, and the offset at which one of its loops begins.
Loop = tuple[CodeType, int]

#: A frame at one of these is a generator, such as a progress bar's, that is being closed in its turn.
_SUSPENDED = ("YIELD_VALUE", "YIELD_FROM", "RESUME")
#: These let go of an iterator on purpose: `break`, `return`, the end of an `islice` or a `zip`, and rebinding its name.
_DELIBERATE = re.compile(r"POP_(TOP|ITER)|RETURN_.*|FOR_ITER|END_FOR|(STORE|DELETE)_(FAST|NAME)")


def running() -> Iterator[tuple[FrameType, int]]:
    """Each running function and its offset, innermost first. Ours are left out: one that held itself would linger."""
    frame = sys._getframe().f_back
    while frame is not None:
        if objects.package_of(frame.f_globals.get("__name__")) != "dist_repro":
            yield frame, frame.f_lasti
        frame = frame.f_back


def unwound() -> Iterator[tuple[FrameType, int]]:
    """The functions that the exception being handled has come through, outermost first, each where that left it."""
    trace = sys.exc_info()[2]
    while trace is not None:
        yield trace.tb_frame, trace.tb_lasti
        trace = trace.tb_next


def _of_the_user() -> Iterator[FrameType]:
    return (frame for frame, _ in running() if not objects.is_machinery(frame.f_globals))


def stack() -> Stack:
    return tuple((frame.f_code, frame.f_lasti) for frame in _of_the_user())


def caller() -> FrameType | None:
    return next(_of_the_user(), None)


def open_loops(of: Stack) -> set[Loop]:
    return {(code, loop.span.start) for code, offset in of for loop in flow_of(code).open_loops(offset)}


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
