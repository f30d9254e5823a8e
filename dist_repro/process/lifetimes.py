"""What keeps an object alive, as the garbage collector sees it. A search can take a second, so it is made seldom."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Collection, Iterable
from types import FrameType
from typing import TypeVar

from dist_repro import objects
from dist_repro.process import frame_variables, frames
from dist_repro.process.flow import flow_of

T = TypeVar("T")


def out_of_reach(targets: Iterable[T], roots: Iterable[object], *, avoid: Collection[object]) -> list[T]:
    """The targets to which no chain of references leads, other than through frames or what is avoided."""
    missing, seen, found = {id(one): one for one in targets}, set(map(id, avoid)), list(roots)
    while found and missing:
        new = {id(one): one for one in found if gc.is_tracked(one) and id(one) not in seen}
        seen.update(new)
        missing = {key: one for key, one in missing.items() if key not in new}
        found = gc.get_referents(*(one for one in new.values() if type(one) is not FrameType))
    return list(missing.values())


def ends_with_round(target: object, loop: frames.Loop, others: Iterable[object]) -> bool:
    """Whether the next round of a running loop cannot get at the target, from its variables, a module or `others`."""
    code, head = loop
    roots, namespaces, is_outside = [sys.modules, *others], [], False
    for frame, _ in frames.running():
        is_outside |= frame.f_code is code
        if not is_outside or objects.is_machinery(frame.f_globals):
            continue
        values = frame_variables.read(frame)
        if frame.f_code is code:
            flow = flow_of(code)
            assigned = flow.assigned_in(next(one for one in flow.loops if one.span.start == head))
            values = {name: one for name, one in values.items() if name not in assigned - flow.live(head)}
            namespaces += [] if code.co_flags & inspect.CO_OPTIMIZED else [frame.f_globals]
        roots += values.values()
    return bool(out_of_reach([target], roots, avoid=namespaces))
