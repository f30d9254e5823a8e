"""Stops a resumed run that is not the saved one, on all ranks, unless the user has accepted that."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NoReturn

from dist_repro.cluster.group import Cluster
from dist_repro.data.inbox import Inbox
from dist_repro.errors import ReproError
from dist_repro.process import overrides
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run.tracer import Tracer

VARIABLE = "DIST_REPRO_EXACT"
_MEANINGS = {**dict.fromkeys(("0", "false", "no", "off"), False), **dict.fromkeys(("", "1", "true", "yes", "on"), True)}
_ACCEPT = f"Nothing has been lost. To accept other results, pass exact=False to the resume, or set {VARIABLE}=0."


def is_exact(asked: object) -> bool:
    """Whether a resume must be exact, given its argument and the variable."""
    text = os.environ.get(VARIABLE, "").strip().lower()
    if text not in _MEANINGS:
        raise ReproError(f"{VARIABLE} is {text!r}. Set it to 0 to accept a resume that is not exact, or unset it.")
    return bool(asked) and _MEANINGS[text]


class Differences(Observer):
    """A rank keeps what it finds until the ranks meet: after steps 1, 2, 4 and so on, and before every save."""

    def __init__(self, cluster: Cluster, tracer: Tracer, inbox: Inbox) -> None:
        self._cluster, self._tracer, self._inbox = cluster, tracer, inbox
        self.restart(0, checks=False)

    def restart(self, steps_done: int, *, checks: bool) -> None:
        #: `verify` compares whole runs, and names the cause itself.
        self.checks = checks and overrides.current() is None
        self._start, self._found = steps_done, list[str]()
        #: Whether there may still be something to find.
        self._is_open = self.checks
        self.error: ReproError | None = None

    def add(self, found: Iterable[str]) -> None:
        if self.checks:
            self._found += found
            self._is_open |= self._cluster.world_size == 1 and bool(self._found)

    def add_unless_repeated(self, found: Iterable[str]) -> None:
        """For a change that may make no difference. A repeated step shows whether it does."""
        if not self._tracer.repeats.most:
            self.add(f"{one} No step can be repeated to show that this makes no difference." for one in found)

    def report(self, problem: str, *, is_in_step: bool) -> None:
        """For what is found as the script runs. Once the ranks no longer meet, each stops for itself."""
        if not self.checks:
            return
        if is_in_step and self._inbox.progress.steps_done == self._start:
            self.add_unless_repeated([problem])
        elif self._is_open and self._cluster.world_size > 1:
            self.add([problem])
        else:
            self._stop(problem)

    def _ask_loaders(self, *, is_first_step: bool = False) -> None:
        for passes in self._inbox.own:
            found, passes.problems = passes.problems, []
            if is_first_step:
                self.add_unless_repeated(found)
            elif found:
                self.report(found[0], is_in_step=False)

    def after_step(self, step: Step) -> None:
        if not self.checks or step.outcome is not Outcome.FINISHED:
            return
        self._ask_loaders(is_first_step=step.number == self._start)
        if not self._is_open:
            return
        taken, repeats = step.steps_done - self._start, self._tracer.repeats
        # Only the steps that all ranks have recorded are sure to be taken by all.
        is_due = taken <= max(1, repeats.least) and (taken & (taken - 1) == 0 or taken == repeats.least)
        if is_due or self._cluster.world_size == 1:
            self.meet("run.step()", steps_done=step.steps_done)

    def meet(self, call: str, *, steps_done: int | None = None) -> None:
        """Collective while there may be something to find: raise on all ranks if any has found a difference."""
        if self.error:
            raise self.error
        if self.checks:
            self._ask_loaders()
        if not self._is_open:
            return

        def first() -> str | None:
            return next(iter(self._found), None) or self._tracer.difference()

        if found := self._cluster.agree(call, first, lambda by_rank: next(filter(None, by_rank), None)):
            self._stop(found)
        if steps_done is not None and steps_done - self._start >= max(1, self._tracer.repeats.most):
            self._is_open = False
            self._tracer.release()

    def _stop(self, found: str) -> NoReturn:
        self._tracer.discard()
        self.error = ReproError(f"The resume at step {self._start} is not exact. {found} {_ACCEPT}")
        raise self.error
