"""`Run`: steps that draw the same numbers every time, and when to save between them."""

from __future__ import annotations

import logging
import signal
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

from dist_repro import frameworks
from dist_repro.checkpoint import writing
from dist_repro.checkpoint.stores.selection import store_in
from dist_repro.data import position as cursor
from dist_repro.data.resumable import Source
from dist_repro.errors import Once, ReproError, as_integer, check_integer
from dist_repro.job import current
from dist_repro.process import signals, verify_plan
from dist_repro.process.progress import progress
from dist_repro.rng import global_generators
from dist_repro.rng.keys import key
from dist_repro.run import preemption, tracer
from dist_repro.run.checkpointer import Checkpoints
from dist_repro.run.save_interval import SaveInterval
from dist_repro.startup.initialization import cluster
from dist_repro.state import agreement
from dist_repro.state.entries import Watcher
from dist_repro.state.registry import Registry
from dist_repro.storage import paths
from dist_repro.storage.folders import Location, PathLike
from dist_repro.trace import fingerprints
from dist_repro.verify.agent import Agent

logger = logging.getLogger("dist_repro")

T = TypeVar("T")


class Run:
    """A training run that can be killed anywhere and resumed on the same bits. Collective.

    Args:
        path: The run's directory, or a URL such as s3://bucket/run. Only sharded state needs shared storage.
        state: Everything that training changes, by name: objects with `state_dict` and
            `load_state_dict`, our loaders, generators, arrays, and dicts or lists of plain values.
        save_every: Steps between checkpoints, or a time span such as "10m". With None, only `save` writes them.
        keep: How many of the newest checkpoints to keep, besides tagged ones. None keeps all.
        pin: Whether to call `pin_reduction` on DDP models.
        per_rank: Names of models or loaders in `state` that differ between ranks on purpose.
        background: Whether periodic saves are written while training goes on, from a copy of the state.
        trace: False keeps none. A range of steps adds each module's output and gradient for those.
        stop_on: The signals on which all ranks save the same step and exit with status 75.
    """

    def __init__(
        self,
        path: PathLike,
        state: Mapping[str, Any],
        *,
        save_every: int | timedelta | str | None = None,
        keep: int | None = 3,
        pin: bool = True,
        per_rank: Collection[str] = (),
        background: bool = False,
        trace: bool | range = True,
        stop_on: Collection[signal.Signals] = signals.SIGNALS,
    ) -> None:
        ranks = cluster()
        self._job = current()

        def set_up() -> list[Any]:
            writing.settle()  # an earlier Run of this process may still be saving here
            schedule, rehearsal = SaveInterval(save_every), verify_plan.current()
            self._schedule = SaveInterval(None) if rehearsal else schedule
            self._background = bool(background)
            kept = None if keep is None else check_integer("keep", keep, 1)
            detailed = tracer.detailed_steps(trace)
            self._interruptions = preemption.Interruptions(ranks, self._schedule, signals.check_signals(stop_on))
            self._store = store = store_in(paths.to_write(path))
            self._registry = Registry(state, per_rank)
            self._watchers: list[Watcher] = []
            for framework in frameworks.active():
                self._watchers += framework.state.prepare(self._registry.entries, pin=pin)
            self._registry.capture()  # what cannot be stored fails now, not at the first save
            if ranks.rank == 0:
                store.claim()
            self._checkpoints = Checkpoints(ranks, store, self._registry, kept)
            self._tracing = tracer.Tracing(ranks, store.home, self._registry, detailed)
            self._agent = rehearsal and Agent(rehearsal, Path(store.path), self._registry)
            remedy = "Pass the same on every rank."
            return [
                ["virtual ranks", self._registry.virtual_ranks, remedy],
                ["save_every", str(schedule), remedy],
                ["pin", bool(pin), remedy],
                ["background", self._background, remedy],
                ["whether to keep a trace", detailed is not None, remedy],
            ]

        agreement.require(ranks, "Run()", set_up)
        if ranks.agree("Run()", lambda: bool(self._registry.meshes), any):
            self._checkpoints.require_shared_storage("Run()")
        self._adopt_loaders()
        progress.thread = threading.get_ident()
        progress.in_step = False
        self._steps_done = 0
        self._started = False
        self._reset_schedule()

    def _reset_schedule(self) -> None:
        #: What opened the step in progress: None between steps.
        self._opener: object | None = None
        self._due = False
        self._due_at_next_step = False
        self._after_micro_step = False
        #: Whether a signal has asked for the process to end after the next save.
        self._stopping = False
        #: The tags of a save made inside the step in progress, which is made again when the step ends.
        self._resave: list[str] | None = None
        #: How the last step ended, if not cleanly: "raised", or "left" for a loop body that did not come back.
        self._broken: str | None = None
        self._old_errors = _errors()
        self._once = Once()

    def _adopt_loaders(self) -> None:
        for source in self._registry.sources.values():
            source._cursor.adopt()

    @property
    def path(self) -> Location:
        """A `Path`, or the URL as a str."""
        return self._store.path

    @property
    def steps_done(self) -> int:
        """Finished steps. Inside a step, that is its zero-based number."""
        return self._steps_done

    def resume(
        self,
        *,
        source: PathLike | None = None,
        step: int | None = None,
        tag: str | None = None,
        exact: bool = True,
    ) -> int:
        """Collective: load the newest whole checkpoint and return the steps done, 0 in a new directory.

        Args:
            source: Another run's directory, or one checkpoint, to start from.
            step: Load this step's checkpoint.
            tag: Load the newest checkpoint with this tag.
            exact: False accepts another seed, rank count or loader layout, and so other results.
        """
        if self._opener is not None:
            raise ReproError("run.resume() was called inside a step. Call it before the training loop.")
        trained, self._started = self._steps_done, False
        self._adopt_loaders()
        resumed = self._checkpoints.resume(source, step, tag, exact=exact)
        if resumed is None and trained:
            raise ReproError(
                f"This Run has taken {trained} steps and has no checkpoint to go back to. Build the model "
                "and the Run again to start over."
            )
        self._steps_done = resumed.steps_done if resumed else 0
        self._set_out("run.resume()", repeats=exact and (resumed is None or resumed.own))
        self._reset_schedule()
        return self._steps_done

    @contextmanager
    def step(self, *, save: bool = True) -> Iterator[None]:
        """One whole update, drawing from a stream of `(seed, step, rank)`. It counts if it ends cleanly.

        `save=False` marks a micro-step of gradient accumulation, after which a save that is due waits.
        """
        self._begin(self)
        try:
            yield
        except BaseException:
            self._fail()
            raise
        self._end(may_save=save)

    @overload
    def steps(self, over: int) -> Steps[int]: ...

    @overload
    def steps(self, over: Iterable[T]) -> Steps[T]: ...

    def steps(self, over: int | Iterable[Any]) -> Steps[Any]:
        """Make each loop body a step: one for each item, or, given a total, for each step number left."""
        if as_integer(over) is not None and not isinstance(over, Sized):
            return Steps(self, check_integer("The total of steps", over, 0))
        if not isinstance(over, Iterable) and not hasattr(over, "__getitem__"):
            raise ReproError(f"run.steps() got {over!r}. Pass a loader, or a total such as run.steps(1000).")
        for framework in frameworks.active():
            framework.state.check_iterable(over)
        return Steps(self, over)

    def log(self, /, **values: Any) -> None:
        """Add values to the trace, for `dist-repro diff` to compare and to plot. Tensors need no `.item()`.

        Log only what should be the same in every run: a loss, but not a timing.
        """
        self._tracing.log(self._steps_done, values, in_step=self._opener is not None)

    def save(self, *, tag: str | None = None, background: bool = False) -> Location:
        """Collective: write a checkpoint now, and return its directory. A tag exempts it from pruning.

        Inside a step it counts that step as done, and is written once more when the step ends.
        With `background`, it returns once the state has been copied.
        """
        if tag is not None and not (isinstance(tag, str) and tag):
            raise ReproError(f"tag={tag!r} is not valid. Pass a word, as in run.save(tag='best').")
        self._start("run.save()")
        failing = any(error is not None and error is not old for error, old in zip(_errors(), self._old_errors))
        if self._broken == "raised" or (self._broken == "left" and failing):
            raise ReproError(
                "The last step was interrupted by an exception, so the state may be half updated, and "
                "saving it would make a resume wrong. Resume from the last checkpoint instead."
            )
        tags = [] if tag is None else [tag]
        if self._opener is not None:
            self._resave = sorted({*tags, *(self._resave or ())})
            self._checkpoints.save(self._steps_done + 1, self._resave, inside_step=True)
            return self._store.folder(self._steps_done + 1).location
        if self._after_micro_step:
            self._once.warn(
                "run.save() follows a step(save=False). Gradients that are accumulating anywhere but in a torch "
                "model's .grad are lost on resume. Save after the step that updates the weights."
            )
        self._save(tags, " ".join(["saved", *tags]), background=background)
        return self._store.folder(self._steps_done).location

    def _start(self, call: str) -> None:
        if current() is not self._job and current() != self._job:
            raise ReproError("dist_repro.init() has changed the seed since this Run was made. Make a new Run.")
        if not self._started:
            self._checkpoints.start_fresh(call)
            self._set_out(call, repeats=False)

    def _set_out(self, call: str, *, repeats: bool) -> None:
        self._tracing.start(call, self._steps_done, repeats=repeats)
        self._interruptions.start(call, self._steps_done)
        self._started = True

    def _begin(self, opener: object) -> None:
        if self._opener is not None:
            raise ReproError(
                "A step was begun inside another. Use either `with run.step():` or `run.steps(...)` "
                "around one update, not both."
            )
        self._start("run.step()")
        self._interruptions.listener.listen()
        for position in cursor.live:
            position.step_began()
        if self._due_at_next_step:
            self._save_when_due([], "before")
        if self._agent:
            if self._agent.stops_at(self._steps_done):
                self._checkpoints.finish()
                self._tracing.write(wait=True)
                self._agent.wait_to_be_killed()
            self._agent.begin(self._steps_done)
        self._tracing.begin(self._steps_done)
        self._opener, self._broken, self._old_errors = opener, None, _errors()
        progress.begin(self._steps_done)
        # With virtual ranks, those have the ranks' streams, and the rest of the step is the same everywhere.
        rank = "all" if self._registry.virtual_ranks else self._job.rank
        global_generators.rekey(key(self._job.seed, "step", self._steps_done, rank))
        for watcher in self._watchers:
            watcher.begin()

    def _fail(self) -> None:
        self._broken, progress.failure = "raised", None
        self._leave()

    def _leave(self) -> list[str] | None:
        self._opener, progress.in_step = None, False
        self._tracing.leave()
        for watcher in self._watchers:
            watcher.end()
        resave, self._resave = self._resave, None
        return resave

    def _end(self, *, may_save: bool, last: bool = False, item: fingerprints.Fingerprint | None = None) -> None:
        """`last` is for a trainer's last step of an epoch: any save waits, because it cannot resume there."""
        if (failure := progress.failure) is not None and may_save:
            self._fail()
            raise failure
        resave, pass_ended = self._count(item, may_save=may_save, finished=True)
        reasons = self._interruptions.after_step(self._steps_done)
        self._stopping |= preemption.SIGNAL in reasons
        self._due |= self._stopping or preemption.TIME in reasons
        if preemption.FAILED_SAVE in reasons:
            self._checkpoints.finish()
        if not may_save:
            return
        if not last and (resave is not None or (self._due and not pass_ended)):
            self._save_when_due(resave or [], "after")
        else:
            # Waiting takes in the code after the inner loop, and a resumed epoch is then never empty.
            self._due_at_next_step = self._due or resave is not None

    def _abandon(self, item: fingerprints.Fingerprint | None) -> None:
        """A loop body did not come back. `break` and an exception look alike from here, so count the step
        as `break` would have it, but save nothing."""
        self._count(item, may_save=False, finished=False)
        self._after_micro_step, self._broken = False, "left"

    def _count(
        self, item: fingerprints.Fingerprint | None, *, may_save: bool, finished: bool
    ) -> tuple[list[str] | None, bool]:
        """Returns the tags of a save to repeat, and whether the step's batch was the last of a pass."""
        resave = self._leave()
        self._steps_done += 1
        self._after_micro_step = not may_save
        pass_ended = any([position.step_ended() and position.managed for position in cursor.live])  # noqa: C419
        self._due |= self._schedule.counted_out(self._steps_done)
        self._tracing.end(self._steps_done - 1, item, finished=finished)
        if self._agent:
            self._due |= self._agent.end(self._steps_done, may_save=may_save, pass_ended=pass_ended)
        return resave, pass_ended

    def _save_when_due(self, tags: list[str], moment: str) -> None:
        self._save(tags, moment, background=self._background and not self._stopping and not tags)
        if self._stopping:
            self._stopping = self._due = self._due_at_next_step = False
            self._interruptions.listener.answer()
            if self._job.rank == 0:
                logger.warning("dist_repro: stopping on a signal. Step %d is saved in %s.", self._steps_done, self.path)
            raise SystemExit(signals.STATUS)

    def _save(self, tags: list[str], moment: str, *, background: bool) -> None:
        """`moment` tells the trace which states can be compared: code between steps may change them."""
        for message in cursor.misuses():
            self._once.warn(message)
        self._interruptions.listener.busy = True
        try:
            on_failure = self._interruptions.on_failed_save if background else None
            digests = self._checkpoints.save(self._steps_done, tags, on_failure=on_failure)
        finally:
            self._interruptions.listener.busy = False
        self._interruptions.saved()
        if self._agent:
            self._agent.saved(self._steps_done)
        self._due = self._stopping
        self._due_at_next_step &= self._stopping
        self._tracing.state(self._steps_done - (moment == "after"), moment, digests)
        self._tracing.write(wait=True)


def _errors() -> tuple[object, object]:
    """The exception being handled, and the last one that reached a prompt or a notebook."""
    return sys.exc_info()[1], getattr(sys, "last_value", None)


class Steps(Generic[T]):
    """What `run.steps` returns. It has the length of what it wraps, for progress bars."""

    def __init__(self, run: Run, over: int | Iterable[T]) -> None:
        self._run = run
        self._over = over

    def _items(self) -> Any:
        return range(self._run.steps_done, self._over) if isinstance(self._over, int) else self._over

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[T]:
        run, loop = self._run, object()
        for item in self._items():
            # Our loaders fingerprint their own batches, in their workers.
            unmarked = progress.traced and not isinstance(self._over, (int, Source)) and not cursor.any_in_hand()
            mark = fingerprints.of(item) if unmarked else None
            run._begin(loop)
            try:
                yield item
            except GeneratorExit:
                if run._opener is loop:
                    run._abandon(mark)
                raise
            run._end(may_save=True, item=mark)
