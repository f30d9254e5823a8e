"""Reads logical shards batch by batch, each batch under its own stream, in whichever process is asked."""

from __future__ import annotations

import copy
import itertools
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from dist_repro.checkpoint.encoding import Encoder
from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import dataset_generators, derivations, global_generators
from dist_repro.torch import private
from dist_repro.torch.data.iterable import splitting
from dist_repro.torch.data.reader import Collate, Worker, WorkerInit, one_thread
from dist_repro.trace import fingerprints

logger = logging.getLogger("dist_repro")


class Point(NamedTuple):
    """Where a shard goes on."""

    batches_read: int
    #: A digest of the next two batches. None at the shard's end, and "" accepts any.
    upcoming: str | None
    #: The dataset's own `state_dict()`, if it has one.
    state: object = None


class Epoch(NamedTuple):
    """All that decides what the shards of one epoch hold."""

    splitter: splitting.Splitter
    number: int
    shards: int
    stream: bytes
    batch_size: int | None
    drop_last: bool
    collate_fn: Collate
    #: Whether the items of each shard's last two batches travel along, so that they can be redistributed.
    keep_items: bool
    keep_states: bool


@dataclass
class Label:
    """What travels with a batch. It is no tuple, so that `pin_memory` does not look inside."""

    shard: int
    fingerprint: fingerprints.Fingerprint
    after: Point
    items: list[object] | None


class Labelled(NamedTuple):
    batch: object
    label: Label


class _Read(NamedTuple):
    batch: object
    items: list[object]
    fingerprint: fingerprints.Fingerprint
    #: The batch, and how much was drawn for it.
    digest: str
    state_after: object


def _digest(reads: Iterable[_Read]) -> str | None:
    return "".join(read.digest for read in reads) or None


def _batches_in(digest: str) -> list[str]:
    return [part.partition("/")[0] for part in digest.split()]


class _Shard:
    def __init__(self, epoch: Epoch, index: int, *, alone: bool) -> None:
        self._epoch, self._index, self._alone = epoch, index, alone
        self._given = 0

    def _open(self, count: int = 0, state: object = None) -> None:
        epoch = self._epoch
        self._dataset: Any
        self._dataset, self._info = epoch.splitter.shard(epoch.number, self._index, epoch.shards, epoch.stream)
        self._stateful = epoch.keep_states and all(hasattr(self._dataset, m) for m in ("state_dict", "load_state_dict"))
        self._state_checked = False
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
        self._generators = dataset_generators.find(dataset=self._dataset, collate_fn=epoch.collate_fn)
        self._items: Iterator[object] | None = None
        self._count = count
        self._ahead: deque[_Read] = deque()

    def _context(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(one_thread())
        stack.enter_context(private.as_worker(self._info))
        if not self._alone:
            stack.enter_context(dataset_generators.preserved(self._generators))
        return stack

    def _take(self) -> list[object]:
        """The next batch's items. Call it inside `_context`."""
        stream = derivations.shard_batch(self._epoch.stream, self._index, self._count)
        size = self._epoch.batch_size or 1
        items: list[object] = []
        if self._items is None and self._count == 0:
            # A dataset may shuffle with its own generator before it takes its part, so at first all shards' agree.
            dataset_generators.rekey(self._generators, self._epoch.stream)
            global_generators.rekey(derivations.first_item(stream), global_generators.HOST)
            self._items = iter(self._dataset)
            items += itertools.islice(self._items, 1)
        dataset_generators.rekey(self._generators, stream)
        self._items = iter(self._dataset) if self._items is None else self._items
        items += itertools.islice(self._items, size - len(items))
        self._count += 1
        if len(items) < size:
            self._items = iter(())  # some iterators start again after their end
        return [] if len(items) < size and self._epoch.drop_last else items

    def _state(self) -> object:
        state = copy.deepcopy(self._dataset.state_dict()) if self._stateful else None
        if not self._state_checked:
            self._state_checked = True
            try:
                Encoder().encode(state, "")
            except ReproError:
                self._stateful, state = False, None
        return state

    def _fill(self, count: int) -> None:
        with self._context():
            while len(self._ahead) < count and (items := self._take()):
                batch = self._epoch.collate_fn(items[0] if self._epoch.batch_size is None else list(items))
                fingerprint = fingerprints.of(batch)
                own = fingerprints.of([kind.get(generator) for _, kind, generator in self._generators])
                drawn = fingerprints.Fingerprint([*global_generators.host_positions(), *own.parts])
                digest = f"{fingerprint.result()[:12]}/{drawn.result()[:8]} "
                self._ahead.append(_Read(batch, items, fingerprint, digest, self._state()))

    def _next_two(self) -> str:
        self._fill(2)
        return _digest(self._ahead) or ""

    def start(self, point: Point | None, show: bool) -> None:
        """A dataset's state is believed only if what follows it is what followed it then."""
        if point is None:
            self._open()
            return
        count, digest, state = point
        self._given = count
        if state is not None:
            with suppress(Exception):
                self._open(count, state)
                if self._next_two() == digest:
                    return
        self._open()
        with self._context():
            for _ in _with_progress(count) if show else range(count):
                if not self._take():
                    break
        if digest and _batches_in(self._next_two()) != _batches_in(digest):
            raise ReproError(
                f"Shard {self._index} of the iterable dataset gives other data after {count} batches than before the "
                "resume. Restore the data, and make the dataset take randomness only from the global generators or "
                "its own. Or accept other results with run.resume(exact=False)."
            )

    def next(self) -> Labelled | None:
        self._fill(3)
        if not self._ahead:
            return None
        read = self._ahead.popleft()
        self._given += 1
        items = read.items if self._epoch.keep_items and len(self._ahead) < 2 else None
        after = Point(self._given, _digest(self._ahead), read.state_after)
        return Labelled(read.batch, Label(self._index, read.fingerprint, after, items))


def _with_progress(count: int) -> Iterable[int]:
    if not sys.stderr.isatty():
        logger.info("dist_repro: replaying %d batches of an iterable dataset, to go on where it was.", count)
        return range(count)
    from rich.console import Console
    from rich.progress import track

    return track(range(count), "Replaying the dataset", console=Console(stderr=True), transient=True)


class ShardReader(Worker):
    """Reads one worker's shards, each from its point on. Rank 0's first worker shows the progress of a replay."""

    def __init__(self, epoch: Epoch, points: dict[int, Point], worker_init_fn: WorkerInit | None, worker: int) -> None:
        super().__init__(epoch.splitter.dataset, worker_init_fn, first_id=worker)
        self._epoch, self._points = epoch, points
        self._show = worker == 0 and current().rank == 0
        self._shards: dict[int, _Shard] = {}

    def get(self, index: int) -> Labelled | None:
        """Return a shard's next batch, or None after its last."""
        if index not in self._shards:
            shard = self._shards[index] = _Shard(self._epoch, index, alone=self._in_worker)
            shard.start(self._points.get(index), self._show)
        return self._shards[index].next()

    def __getitem__(self, index: int | None) -> tuple[int | None, Labelled | None]:
        """Answer an inner loader's request. None asks for nothing."""
        return index, None if index is None else self.get(index)
