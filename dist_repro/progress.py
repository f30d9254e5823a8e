"""Where this process is in training. `Run` moves it; streams and loaders read it."""

from __future__ import annotations

from collections import Counter


class Progress:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: The step that began last, or -1 during set-up.
        self.step = -1
        self.in_step = False
        #: The thread that runs the steps, once there is a `Run`.
        self.thread: int | None = None
        #: How often each `shared(name, group=...)` was entered since that step began.
        self.entries: Counter[tuple[str, int | None]] = Counter()

    def begin(self, step: int) -> None:
        self.step = step
        self.in_step = True
        self.entries.clear()


progress = Progress()
