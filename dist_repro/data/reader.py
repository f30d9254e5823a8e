"""The base of every loader of ours, in any framework.

Users see a `ResumableLoader`. Everything else is on its `Reader`: a share of the data, a position in it, and passes
that move that position.
"""

from __future__ import annotations

import abc
import inspect
import itertools
import sys
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, Callable, NamedTuple, Protocol, TypedDict, cast

from dist_repro.data.passes import Ending, History, Pass, Passes
from dist_repro.data.position import Position
from dist_repro.data.sharding import Sharding
from dist_repro.errors import Once, ReproError
from dist_repro.job import current
from dist_repro.process.frames import how_left
from dist_repro.process.steps import BatchFingerprints, Exit

#: How many evenly spaced rows of an in-memory dataset stand for its split.
ROWS_COMPARED = 64

#: Everything besides the seed that decides what a position means, under the names that errors show. Each kind of
#: reader has keys of its own, besides those of `_Batching`.
Layout = Mapping[str, object]


class _Batching(TypedDict):
    batch_size: int | None
    world_size: int


class LoaderState(TypedDict):
    """A loader's `state_dict()`: the fields of its `Position`, and the layout under which that was reached."""

    epoch: int
    position: int
    order: Any
    layout: Layout


STATE_KEYS = LoaderState.__required_keys__


class Batch(NamedTuple):
    value: object
    fingerprints: BatchFingerprints


Batches = Generator[Batch, None, None]


class Reader(abc.ABC):
    #: Whether runs with the same bits have the same `state` at the same step.
    comparable = True
    #: Whether fetching uses this process's generators.
    draws_here = False
    #: Whether the dataset or the sampler has taken this rank's share already.
    presharded = False

    def __init__(self, name: str, sharding: Sharding, *, shuffled: bool) -> None:
        if not isinstance(name, str):
            raise ReproError(f"name={name!r} is not a string. Name the loader as in name='train'.")
        self.name, self.sharding, self.shuffled = name, sharding, shuffled
        self.passes = Passes(name, shuffled=shuffled)
        self._seed = current().seed
        self._once = Once()
        #: The paths in `user_objects` that only keep what fetching has loaded.
        self.caches: set[str] = set()
        #: Moves each batch to a device, as the loader that this one has replaced did.
        self.move: Callable[[object], object] | None = None

    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    def length(self) -> int:
        """This rank's batches in a whole epoch."""

    @abc.abstractmethod
    def open(self) -> tuple[Pass, Batches]:
        """Begin a pass at `passes.next_start()`. Nothing is fetched until the batches are asked for."""

    def user_objects(self) -> Mapping[str, object]:
        """By name, the dataset and whatever else of the user's decides the batches."""
        return {}

    def shares_dataset(self) -> bool:
        """Whether all ranks must have the same one."""
        return self.sharding.spans_job

    def content(self) -> str | None:
        """A fingerprint of what the dataset holds, beyond what `layout` covers. It reads no sample."""
        return None

    def notes(self) -> Mapping[str, object]:
        """What an exact resume needs besides `state`: the `History`, to which a reader may add keys of its own."""
        return self.passes.history()

    def load_notes(self, notes: Mapping[str, object], *, same_layout: bool) -> None:
        self.passes.load_history(cast(History, notes))

    def read(self, *, reopened: bool = False) -> Generator[object, None, None]:
        """One pass, with each batch reported to `passes`. If `reopened`, it first yields once without a batch."""
        current, batches = self.open()
        self.passes.reader = weakref.ref(self)
        passes, ending = self.passes, Ending.RAISED
        is_finalizing = sys.is_finalizing  # an iterator may outlive the modules' globals as Python exits
        try:
            passes.check_thread(draws_here=self.draws_here)
            with closing(batches):
                if reopened:
                    passes.claim(current)
                    yield None
                for batch in batches:
                    passes.take(current, batch.fingerprints)
                    yield batch.value if self.move is None else self.move(batch.value)
                    passes.check_thread(draws_here=self.draws_here)
            ending = Ending.EXHAUSTED
        except GeneratorExit:
            if not is_finalizing():
                ending, current.by_exception = Ending.DROPPED, how_left(sys._getframe().f_back) is not Exit.BREAK
            raise
        finally:
            if not is_finalizing():
                passes.close(current, ending)

    @property
    def seed(self) -> int:
        if current().seed != self._seed:
            raise ReproError(
                f"Loader {self.name!r} was made under seed {self._seed}, and the seed is now "
                f"{current().seed}. Make the loader after dist_repro.init()."
            )
        return self._seed

    def reshard(self, sharding: Sharding) -> None:
        """For a trainer that starts its ranks after the script has made the loader."""
        self._seed, self.sharding = current().seed, sharding

    def report_padding(self, samples: int) -> None:
        if samples:
            self._once.warn(
                f"Loader {self.name!r} repeats {samples} sample(s) each epoch so that all "
                f"{self.sharding.world_size} ranks get a batch. Pass pad=False to evaluate, or drop_last=True.",
                about="padding",
            )

    def state(self, *, of_steps: bool = False) -> LoaderState:
        epoch, batches, order = self.passes.position(of_steps=of_steps)
        return LoaderState(epoch=epoch, position=batches, order=order, layout=self.layout())

    def check_state(self, state: object) -> None:
        if not isinstance(state, Mapping) or not state.keys() >= STATE_KEYS:
            raise ReproError("This is not a dist_repro loader's state. Pass what loader.state_dict() returned.")
        then, now = state["layout"], self.layout()
        changes = [f"{name} was {then.get(name)} and is {now[name]}" for name in now if then.get(name) != now[name]]
        if changes:
            raise ReproError(
                f"Loader {self.name!r} would give other batches than the one that was saved: "
                f"{'; '.join(changes)}. Change that back, or accept other results with run.resume(exact=False)."
            )

    def load(self, state: LoaderState) -> None:
        self.passes.load(Position(state["epoch"], state["position"], state["order"]))

    def load_approximately(self, state: LoaderState, notes: Mapping[str, object]) -> None:
        """Go on at the same number of samples into the epoch, rounded down to a batch, in any order."""
        then, now = _global_batch_size(state["layout"]), _global_batch_size(self.layout())
        self.passes.load(Position(state["epoch"], state["position"]).rebatched(then, now))


def _global_batch_size(layout: Layout) -> int:
    batching = cast(_Batching, layout)
    return (batching["batch_size"] or 1) * batching["world_size"]


class Watcher(Protocol):
    """A run that needs control when the script turns to a loader."""

    def on_the_way(self, reader: Reader | None = None) -> None:
        """The script asks where a loader stands."""

    def fetching(self, iterator: PassIterator) -> bool:
        """The script asks for a batch. Returns whether the pass is to end instead."""


#: It is empty but after a resume, and while a save is waiting.
watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


class PassIterator:
    """One pass. It names its reader, so that `run.steps` can find our loaders inside `enumerate` and the like."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._batches = reader.read()

    def __iter__(self) -> PassIterator:
        return self

    def __next__(self) -> object:
        if watchers and any([watcher.fetching(self) for watcher in list(watchers)]):  # noqa: C419
            self.close()
        return next(self._batches)

    @property
    def is_fresh(self) -> bool:
        """Whether it has not been asked for a batch yet."""
        return inspect.getgeneratorstate(self._batches) == inspect.GEN_CREATED

    def reopen(self) -> None:
        """Go on as the pass that was being trained on at the save, even if no batch is asked for."""
        if self.is_fresh and not self.reader.passes.training:
            self._batches = self.reader.read(reopened=True)
            next(self._batches)

    def close(self) -> None:
        self._batches.close()


class ResumableLoader:
    """Base of the loaders that a `Run` can resume."""

    def _current_reader(self) -> Reader:
        raise NotImplementedError

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return reader_of(self).length()

    def __iter__(self) -> Iterator[Any]:
        return PassIterator(reader_of(self))

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the one that the next pass reads."""
        for watcher in list(watchers):
            watcher.on_the_way(reader_of(self))
        return reader_of(self).passes.shown_epoch

    @property
    def position(self) -> int:
        """How many batches of that epoch this rank has been given."""
        return reader_of(self).passes.taken

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a resumed epoch keeps its position."""
        reader_of(self).passes.set_epoch(epoch)

    @property
    def _idle_epoch(self) -> int | None:
        """The epoch of its next pass, if it is in no run's `state` and is not being read."""
        passes = reader_of(self).passes
        return None if passes.managed or passes.is_open else passes.epoch

    @_idle_epoch.setter
    def _idle_epoch(self, epoch: int | None) -> None:
        if epoch is not None and self._idle_epoch is not None:
            self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return dict(reader_of(self).state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        reader = reader_of(self)
        reader.check_state(state)
        reader.load(cast(LoaderState, state))


class FirstBatches:
    """Base of what stands for `itertools.islice(loader, limit)`."""

    loader: ResumableLoader
    limit: int

    def __iter__(self) -> Iterator[object]:
        return itertools.islice(PassIterator(reader_of(self.loader)), self.limit)


def reader_of(loader: ResumableLoader) -> Reader:
    """The way in for the rest of this package."""
    return loader._current_reader()  # noqa: SLF001
