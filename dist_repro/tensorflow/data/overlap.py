"""Stops ranks whose own pipelines do not divide the data among them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer, Step
from dist_repro.startup.initialization import cluster
from dist_repro.state.registry import path


class Reading(NamedTuple):
    """Digests of what a rank reads. None is for what cannot be known."""

    #: Each is equal on two ranks only if they read the same samples.
    samples: str | None = None
    batch: str | None = None
    #: Of the elements that it takes its shard of.
    before_shard: str | None = None


class Source(Protocol):
    def reading(self, ranks: int) -> Reading: ...


def _findings(by_rank: list[dict[str, Any]]) -> list[str]:
    found = []
    for name in by_rank[0]:
        samples, batches, wholes = map(set, zip(*(theirs.get(name, Reading()) for theirs in by_rank)))
        if any(len(digests) == 1 and None not in digests for digests in (samples, batches)):
            found.append(
                f"All ranks read the same samples from {path(name)} at each step, so more ranks add nothing. Give each "
                "its own share, as with dataset.shard(job.world_size, job.rank). If that is on purpose, pass "
                f"Run(..., per_rank=[{name!r}])."
            )
        elif len(wholes - {None}) > 1:
            found.append(
                f"The ranks take their shards of {path(name)} from different data, or from different orders of it, so "
                "the shards overlap and leave samples out. Each rank has its own seeds, which TensorFlow mixes even "
                "into shuffle(seed=...). Build the pipeline inside `with dist_repro.shared('data'):`."
            )
    return found


class OverlapCheck(Observer):
    """Collective, once, when the first step has read its batch."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources, self._steps = sources, 0

    def before_step(self, step: Step) -> None:
        self._steps += 1
        if self._steps == 2 and self._sources and (ranks := cluster()).world_size > 1:

            def readings() -> dict[str, Reading]:
                return {name: source.reading(ranks.world_size) for name, source in self._sources.items()}

            for message in ranks.agree("the second step", readings, _findings):
                raise ReproError(message)
