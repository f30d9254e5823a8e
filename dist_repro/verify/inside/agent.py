"""One rank of a Run under `dist-repro verify`: it reports each step, and stops where the plan says."""

from __future__ import annotations

import signal
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_repro.process.steps import Outcome, Step
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Destination, Supervisor
from dist_repro.verify import plan as plans
from dist_repro.verify import reports
from dist_repro.verify.inside import session, variables
from dist_repro.verify.inside.untracked import Watch
from dist_repro.verify.reports import Report, Reporter


class Agent(Supervisor):
    def __init__(self, core: RunCore, destination: Destination) -> None:
        session.current().stop()
        plan = plans.current()
        assert plan is not None
        self._plan, self._home, self._rank = plan, Path(core.home.location), core.job.rank
        self._registry, self._policy, self._tracer = core.registry, core.policy, core.tracer
        self._report = Report(
            core.job.world_size,
            core.registry.virtual_ranks,
            has_workers=any(hasattr(loader.target, "num_workers") for loader in core.registry.loaders.values()),
            own_checkpoints=destination.is_the_scripts,
            periodic=destination.periodic,
            handles_sigterm=signal.SIGTERM in destination.stop_on,
        )
        tracer, saves = core.tracer, weakref.proxy(destination)

        def settle() -> None:
            tracer.write_all()
            saves.finish_save()

        self._reporter = Reporter(self._plan, self._home, self._rank, self._report, settle)
        self._watch: Watch | None = None
        self._followed = core.guide.script.variables.identities
        self._diagnosing = True
        self._reporter.send()

    def saved(self, steps_done: int, *, by_hand: bool) -> None:
        self._report.saved = steps_done
        if by_hand:
            self._report.own_saves.append(steps_done)
        self._reporter.send()

    def training_ended(self) -> None:
        self._reporter.wait_to_be_killed()

    @contextmanager
    def _diagnosis(self) -> Iterator[None]:
        """Report an error in our own diagnostics and turn them off, so that it does not look like the script's."""
        try:
            yield
        except Exception:
            self._diagnosing = False
            reports.report_error(self._plan.scratch, traceback.format_exc())

    def before_step(self, step: Step) -> None:
        self._reporter.before_step(step)
        if self._report.start is None:
            self._begin(step.number)

    def _begin(self, start: int) -> None:
        self._report.start = start
        reports.trace_the_end(self._report, lambda: self._tracer.record_end(self._report.steps_done), self._reporter)
        with self._diagnosis():
            self._watch = Watch(self._registry, self._followed)
            self._report.weights = self._registry.holders_of_weights()
        for loader in self._registry.loaders.values():
            with suppress(TypeError):
                self._report.epoch_length = self._report.epoch_length or loader.reader.length()

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        report, done = self._report, step.steps_done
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
        self._reporter.after_step(step)
        if done == self._plan.save_at:
            self._policy.request()
        self._reporter.terminate_if_due(step)
