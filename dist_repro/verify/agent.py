"""One rank of a Run under `dist-repro verify`: it reports each step, and stops where the plan says."""

from __future__ import annotations

import os
import signal
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable

from dist_repro.job import current
from dist_repro.process import verify_reports
from dist_repro.process.shutdown import before_exit
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.process.verify_plan import Plan
from dist_repro.process.verify_reports import Report, Sender
from dist_repro.run.save_policy import SavePolicy
from dist_repro.run.tracer import Tracer
from dist_repro.state.registry import Registry
from dist_repro.verify.untracked import Watch
from dist_repro.watch import session, variables


class Agent(Observer):
    def __init__(self, plan: Plan, home: Path, registry: Registry, policy: SavePolicy, tracer: Tracer) -> None:
        session.current().stop()
        job = current()
        self._plan, self._home, self._registry, self._policy, self._tracer = plan, home, registry, policy, tracer
        #: What must be finished before the kill, so that the checkpoint and the trace are as the plan expects.
        self.before_kill: list[Callable[[], None]] = [tracer.write_all]
        has_workers = any(hasattr(loader.target, "num_workers") for loader in registry.loaders.values())
        self._report = Report(job.world_size, registry.virtual_ranks, has_workers)
        self._sender, self._rank, self._pid = Sender(home, job.rank, self._report), job.rank, os.getpid()
        self._watch: Watch | None = None
        self._diagnosing = True
        self._sender.send()

    def describe(self, *, periodic: bool, stop_on: Collection[signal.Signals], own_checkpoints: bool = False) -> None:
        """Report what the script has asked of its Run."""
        self._report.periodic, self._report.own_checkpoints = periodic, own_checkpoints
        self._report.handles_sigterm = signal.SIGTERM in stop_on

    def saved(self, steps_done: int, *, by_hand: bool = False) -> None:
        self._report.saved = steps_done
        if by_hand:
            self._report.own_saves.append(steps_done)
        self._sender.send()

    def wait_to_be_killed(self) -> None:
        for finish in self.before_kill:
            finish()
        self._sender.wait_to_be_killed()

    @contextmanager
    def _diagnosis(self) -> Iterator[None]:
        """Report an error in our own diagnostics and turn them off, so that it does not look like the script's."""
        try:
            yield
        except Exception:
            self._diagnosing = False
            verify_reports.report_error(self._plan.scratch, traceback.format_exc())

    def before_step(self, step: Step) -> None:
        if step.number >= self._plan.stop_at:
            self.wait_to_be_killed()
        if self._report.start is None:
            self._begin(step.number)

    def _begin(self, start: int) -> None:
        self._report.start = start
        before_exit("watcher", self._record_end)
        with self._diagnosis():
            self._watch = Watch(self._registry)
            self._report.weights = self._registry.holders_of_weights()
        for loader in self._registry.loaders.values():
            with suppress(TypeError):
                self._report.epoch_length = self._report.epoch_length or loader.reader.length()

    def _record_end(self) -> None:
        """Trace the state as the script ends, since code after the loop may change it too."""
        if os.getpid() == self._pid and not self._report.terminated:
            with suppress(Exception):  # the script may have taken its process group down
                self._tracer.record_end(self._report.steps_done)

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        report, done = self._report, step.steps_done
        report.steps_done = done
        if step.may_save and step.outcome is Outcome.FINISHED:
            report.savable.append(done)
        if step.ends_pass:
            report.pass_ends.append(done)
        if "update" in step.work:
            report.updates.append(done)
        if self._watch and self._diagnosing:
            with self._diagnosis():
                report.forgotten = self._watch.changed()
                variables.record(self._home, self._rank, step.number, list(variables.reachable(variables.live())))
        self._sender.send()
        if done == self._plan.save_at:
            self._policy.request()
        if step.number == self._plan.terminate_at:
            self._sender.terminate()
