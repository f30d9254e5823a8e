"""Finds the lines of a script that move the global generators between one update and the next backward pass."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType
from typing import Any

from dist_repro import objects
from dist_repro.process.frames import running
from dist_repro.rng import global_generators
from dist_repro.verify.reports import Draw

#: Limits for the lines that are looked at between two updates, and for the draws that are kept.
_MAX_LINES, _MAX_DRAWS = 2000, 100


def _place(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Draws:
    """Follows the functions that are running when it is told to. A call that they make counts as its line."""

    def __init__(self, *, enabled: bool) -> None:
        #: A debugger or a coverage tool keeps its place.
        self._enabled = enabled and sys.gettrace() is None
        self.found: list[Draw] = []
        self._line, self._left = "", _MAX_LINES

    def restart(self) -> None:
        self.found, self._line, self._left = [], "", _MAX_LINES
        self.follow()

    def follow(self) -> None:
        """Note what has been drawn so far, and follow the script's functions that are running now."""
        if not self._enabled or self._left <= 0 or threading.current_thread() is not threading.main_thread():
            return
        frames = [frame for frame, _ in running() if not objects.is_machinery(frame.f_globals)]
        self._sample(_place(frames[0]) if frames else "")
        for frame in frames:
            frame.f_trace = self._on_line
        # Python reports lines only while it has a function to call for new frames. This one gives None for each, and
        # is not written in Python, so it costs little and no compiler looks at it.
        sys.settrace(getattr)

    def pause(self) -> None:
        if sys.gettrace() is getattr:
            sys.settrace(None)

    def end(self) -> None:
        """Until the next `restart`."""
        self._left = 0
        self.pause()

    def stop(self) -> None:
        self._enabled = False
        self.pause()

    def _sample(self, line: str) -> None:
        self._left -= 1
        positions = global_generators.fingerprints()
        if not self.found or self.found[-1]["positions"] != positions:
            self.found[_MAX_DRAWS - 1 :] = []
            self.found.append(Draw(line=self._line, positions=positions))
        self._line = line

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if self._left <= 0:
            self.pause()
        elif event == "line":
            self._sample(_place(frame))
        elif event == "return" and frame.f_back:
            self._sample(_place(frame.f_back))
        return self._on_line
