"""Notes which samples stock loaders hand out, and whether their workers repeat each other's random draws."""

from __future__ import annotations

import itertools
import json
import os
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch.utils.data
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch as fetchers

from dist_repro.verify.inside.patching import patch
from dist_repro.verify.inside.session import WORKERS, Session

_INDICES_KEPT = 32


class Delivery(NamedTuple):
    dataset: str
    #: Which pass it is of, among all that this process has begun, and how many batches came before it in that.
    number: int
    position: int
    length: int
    indices: list[int] | None


#: The batch that a loader has handed out last.
latest: list[Delivery] = []


def _label(dataset: Any) -> str:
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

    def __init__(self, iterator: Any) -> None:
        self.first = Delivery(_label(iterator._dataset), next(self._numbers), 0, _length(iterator), None)
        self.asked: deque[list[int] | None] = deque()
        self.taken = itertools.count()


def install(session: Session) -> None:
    passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()

    def current(iterator: Any) -> _Pass:
        return passes.get(iterator) or passes.setdefault(iterator, _Pass(iterator))

    def reset(stock: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        passes.pop(iterator, None)  # persistent workers begin another pass
        return stock(iterator, *args, **kwargs)

    def next_index(stock: Any, iterator: Any) -> Any:
        index = stock(iterator)
        with session.guarded():
            current(iterator).asked.append(_plain(index))
        return index

    def next_batch(stock: Any, iterator: Any) -> Any:
        batch = stock(iterator)
        with session.guarded():
            one = current(iterator)
            latest[:] = [
                one.first._replace(position=next(one.taken), indices=one.asked.popleft() if one.asked else None)
            ]
        return batch

    def fetch(stock: Any, fetcher: Any, indices: Any) -> Any:
        if torch.utils.data.get_worker_info() is None or vars(fetcher).get("_dist_repro_seen"):
            return stock(fetcher, indices)
        vars(fetcher)["_dist_repro_seen"], before = True, {}
        with session.guarded():
            before = _generators(fetcher.dataset)
        batch = stock(fetcher, indices)
        with session.guarded():
            _note_draws(session, fetcher.dataset, before)
        return batch

    base = dataloader._BaseDataLoaderIter
    for name, replacement in [("_reset", reset), ("_next_index", next_index), ("__next__", next_batch)]:
        patch(session, base, name, replacement)
    if session.plan:
        patch(session, fetchers._MapDatasetFetcher, "fetch", fetch)
        patch(session, fetchers._IterableDatasetFetcher, "fetch", fetch)


def _generators(dataset: Any) -> dict[str, str]:
    from dist_repro.rng import dataset_generators, global_generators
    from dist_repro.trace import fingerprints

    found: dict[str, Any] = {one.NAME: one.position(global_generators.HOST) for one in global_generators.libraries()}
    found.update({path: kind.get(generator) for path, kind, generator in dataset_generators.find(dataset=dataset)})
    return {name: fingerprints.of(state).result() for name, state in found.items()}


def _note_draws(session: Session, dataset: Any, before: dict[str, str]) -> None:
    """Write down which generators a worker drew from for its first batch of a pass, and where they stood."""
    assert session.plan
    drawn = {name: before[name] + now for name, now in _generators(dataset).items() if before.get(name, now) != now}
    worker = getattr(torch.utils.data.get_worker_info(), "id", 0)
    if drawn:
        with open(os.path.join(session.plan.scratch, WORKERS), "a") as file:
            file.write(json.dumps([os.getppid(), _label(dataset), worker, drawn]) + "\n")
