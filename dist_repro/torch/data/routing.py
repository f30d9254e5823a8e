"""Which of a dataset's generators one batch can draw from, so that thousands of parts cost no more than one."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from dist_repro.errors import as_integer
from dist_repro.rng import dataset_generators
from dist_repro.rng.dataset_generators import HeldGenerator

#: So few generators are all keyed for every batch.
_FEW = 8


def _only_routes(dataset: Any, stock: type) -> bool:
    """Whether it fetches as the stock class does, which draws nothing and touches one part."""
    cls = type(dataset)
    methods = ("__getitem__", "__getitems__")
    return issubclass(cls, stock) and all(getattr(cls, name, None) is getattr(stock, name, None) for name in methods)


def _part_for(dataset: Any, index: Any) -> Any:
    number = as_integer(index)
    if number is not None and _only_routes(dataset, Subset):
        return _part_for(dataset.dataset, dataset.indices[number])
    if number is not None and 0 <= number < (len(dataset) if _only_routes(dataset, ConcatDataset) else 0):
        part = bisect.bisect_right(dataset.cumulative_sizes, number)
        return _part_for(dataset.datasets[part], number - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset


class Router:
    """A generator has the same path, and so the same key, whether or not the others are keyed."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._all = dataset_generators.find(dataset=dataset, collate_fn=collate_fn)
        self._by_id = {id(held.generator): held for held in self._all}
        #: By the id of a part, or of the collator, the generators that it reaches.
        self._reached: dict[int, list[HeldGenerator]] = {}

    def paths(self) -> list[str]:
        return [held.path for held in self._all]

    def generators_for(self, indices: Sequence[Any]) -> list[HeldGenerator]:
        if len(self._all) <= _FEW:
            return self._all
        parts = [_part_for(self._dataset, index) for index in indices]
        if any(part is self._dataset for part in parts):
            return self._all
        return list({held.path: held for part in (*parts, self._collate_fn) for held in self._of(part)}.values())

    def _of(self, part: Any) -> Iterator[HeldGenerator]:
        if id(part) not in self._reached:
            found = (self._by_id.get(id(held.generator)) for held in dataset_generators.find(part=part))
            self._reached[id(part)] = list(filter(None, found))
        return iter(self._reached[id(part)])
