"""`Run`: steps that draw the same numbers every time, and when to save between them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, overload

from dist_repro.checkpoint import writing
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.errors import ReproError, as_integer, check_integer
from dist_repro.process import overrides, signals
from dist_repro.process.steps import Exit, Outcome
from dist_repro.run import last_save, tracer, wrappers
from dist_repro.run.assembly import assemble
from dist_repro.run.core import Options, RunCore
from dist_repro.run.directory import Directory, Saving
from dist_repro.run.loops import Epochs, Steps
from dist_repro.run.own_checkpoints import OwnCheckpoints
from dist_repro.run.save_policy import SaveInterval
from dist_repro.run.starting_point import Request
from dist_repro.startup.initialization import cluster
from dist_repro.state.entries import ADAPTERS
from dist_repro.storage import paths
from dist_repro.storage.folders import Location, PathLike

T = TypeVar("T")


class Run:
    """A training run that can be killed anywhere and resumed on the same bits. Collective.

    Args:
        path: The run's directory, or a URL such as s3://bucket/run. Only sharded state needs shared storage.
            With None, the checkpoints stay your own: add `state_dict()` to them.
        state: The models, optimizers and loaders, and whatever else `load` is to give, by name: objects with
            `state_dict` and `load_state_dict`, our loaders, generators, arrays, and dicts or lists of plain values.
        save_every: Steps between checkpoints, or a time span such as "10m". With None, only `save` and `close`
            write them.
        keep: How many of the newest checkpoints to keep, besides tagged ones. None keeps all.
        pin: Whether to pin the reduction of DDP models, and of FSDP2 models over NCCL.
        per_rank: Names of models or loaders in `state` that differ between ranks on purpose.
        background: Whether periodic saves are written while training goes on, from a copy of the state.
        trace: False keeps none. A range of steps adds each module's output and gradient for those.
        stop_on: The signals on which all ranks save the same step and exit with status 75.
        check_steps: After such a save, take up to so many more steps for the trace alone, and then undo them. The
            resume repeats them, and stops if they differ. 0 turns that off.
        config: The run's settings: a mapping, Namespace, dataclass or OmegaConf object. It is recorded, and a resume
            stops if it has changed, unless a repeated step shows that to make no difference. It is never restored.
        exempt: Names of variables and attributes that belong to the launch, and are neither saved nor compared.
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
        config: object = None,
        exempt: Collection[str] = (),
    ) -> None:
        verifying = overrides.current()

        def with_directory(path: PathLike) -> tuple[RunCore, Directory]:
            writing.settle()  # an earlier Run of this process may still be saving here
            asked = SaveInterval(save_every)
            interval = SaveInterval(None) if verifying else asked  # `verify` chooses when to save
            kept = None if keep is None else check_integer("keep", keep, 1)
            checks = check_integer("check_steps", check_steps, 0)
            options = Options(
                tracer.detailed_steps(trace), pin, per_rank, config, checks, interval.steps, _names(exempt)
            )
            saving = Saving(asked, interval, kept, bool(background), signals.check_signals(stop_on))
            store = store_in(paths.to_write(path))
            core = RunCore(store.home, state, options)
            return core, Directory(core, store, saving)

        def without_directory() -> tuple[RunCore, OwnCheckpoints]:
            if save_every is not None or background or isinstance(trace, range):
                raise ReproError(
                    "Run(None, ...) writes nothing, so save_every=, background= and trace= do not apply. Leave them "
                    "out, or pass a directory."
                )
            home = paths.folder_at(Path(verifying.scratch, "own") if verifying else os.devnull)
            detailed = tracer.detailed_steps(True) if verifying else None
            core = RunCore(home, state, Options(detailed, pin, per_rank, config, exempt=_names(exempt)))
            return core, OwnCheckpoints(core)

        self._destination: Directory | OwnCheckpoints
        if path is None:
            self._destination = assemble("Run(None)", without_directory)
        else:
            last_save.make_all(cluster())
            self._destination = directory = assemble("Run()", lambda: with_directory(path))
            directory.check_storage("Run()")
        self._core = self._destination.core

    def _with_directory(self, call: str) -> Directory:
        if not isinstance(self._destination, Directory):
            raise ReproError(
                f"{call} needs a directory, and this is Run(None, ...). Pass one, or keep run.state_dict() in your own "
                "checkpoints and call run.load_state_dict()."
            )
        return self._destination

    def _without_directory(self, call: str) -> OwnCheckpoints:
        if not isinstance(self._destination, OwnCheckpoints):
            raise ReproError(
                f"{call} is for checkpoints of your own, and this Run writes its own. Use run.save() and run.resume(), "
                "or make it with Run(None, state)."
            )
        return self._destination

    @property
    def path(self) -> Location:
        """A `Path`, or the URL as a str."""
        return self._with_directory("run.path").store.path

    @property
    def steps_done(self) -> int:
        """Finished steps. Inside a step, that is its zero-based number."""
        self._core.on_the_way()
        return self._core.progress.steps_done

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
            exact: False accepts any difference from the saved run, and so other results. So does DIST_REPRO_EXACT=0.
            new_hyperparameters: Where the script now gives an optimizer, a scheduler or a dict of settings other
                values than the saved run started with, keep the new ones. By default the checkpoint's replace them.
        """
        directory = self._with_directory("run.resume()")
        return directory.resume(Request(source, step, tag), exact=exact, keep_new=bool(new_hyperparameters))

    @contextmanager
    def step(self, *, save: bool = True) -> Iterator[None]:
        """One whole update, drawing from a stream of `(seed, step, rank)`. It counts if it ends cleanly.

        `save=False` marks a micro-step of gradient accumulation, after which a save that is due waits.
        """
        self._core.guide.caller = sys._getframe(2).f_code
        step = self._core.begin_step(of_script=True)
        try:
            yield
        except BaseException as error:
            step.exit = Exit.SYSTEM_EXIT if isinstance(error, SystemExit) else Exit.EXCEPTION
            self._core.abandon_step()
            raise
        self._core.end_step(Outcome.FINISHED, may_save=save)

    @overload
    def steps(self, over: int) -> Steps[int]: ...

    @overload
    def steps(self, over: Iterable[T]) -> Steps[T]: ...

    def steps(self, over: int | Iterable[Any]) -> Steps[Any]:
        """Make each loop body a step: one for each item, or, given a total, for each step number left.

        After a resume it goes on where it stood: in a range or a list, and in our loaders inside `enumerate`, `islice`,
        `chain`, `zip` or `tqdm`.
        """
        self._core.on_the_way()
        if as_integer(over) is not None and not isinstance(over, Sized):
            return Steps(self._core, self._destination, check_integer("The total of steps", over, 0))
        if isinstance(over, (str, bytes)) or not (isinstance(over, Iterable) or hasattr(over, "__getitem__")):
            raise ReproError(f"run.steps() got {over!r}. Pass a loader, or a total such as run.steps(1000).")
        registry = self._core.registry
        over = next((entry.target for entry in registry.loaders.values() if entry.given is over), over)
        for part in wrappers.take_apart(over).all_parts():
            if not registry.holds(part.source):
                for adapter in ADAPTERS.active():
                    adapter.check_iterable(part.source)
        return Steps(self._core, self._destination, over)

    def epochs(self, total: int) -> Epochs:
        """The epoch numbers below `total` that are left. After a resume it begins with the one that was saved in."""
        return Epochs(self._core, self._destination, check_integer("The total of epochs", total, 0))

    def log(self, /, **values: object) -> None:
        """Add values to the trace, for `dist-repro diff` to compare and to plot. Tensors need no `.item()`.

        Log only what should be the same in every run: a loss, but not a timing.
        """
        self._core.log(values)

    def save(self, *, tag: str | None = None, background: bool = False) -> Location:
        """Collective: write a checkpoint now, and return its directory. A tag exempts it from pruning.

        Inside a step it counts that step as done, and is written once more when the step ends. A save with other
        weights swapped in, or of a step that was cut short, can be loaded, but `resume` does not go on from it.
        With `background`, it returns once the state has been copied.
        """
        if tag is not None and not (isinstance(tag, str) and tag):
            raise ReproError(f"tag={tag!r} is not valid. Pass a word, as in run.save(tag='best').")
        directory = self._with_directory("run.save()")
        saved = directory.save_now([] if tag is None else [tag], background=background)
        return directory.store.folder(saved).location

    def stop(self) -> None:
        """Have all ranks save the same step and exit with status 75, as on SIGTERM. Any rank or thread may call it.

        It returns at once. The save follows the step in progress, or one soon after it.
        """
        self._with_directory("run.stop()").stop()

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
        if self._core.progress.step is not None:
            raise ReproError("run.close() was called inside a step. Call it after the loop, or call run.stop() here.")
        self._destination.close(failed=False)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ends_well = error is None or (isinstance(error, SystemExit) and not error.code)
        self._destination.close(failed=not ends_well or self._core.progress.step is not None)


def _names(exempt: object) -> list[str]:
    names = [exempt] if isinstance(exempt, str) else list(exempt) if isinstance(exempt, Collection) else [exempt]
    if not all(isinstance(name, str) and all(part.isidentifier() for part in name.split(".")) for name in names):
        raise ReproError(f"exempt={exempt!r} is not valid. Pass names, as in exempt=('retries', 'self.started').")
    return list(map(str, names))


def core_of(run: Run) -> RunCore:
    """The way in for other drivers of a run's steps, such as Keras's `fit`."""
    return run._core  # noqa: SLF001
