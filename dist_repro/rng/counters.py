"""The counters that address the streams of `shared()`. They are part of the RNG state."""

from __future__ import annotations

from collections import Counter


class Counters:
    def __init__(self) -> None:
        self.restart(-1)

    def restart(self, step: int) -> None:
        #: The step that began last, or -1 during set-up.
        self.step = step
        #: How often each `shared(name, group=...)` was entered since that step began.
        self.entries: Counter[tuple[str, int | None]] = Counter()


counters = Counters()
