"""The core of every run: it owns the step, the state, the checks and the trace.

Two things vary around it. A driver says when steps begin and end, and a destination holds the checkpoints.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

from dist_repro.checkpoint.contents import well_formed
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.data import passes
from dist_repro.data.inbox import Inbox
from dist_repro.data.reader import PassIterator, Reader, watchers
from dist_repro.data.repeats import Repeats
from dist_repro.errors import ReproError
from dist_repro.job import Job, current
from dist_repro.process import steps
from dist_repro.process.steps import Observer, Outcome, Progress, Step
from dist_repro.rng import derivations, global_generators, keras_seeds, replay
from dist_repro.rng.global_generators import counters
from dist_repro.rng.set_up_draws import set_up_draws
from dist_repro.run.differences import Differences
from dist_repro.run.doubts import Doubts
from dist_repro.run.guide import Guide
from dist_repro.run.held_iterators import HeldIterators
from dist_repro.run.interfaces import Destination, Supervisor
from dist_repro.run.loop_place import LoopPlace, SavedPlace
from dist_repro.run.replaced_code import ReplacedCode
from dist_repro.run.save_policy import SavePolicy
from dist_repro.run.step_checks import StepChecks, TrialSave
from dist_repro.run.stepper import Stepper
from dist_repro.run.tracer import Tracer
from dist_repro.startup import provenance
from dist_repro.startup.initialization import cluster
from dist_repro.state.changes import Change
from dist_repro.state.entries import ADAPTERS
from dist_repro.state.registry import Registry
from dist_repro.state.restoring import Restored
from dist_repro.state.undoing import ReadAgain, Undo
from dist_repro.state.watchers import Watcher
from dist_repro.storage.folders import Folder


class Options(NamedTuple):
    """See `Run`."""

    #: The steps to trace in detail, or None for no trace.
    detailed: range | None
    pin: bool = True
    per_rank: Collection[str] = ()
    config: object = None
    check_steps: int = 2
    save_every: int | None = None
    exempt: Collection[str] = ()


class _Rekeyer(Observer):
    """Gives each step a random stream of its own."""

    def __init__(self, job: Job, rank: int | None) -> None:
        self._seed, self._rank = job.seed, rank

    def before_step(self, step: Step) -> None:
        set_up_draws.step_begins()
        counters.restart(step.number)
        global_generators.rekey(derivations.step(self._seed, step.number, self._rank))


class RunCore:
    """Making one is not collective, and raises for state that cannot be saved. `run/assembly.py` connects it."""

    def __init__(self, home: Folder, state: Mapping[str, Any], options: Options) -> None:
        self.cluster, self.job, self.home, self.options = cluster(), current(), home, options
        provenance.learn_secrets(options.config)
        self.registry = registry = Registry(state, options.per_rank, options.exempt)
        keras_seeds.track(registry.keras_generators())
        replay.holders.add(registry)
        set_up_draws.run_made()
        self._of_frameworks = [
            observer
            for adapter in ADAPTERS.active()
            for observer in adapter.prepare(registry.all_entries(), pin=options.pin)
        ]
        registry.watchers = [observer for observer in self._of_frameworks if isinstance(observer, Watcher)]
        registry.refuse_foreign_objects()
        registry.encode(Encoder(leave_on_device=True))  # what cannot be stored fails now, and not at the first save
        with_git = self.cluster.rank == 0
        registry.provenance = provenance.record(options.config, home, registry.contents(), with_git=with_git)
        #: The rank that the steps' streams are keyed by. With virtual ranks, only the turns' streams differ.
        self.keyed_rank = None if registry.virtual_ranks else self.job.rank
        self.progress, self.policy = Progress(), SavePolicy(options.save_every)
        self.tracer = Tracer(self.cluster, home, registry, options.detailed, options.check_steps)
        loaders = (loader.reader.passes for loader in registry.loaders.values())
        self.inbox = Inbox(self.progress, loaders, traced=self.tracer.enabled)
        self.place = LoopPlace(self.inbox)
        self.differences = Differences(self.cluster, self.tracer, self.inbox)
        self.guide = Guide(registry, self.inbox, self.place, self.differences, options.exempt)
        self._replaced_code = ReplacedCode(registry, self.inbox, self.differences)
        self._held_iterators = HeldIterators(registry, self.guide, self.place, self.differences)
        self.doubts = Doubts(self.inbox, self.place)
        self._stepper = Stepper(self.progress)
        self.started = self.closed = False

    def connect(self, destination: Destination, supervisor: Supervisor) -> None:
        """Set who sees each step, and in which order."""
        # The destination holds the core. A cycle would keep its lock and signal handlers after the run is dropped.
        self._destination: Destination = weakref.proxy(destination)
        self.supervisor = supervisor
        for watcher in self.registry.watchers:
            watcher.run = weakref.ref(self)
        self._stepper.before = [
            self.inbox,
            self.guide,
            self._replaced_code,
            self._held_iterators,
            self.place,
            self._destination,  # makes a save that has waited for this moment
            self.doubts,
            StepChecks(self.cluster, self.registry),
            supervisor,
            self.tracer,
            _Rekeyer(self.job, self.keyed_rank),
            *self._of_frameworks,
        ]
        # A save comes last, so that it holds all that the step has left.
        self._stepper.after = [
            self.inbox,
            *reversed(self._of_frameworks),
            self.tracer,
            supervisor,
            self.place,
            self.guide,
            Repeats(self.inbox),
            self._replaced_code,
            self._held_iterators,
            self.differences,
            self._destination,
            TrialSave(self.registry, self.guide),
        ]
        self.inbox.adopt_loaders()
        steps.set_current(None)  # an earlier run may have been given up inside a step
        steps.epoch = None

    # Starting

    def start(self, call: str, steps_done: int) -> None:
        """Collective: begin to train from the state as it is."""
        self.progress.steps_done = steps_done
        self.tracer.start(call, steps_done)
        self.started = True

    def prepare_resume(self, call: str) -> None:
        """Call it before a checkpoint is loaded. If that fails, no step goes on as though none had been tried."""
        if self.progress.step is not None:
            raise ReproError(f"{call} was called inside a step. Call it before the training loop.")
        self._require_open()
        self.started = False
        self.inbox.adopt_loaders()
        self.inbox.awaits_first_step = True

    def resume(
        self,
        call: str,
        where: object,
        steps_done: int,
        restored: Restored,
        *,
        exact: bool,
        repeats: bool,
        read_again: ReadAgain | None = None,
        undoes: bool = True,
    ) -> None:
        """Collective: go on from the checkpoint at `where`, whose state has been loaded.

        `repeats` says that the steps from here on should equal any earlier record of them. Without `undoes`, what the
        script does to `state` before its first step stays.
        """
        differences = self.differences
        differences.restart(steps_done, checks=exact and bool(steps_done or restored.place))
        self.guide.script.stack.resumed_here()
        with well_formed(str(where)):
            self.rewind(steps_done, cast(SavedPlace, restored.place), restored.variables, read_again, undoes=undoes)
        self.tracer.start(call, steps_done, checks=differences.checks, repeats=repeats, accepted=not exact)
        self.registry.lost += [change.partition(". ")[0] for change in restored.changes]
        differences.add_unless_repeated(restored.changes)
        differences.meet(call)
        self._replaced_code.restart()
        self._held_iterators.restart()
        if not self.guide.runs_twice:
            self.registry.settle()
        self.doubts.clear()
        self.started = True
        self.on_the_way()

    def rewind(
        self,
        steps_done: int,
        place: SavedPlace,
        variables: dict[str, Change],
        read_again: ReadAgain | None,
        *,
        undoes: bool = True,
    ) -> None:
        """Put the count of steps and the loops back to where a save found them. The run must then be started again."""
        self.started = False
        self._stepper.restart(steps_done)
        self.policy.reset()
        has_moment = "moment" in place or "call moment" in place
        undo = Undo(self.cluster, self.registry, read_again) if undoes and has_moment else None
        self.place.restart(place)
        self.guide.restart(place, variables, undo)
        self.watch_loaders()

    def rewind_in_place(self, read_again: ReadAgain) -> None:
        """Take the state as it is now for the one that the script is on its way back to."""
        if (way_back := self.guide.way_back) and way_back.reentry.undo:
            way_back.reentry.undo = Undo(self.cluster, self.registry, read_again)

    def _require_open(self) -> None:
        if self.closed:
            raise ReproError("This Run has been closed. Make a new one, and resume it.")

    def require_start(self, call: str) -> None:
        """Collective if the run has not started yet."""
        self._require_open()
        if self.differences.error:
            raise self.differences.error
        if current() is not self.job and current() != self.job:
            raise ReproError("dist_repro.init() has changed the seed since this Run was made. Make a new Run.")
        if not self.started:
            self._destination.start_fresh(call)

    # Steps

    def watch_loaders(self) -> None:
        """Take control whenever the script turns to a loader, until the next step has ended."""
        watchers.add(self)

    def on_the_way(self, reader: Reader | None = None) -> None:
        if (way_back := self.guide.way_back) and self._is_own_thread():
            if reader is not None:
                way_back.place_loader(reader)
            way_back.on_the_way()

    def is_on_the_way(self) -> bool:
        way_back = self.guide.way_back
        return self.guide.calls.is_on_the_way or (way_back is not None and not way_back.is_back())

    def holders(self) -> Mapping[str, object]:
        return self.guide.script.variables.holders

    def report(self, problem: str, *, is_in_step: bool) -> None:
        self.differences.report(problem, is_in_step=is_in_step)

    def _is_own_thread(self) -> bool:
        return threading.get_ident() == self.inbox.thread and os.getpid() == self.cluster.pid and not self.closed

    def fetching(self, iterator: PassIterator) -> bool:
        if not self._is_own_thread() or not iterator.reader.passes.may_feed(self.inbox):
            return False
        in_steps, in_step = bool(passes.fetching), self.progress.step is not None
        if self.guide.way_back:
            return self.guide.way_back.fetching(iterator, in_steps=in_steps, in_step=in_step)
        if not self.policy.deferred() or in_steps or in_step:
            return False
        if self.guide.is_at_head(iterator):
            if iterator.is_fresh:
                self.guide.pass_begins(iterator)
            self._destination.at_head()
        else:
            for loader in self.registry.loaders.values():
                if loader.reader is iterator.reader:
                    loader.expect_save()
        return False

    def begin_step(self, *, of_script: bool = False, in_steps_loop: bool = False) -> Step:
        self.require_start("run.step()")
        step = self._stepper.begin(of_script=of_script, in_steps_loop=in_steps_loop)
        steps.set_current(step)
        return step

    def end_step(self, outcome: Outcome, *, may_save: bool = True, defer_save: bool = False) -> None:
        """End the step in progress. See `Step.may_save` and `Step.defers_save` for the options."""
        steps.set_current(None)
        if watchers:
            watchers.discard(self)
        self._stepper.end(outcome, may_save=may_save, defer_save=defer_save)

    def abandon_step(self) -> None:
        """End the step in progress, if there is one, as one that raised."""
        if self.progress.step is not None:
            self.end_step(Outcome.RAISED)

    def log(self, values: Mapping[str, object]) -> None:
        if not self.guide.runs_twice:
            self.tracer.log(self.progress.steps_done, values, in_step=self.progress.step is not None)

    def close(self) -> None:
        self.closed = True
        self.tracer.close()
        self.guide.script.forget()
        self.guide.way_back = None
