"""Notes which samples stock loaders hand out, and whether their workers repeat each other's random draws."""

from __future__ import annotations

import itertools
import json
import os
import weakref
from collections import deque
from typing import Any, Callable

import torch.utils.data
from torch.utils.data._utils import fetch as fetchers
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

from dist_repro.verify.inside.session import Session
from dist_repro.verify.reports import WORKERS, Delivery

_INDICES_KEPT = 32


#: The batch that a loader has handed out last.
latest: list[Delivery] = []


def _label(dataset: object) -> str:
    return f"{type(dataset).__name__} of {_length(dataset)}"


def _length(value: Any) -> int:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return 0


def _plain(index: Any) -> list[int] | None:
    indices = index[:_INDICES_KEPT] if isinstance(index, list) else [index]
    return indices if all(type(one) is int for one in indices) else None


class _Pass:
    _numbers = itertools.count()

    def __init__(self, iterator: LoaderIterator) -> None:
        self._dataset, self._number, self._length = _label(iterator._dataset), next(self._numbers), _length(iterator)
        self.asked: deque[list[int] | None] = deque()
        self._taken = itertools.count()
        self.order_draws = False
        self._has_workers = bool(iterator._num_workers)
        self.before_samples: list[bytes] = []

    def deliver(self) -> Delivery:
        return Delivery(
            dataset=self._dataset,
            number=self._number,
            position=next(self._taken),
            length=self._length,
            indices=self.asked.popleft() if self.asked else None,
            has_workers=self._has_workers,
            order_draws=self.order_draws,
            samples_draw=not self._has_workers and self.before_samples != _positions(),
        )


def _positions() -> list[bytes]:
    from dist_repro.rng import global_generators

    return global_generators.host_positions()


def install(session: Session, on_use: Callable[[], None]) -> None:
    """`on_use` is called before a loader begins a pass."""
    passes: weakref.WeakKeyDictionary[LoaderIterator, _Pass] = weakref.WeakKeyDictionary()

    def current(iterator: LoaderIterator) -> _Pass:
        return passes.get(iterator) or passes.setdefault(iterator, _Pass(iterator))

    def reset(stock: Callable[..., object], iterator: LoaderIterator, *args: object, **kwargs: object) -> object:
        passes.pop(iterator, None)  # persistent workers begin another pass
        return stock(iterator, *args, **kwargs)

    def begin(stock: Callable[..., object], loader: torch.utils.data.DataLoader[Any]) -> object:
        on_use()
        before = _positions()
        iterator = stock(loader)
        if isinstance(iterator, LoaderIterator):
            current(iterator).order_draws = _positions() != before
        return iterator

    def next_index(stock: Callable[..., object], iterator: LoaderIterator) -> object:
        index = stock(iterator)
        with session.guarded():
            current(iterator).asked.append(_plain(index))
            current(iterator).before_samples = _positions()
        return index

    def next_batch(stock: Callable[..., object], iterator: LoaderIterator) -> object:
        batch = stock(iterator)
        with session.guarded():
            latest[:] = [current(iterator).deliver()]
        return batch

    def fetch(stock: Callable[..., object], fetcher: fetchers._BaseDatasetFetcher, indices: object) -> object:
        if torch.utils.data.get_worker_info() is None or vars(fetcher).get("_dist_repro_seen"):
            return stock(fetcher, indices)
        vars(fetcher)["_dist_repro_seen"], before = True, {}
        with session.guarded():
            before = _generators(fetcher.dataset)
        batch = stock(fetcher, indices)
        with session.guarded():
            _note_draws(session, fetcher.dataset, before)
        return batch

    for name, replacement in [("_reset", reset), ("_next_index", next_index), ("__next__", next_batch)]:
        session.patch(LoaderIterator, name, replacement)
    if session.plan:
        session.patch(torch.utils.data.DataLoader, "__iter__", begin)
        session.patch(fetchers._MapDatasetFetcher, "fetch", fetch)
        session.patch(fetchers._IterableDatasetFetcher, "fetch", fetch)


def _generators(dataset: object) -> dict[str, str]:
    from dist_repro.rng import dataset_generators, global_generators
    from dist_repro.trace import fingerprints

    found: dict[str, object] = {one.NAME: one.position(global_generators.HOST) for one in global_generators.libraries()}
    found.update({path: kind.get(generator) for path, kind, generator in dataset_generators.find(dataset=dataset)})
    return {name: fingerprints.of(state).result() for name, state in found.items()}


def _note_draws(session: Session, dataset: object, before: dict[str, str]) -> None:
    """Write down which generators a worker drew from for its first batch of a pass, and where they stood."""
    assert session.plan
    drawn = {name: before[name] + now for name, now in _generators(dataset).items() if before.get(name, now) != now}
    worker = getattr(torch.utils.data.get_worker_info(), "id", 0)
    if drawn:
        with open(os.path.join(session.plan.scratch, WORKERS), "a") as file:
            file.write(json.dumps([os.getppid(), _label(dataset), worker, drawn]) + "\n")
