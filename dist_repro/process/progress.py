"""Where this process is in training. `Run` moves it; streams and loaders read it."""

from __future__ import annotations

from collections import Counter
from typing import Any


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
        #: Where each of this process's virtual ranks stands in its stream of this step.
        self.paused_streams: dict[int, Any] = {}
        #: The virtual rank whose turn it is.
        self.turn: int | None = None
        #: Whether the newest `Run` keeps a trace, so that loaders must fingerprint their batches.
        self.traced = False
        #: The `trace.recorder.Recorder` of the step in progress, if that is traced.
        self.recorder: Any = None
        #: An error that arose where nothing could be raised, such as in a loop that was left.
        self.failure: Exception | None = None

    def begin(self, step: int) -> None:
        self.step = step
        self.in_step = True
        self.entries.clear()
        self.paused_streams = {}

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure


progress = Progress()
