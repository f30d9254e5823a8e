"""`Run`: steps that draw the same numbers every time, and when to save between them."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, overload

from dist_repro import frameworks
from dist_repro.checkpoint import writing
from dist_repro.checkpoint.stores.selection import store_in
from dist_repro.errors import ReproError, as_integer, check_integer
from dist_repro.process import signals, verify_plan
from dist_repro.process.steps import Exit, Outcome
from dist_repro.run import last_save, tracer, wrappers
from dist_repro.run.checkpointer import Checkpointer
from dist_repro.run.loops import Steps
from dist_repro.run.own_checkpoints import OwnCheckpoints
from dist_repro.run.parts import Parts
from dist_repro.run.preemption import Preemption
from dist_repro.run.save_interval import SaveInterval
from dist_repro.run.save_policy import SavePolicy
from dist_repro.run.saver import Saver
from dist_repro.run.starting_point import Request
from dist_repro.startup.initialization import cluster
from dist_repro.state import agreement
from dist_repro.storage import paths
from dist_repro.storage.folders import Location, PathLike

T = TypeVar("T")


class Run:
    """A training run that can be killed anywhere and resumed on the same bits. Collective.

    Args:
        path: The run's directory, or a URL such as s3://bucket/run. Only sharded state needs shared storage.
            With None, the checkpoints stay your own: add `state_dict()` to them.
        state: Everything that training changes, by name: objects with `state_dict` and
            `load_state_dict`, our loaders, generators, arrays, and dicts or lists of plain values.
        save_every: Steps between checkpoints, or a time span such as "10m". With None, only `save` and `close`
            write them.
        keep: How many of the newest checkpoints to keep, besides tagged ones. None keeps all.
        pin: Whether to call `pin_reduction` on DDP models.
        per_rank: Names of models or loaders in `state` that differ between ranks on purpose.
        background: Whether periodic saves are written while training goes on, from a copy of the state.
        trace: False keeps none. A range of steps adds each module's output and gradient for those.
        stop_on: The signals on which all ranks save the same step and exit with status 75.
        check_steps: After such a save, take up to so many more steps for the trace alone, and then undo them. The
            resume repeats them, and warns if they differ. 0 turns that off.
        config: The run's settings: a mapping, Namespace, dataclass or OmegaConf object. It is recorded, and a resume
            warns if it has changed. It is never restored.
    """

    def __init__(
        self,
        path: PathLike | None,
        state: Mapping[str, Any],
        *,
        save_every: int | timedelta | str | None = None,
        keep: int | None = 3,
        pin: bool = True,
        per_rank: Collection[str] = (),
        background: bool = False,
        trace: bool | range = True,
        stop_on: Collection[signal.Signals] = signals.SIGNALS,
        check_steps: int = 2,
        config: Any = None,
    ) -> None:
        ranks = cluster()
        self._saver: Saver | OwnCheckpoints
        if path is None:
            asks_for_files = save_every is not None or background or isinstance(trace, range)
            self._set_up_without_directory(state, asks_for_files, pin=pin, per_rank=per_rank, config=config)
            return
        with suppress(ReproError):  # a bad path is reported below, on all ranks
            last_save.discard(paths.to_write(path).location)  # this run takes the place of the one that was there
        last_save.make_all(ranks)

        def set_up() -> list[agreement.Claim]:
            writing.settle()  # an earlier Run of this process may still be saving here
            asked = SaveInterval(save_every)
            interval = SaveInterval(None) if verify_plan.current() else asked  # `verify` chooses when to save
            kept = None if keep is None else check_integer("keep", keep, 1)
            checks = check_integer("check_steps", check_steps, 0)
            detailed, stop_signals = tracer.detailed_steps(trace), signals.check_signals(stop_on)
            store, policy = store_in(paths.to_write(path)), SavePolicy(interval.steps)
            self._parts = parts = Parts(
                ranks,
                store.home,
                state,
                policy,
                detailed=detailed,
                pin=pin,
                per_rank=per_rank,
                config=config,
                check_steps=checks,
            )
            if ranks.rank == 0:
                store.claim()
            self._checkpointer = checkpointer = Checkpointer(
                ranks, store, parts.registry, kept, parts.tracer.last_saved
            )
            self._preemption = preemption = Preemption(ranks, policy, interval, stop_signals, checkpointer.finish)
            self._saver = Saver(parts, checkpointer, preemption, background=bool(background), check_steps=checks)
            parts.assemble(self._saver, preemption)
            if parts.agent:
                parts.agent.before_kill.append(checkpointer.finish)
                parts.agent.describe(periodic=save_every is not None, stop_on=stop_signals)
            return [
                agreement.Claim("virtual ranks", parts.registry.virtual_ranks),
                agreement.Claim("save_every", str(asked)),
                agreement.Claim("check_steps", checks),
                agreement.Claim("pin", bool(pin)),
                agreement.Claim("background", bool(background)),
                agreement.Claim("whether to keep a trace", detailed is not None),
            ]

        agreement.require(ranks, "Run()", set_up)
        if ranks.agree("Run()", self._parts.registry.has_shards, any):
            self._checkpointer.require_shared_storage("Run()")
        self._stepper = self._parts.stepper

    def _set_up_without_directory(self, state: Mapping[str, Any], asks_for_files: bool, **options: Any) -> None:
        def set_up() -> list[agreement.Claim]:
            if asks_for_files:
                raise ReproError(
                    "Run(None, ...) writes nothing, so save_every=, background= and trace= do not apply. Leave them "
                    "out, or pass a directory."
                )
            plan = verify_plan.current()
            home = paths.folder_at(Path(plan.scratch, "own") if plan else os.devnull)
            detailed = tracer.detailed_steps(True) if plan else None
            self._parts = parts = Parts(cluster(), home, state, SavePolicy(), detailed=detailed, **options)
            self._stepper, self._saver = parts.stepper, OwnCheckpoints(parts)
            parts.assemble(self._saver)
            if parts.agent:
                parts.agent.describe(periodic=False, stop_on=(), own_checkpoints=True)
            return [
                agreement.Claim("virtual ranks", parts.registry.virtual_ranks),
                agreement.Claim("pin", bool(options["pin"])),
            ]

        agreement.require(cluster(), "Run(None)", set_up)

    def _with_directory(self, call: str) -> Saver:
        if not isinstance(self._saver, Saver):
            raise ReproError(
                f"{call} needs a directory, and this is Run(None, ...). Pass one, or keep run.state_dict() in your own "
                "checkpoints and call run.load_state_dict()."
            )
        return self._saver

    def _without_directory(self, call: str) -> OwnCheckpoints:
        if not isinstance(self._saver, OwnCheckpoints):
            raise ReproError(
                f"{call} is for checkpoints of your own, and this Run writes its own. Use run.save() and run.resume(), "
                "or make it with Run(None, state)."
            )
        return self._saver

    @property
    def path(self) -> Location:
        """A `Path`, or the URL as a str."""
        self._with_directory("run.path")
        return self._checkpointer.store.path

    @property
    def steps_done(self) -> int:
        """Finished steps. Inside a step, that is its zero-based number."""
        return self._stepper.steps_done

    def resume(
        self,
        *,
        source: PathLike | None = None,
        step: int | None = None,
        tag: str | None = None,
        exact: bool = True,
        new_hyperparameters: bool = False,
    ) -> int:
        """Collective: load the newest whole checkpoint and return the steps done, 0 in a new directory.

        Args:
            source: Another run's directory, or one checkpoint, for this run's first launch to start from.
            step: Load this step's checkpoint.
            tag: Load the newest checkpoint with this tag.
            exact: False accepts another seed, rank count or loader layout, and so other results.
            new_hyperparameters: Where the script now gives an optimizer, a scheduler or a dict of settings other
                values than the saved run started with, keep the new ones. By default the checkpoint's replace them.
        """
        if self._stepper.step is not None:
            raise ReproError("run.resume() was called inside a step. Call it before the training loop.")
        trained, saver = self.steps_done, self._with_directory("run.resume()")
        saver.prepare_resume()
        self._stepper.inbox.adopt_loaders()
        request = Request(source, step, tag)
        resumed = self._checkpointer.resume(request, exact=exact, keep_new=bool(new_hyperparameters))
        if resumed is None and trained:
            raise ReproError(
                f"This Run has taken {trained} steps and has no checkpoint to go back to. Build the model "
                "and the Run again to start over."
            )
        steps_done, place = (resumed.steps_done, resumed.place) if resumed else (0, {})
        exact = resumed.exact if resumed else exact
        repeats = exact and (resumed is None or resumed.repeats)
        saver.start("run.resume()", steps_done, place, repeats=repeats, exact=exact)
        self._stepper.inbox.awaits_first_step = True
        return steps_done

    @contextmanager
    def step(self, *, save: bool = True) -> Iterator[None]:
        """One whole update, drawing from a stream of `(seed, step, rank)`. It counts if it ends cleanly.

        `save=False` marks a micro-step of gradient accumulation, after which a save that is due waits.
        """
        step = self._stepper.begin()
        try:
            yield
        except BaseException as error:
            step.exit = Exit.SYSTEM_EXIT if isinstance(error, SystemExit) else Exit.EXCEPTION
            self._stepper.abandon()
            raise
        self._stepper.end(Outcome.FINISHED, may_save=save)

    @overload
    def steps(self, over: int) -> Steps[int]: ...

    @overload
    def steps(self, over: Iterable[T]) -> Steps[T]: ...

    def steps(self, over: int | Iterable[Any]) -> Steps[Any]:
        """Make each loop body a step: one for each item, or, given a total, for each step number left.

        After a resume it goes on where it stood: in a range or a list, and in our loaders inside `enumerate`, `islice`,
        `chain`, `zip` or `tqdm`.
        """
        if as_integer(over) is not None and not isinstance(over, Sized):
            return Steps(self._parts, self._saver, check_integer("The total of steps", over, 0))
        if isinstance(over, (str, bytes)) or not (isinstance(over, Iterable) or hasattr(over, "__getitem__")):
            raise ReproError(f"run.steps() got {over!r}. Pass a loader, or a total such as run.steps(1000).")
        registry = self._parts.registry
        over = next((entry.target for entry in registry.loaders.values() if entry.given is over), over)
        for part in wrappers.take_apart(over).all_parts():
            in_state = any(entry.target is part.source for entry in registry.entries.values())
            if not in_state:
                for framework in frameworks.active():
                    framework.state.check_iterable(part.source)
        return Steps(self._parts, self._saver, over)

    def log(self, /, **values: Any) -> None:
        """Add values to the trace, for `dist-repro diff` to compare and to plot. Tensors need no `.item()`.

        Log only what should be the same in every run: a loss, but not a timing.
        """
        self._parts.tracer.log(self.steps_done, values, in_step=self._stepper.step is not None)

    def save(self, *, tag: str | None = None, background: bool = False) -> Location:
        """Collective: write a checkpoint now, and return its directory. A tag exempts it from pruning.

        Inside a step it counts that step as done, and is written once more when the step ends. A save with other
        weights swapped in, or of a step that was cut short, can be loaded, but `resume` does not go on from it.
        With `background`, it returns once the state has been copied.
        """
        if tag is not None and not (isinstance(tag, str) and tag):
            raise ReproError(f"tag={tag!r} is not valid. Pass a word, as in run.save(tag='best').")
        saved = self._with_directory("run.save()").save_now([] if tag is None else [tag], background=background)
        return self._checkpointer.store.folder(saved).location

    def stop(self) -> None:
        """Have all ranks save the same step and exit with status 75, as on SIGTERM. Any rank or thread may call it.

        It returns at once. The save follows the step in progress, or one soon after it.
        """
        self._with_directory("run.stop()")
        self._preemption.stop()

    def state_dict(self, *, gather: bool = False) -> dict[str, str]:
        """For `Run(None, ...)`: what a checkpoint of your models and optimizers leaves out, as one small value.

        It sends nothing, so rank 0 may call it alone. Where ranks hold state of their own it raises, and all must
        call it with `gather=True`. Inside a step it counts that step as done.
        """
        return self._without_directory("run.state_dict()").state_dict(gather=bool(gather))

    def load_state_dict(self, state_dict: Mapping[str, str], *, exact: bool = True) -> None:
        """Collective: go on from what `state_dict` returned. Load your models and optimizers first: it checks them.

        `exact=False` accepts other weights, or another seed, rank count or loader layout, and so other results.
        """
        self._without_directory("run.load_state_dict()").load_state_dict(state_dict, exact=bool(exact))

    def close(self) -> None:
        """Collective: save the last step if it is not saved yet, finish background work, and release the directory."""
        if self._stepper.step is not None:
            raise ReproError("run.close() was called inside a step. Call it after the loop, or call run.stop() here.")
        self._saver.close(failed=False)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ends_well = error is None or (isinstance(error, SystemExit) and not error.code)
        self._saver.close(failed=not ends_well or self._stepper.step is not None)


def parts_of(run: Run) -> Parts:
    """The way in for other drivers of a run's steps, such as Keras's `fit`."""
    return run._parts  # noqa: SLF001
