"""Joins the variables of several processes, for a run on virtual ranks that resumes on another number of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dist_repro.data.sharding import Sharding
from dist_repro.state import signatures
from dist_repro.state.changes import Change, Changes, of_values
from dist_repro.trace import fingerprints


def joined(by_process: Sequence[dict[str, Change]], virtual_ranks: int) -> dict[str, Change]:
    """Process 0's changes. Where a dict or a list has an item for each virtual rank, its process gives that."""
    first: Any = by_process[0]
    for process, other in enumerate(by_process[1:], 1):
        own = Sharding(process, virtual_ranks, len(by_process), spans_job=True, virtual=True).ranks
        first = _parts(first, dict(other), own)
    return dict(first)


def _parts(first: Changes, other: Changes, own: range) -> Changes:
    return {key: _change(first.get(key), other.get(key), own) for key in {**first, **other}}


def _change(first: Change | None, other: Change | None, own: range) -> Change | None:
    if first is None or other is None or first[0] != other[0]:
        return first or other
    (tag, mine), theirs = first, other[1]
    if tag == "object":
        return tag, {**mine, "parts": _parts(mine["parts"], theirs["parts"], own)}
    if tag == "container":
        return tag, {**mine, "own": _change(mine["own"], theirs["own"], own)}
    if tag == "items" and (isinstance(mine["form"], dict) or len(mine["items"]) == len(theirs["items"])):
        owned = {key: item for key, item in theirs["items"].items() if key in own}
        return tag, {**mine, "items": {**_parts(mine["items"], theirs["items"], own), **owned}}
    if tag == "value" and type(mine) is dict is type(theirs):
        return tag, {**theirs, **mine, **{key: item for key, item in theirs.items() if key in own}}
    return first


def differing_arrays(by_process: Sequence[dict[str, Change]]) -> Iterator[str]:
    """The variables that hold another array on each process. A number is taken for a sum that is only logged."""
    for label, change in by_process[0].items():
        _, value = of_values(change)
        if signatures.is_array(value) and value.ndim:
            others = (of_values(one[label])[1] for one in by_process if label in one)
            if len({fingerprints.of(other).result() for other in others}) > 1:
                yield label
