"""Notices ways of reading a loader that would make a resume repeat or skip batches. It moves nothing."""

from __future__ import annotations

import threading
from collections.abc import Collection

from dist_repro.errors import ReproError, warn

_PREFETCH_SAFELY = "Iterate over the loader itself, and prefetch with num_workers and pin_memory."


class MisuseDetector:
    def __init__(self, name: str, *, shuffled: bool) -> None:
        self._name = name
        self.shuffled = shuffled
        self.ever_trained = False
        self.ever_exhausted = False
        #: How many batches the last step used, if it was the first of its pass.
        self._first_step: int | None = None

    def check_thread(self, stepping_threads: Collection[int]) -> None:
        if stepping_threads and threading.get_ident() not in stepping_threads:
            raise ReproError(
                f"Loader {self._name!r} is being read by a background thread, as a prefetching wrapper does, "
                f"so its position and its random draws would depend on timing. {_PREFETCH_SAFELY}"
            )

    def trained(self, batches: int, *, first: bool, last: bool, managed: bool) -> None:
        """A step has used so many batches. `first` and `last` say where in the pass it was."""
        self.ever_trained = True
        before, self._first_step = self._first_step, batches if first else None
        if managed and not first and not last and before is not None and batches < before:
            warn(
                f"Loader {self._name!r} gave {before} batches to the first step of a pass and {batches} to the "
                f"second. If a wrapper prefetches batches ahead of the step, a resume skips those. {_PREFETCH_SAFELY}"
            )

    def resumed_pass_skipped(self) -> None:
        warn(
            f"The rest of the resumed epoch of loader {self._name!r} was read without any step, so "
            "training skips it. Read the data for other purposes before resume(), or with another loader."
        )

    def resumed_epoch_dropped(self, wanted: int, resumed: int) -> None:
        warn(
            f"set_epoch({wanted}) drops the resumed position of loader {self._name!r} in epoch {resumed}, "
            "so data repeats. Loop with `for epoch in range(loader.epoch, epochs)`."
        )
