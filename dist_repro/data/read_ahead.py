"""Counts the batches that a wrapper has fetched ahead of the steps, so that a resume fetches them again.

Such a wrapper takes more batches for a pass's first step than for the next. So may a loop that passes over a batch, or
that joins several. What tells them apart is that the wrapper is primed outside its loop, or keeps a queue.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Sequence
from types import FrameType

from dist_repro import objects
from dist_repro.data.position import Position
from dist_repro.process import frame_variables, frames
from dist_repro.process.flow import flow_of

#: The most batches that a wrapper may hold.
_MAX_HELD = 4096


def _queue_lengths(frame: FrameType) -> set[int]:
    """The lengths of the lists that a generator will read again, or that a method's object holds."""
    values, flow = frame_variables.read(frame), flow_of(frame.f_code)
    held = list(objects.attributes_of(values.get("self")).values())
    if frame.f_code.co_flags & inspect.CO_GENERATOR and "clear" not in frame.f_code.co_names:
        held += [values.get(name) for name in flow.live(frame.f_lasti)]
    return {len(value) for value in held if isinstance(value, (list, deque))}


class ReadAhead:
    def __init__(self) -> None:
        #: How many batches a step uses, and where the latest batches stood.
        self._rate = 1
        self._starts: deque[Position] = deque(maxlen=_MAX_HELD)
        self.restart()

    def restart(self) -> None:
        """Forget the wrapper, whose pass has been left."""
        #: Batches that had been handed out by the end of the last step, and that no step has used.
        self.held = 0
        #: Whether batches are being followed. Once a loop is known to hold none, that would be wasted.
        self.is_following = True
        #: The batches of a first step, until the second has shown how many a step uses.
        self._first = 0
        #: The call stacks of the first fetch and of the latest, and the function that made the latest.
        self._stacks: list[frames.Stack] = []
        self._fetcher: FrameType | None = None

    @property
    def is_unsure(self) -> bool:
        """Whether only the next step can tell how many batches are held."""
        return self._first > 0

    def pass_opened(self) -> None:
        if not self.held and not self._first:
            self.restart()

    def handed_out(self) -> None:
        if not self.held:
            frame = frames.caller() if self._stacks else None
            # Any other frame would keep what the script has let go of.
            is_wrapper = frame and (frame.f_code.co_flags & inspect.CO_GENERATOR or "next" in frame.f_code.co_name)
            self._stacks[1:], self._fetcher = [frames.stack()], frame if is_wrapper else None

    def _is_primed(self) -> bool:
        first, latest = self._stacks[0], self._stacks[-1]
        is_iterator = any("next" in code.co_name for code, _ in latest)
        return bool(frames.open_loops(latest) - frames.open_loops(first)) or (is_iterator and first != latest)

    def step_ended(self, starts: Sequence[Position]) -> None:
        """`starts` has the position before each batch that was handed out for the step."""
        count, fetcher, self._fetcher = len(starts), self._fetcher, None
        self._starts.extend(starts)
        if self._first:
            self._rate = count or 1
            held, self._first = self._first + count - 2 * self._rate, 0
            is_queue = not count or (fetcher is not None and held in _queue_lengths(fetcher))
            self.held = held if held > 0 and (is_queue or self._is_primed()) else 0
        elif self.held:  # it gives its last batches without fetching
            self.held = max(0, self.held + count - self._rate) if count <= self._rate else 0
        elif count > 1 and (self._is_primed() or (fetcher and _queue_lengths(fetcher))):
            self._first = count
        elif not count:
            return
        self.is_following = bool(self.held or self._first)

    def position(self, in_hand: Sequence[Position], *, in_step: bool) -> Position | None:
        """Where the first unused batch stood, if any is held. Inside a step, that step counts as done."""
        held = self.held + len(in_hand) - (self._rate if in_step else 0)
        return [*self._starts, *in_hand][-held:][0] if self.held and held > 0 else None
