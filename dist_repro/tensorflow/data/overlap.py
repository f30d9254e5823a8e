"""Stops ranks whose own pipelines do not divide the data among them.

The pipelines in a run's `state` are compared between the ranks. Of the others, only the ops that build them are seen.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from dist_repro.errors import ReproError
from dist_repro.job import current, started
from dist_repro.process.steps import Observer, Step
from dist_repro.rng import derivations
from dist_repro.rng.global_generators import counters
from dist_repro.startup.initialization import cluster
from dist_repro.state.registry import path
from dist_repro.tensorflow import private

#: Watching slows each eager op a little, so it ends after so many, or after the first step.
_WATCHED_OPS = 20_000


class Reading(NamedTuple):
    """Digests of what a rank reads. None is for what cannot be known."""

    #: Each is equal on two ranks only if they read the same samples.
    samples: str | None = None
    batch: str | None = None
    #: Of the elements that it takes its shard of.
    before_shard: str | None = None


class Source(Protocol):
    def reading(self, ranks: int) -> Reading: ...


def _findings(by_rank: list[dict[str, Reading]]) -> list[str]:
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


class _Watcher:
    """Refuses a pipeline that shuffles with its rank's own seed and then takes a shard.

    TensorFlow mixes the global seed even into `shuffle(seed=7)`, and `init` gives each rank another.
    """

    def __init__(self) -> None:
        self._own_seed, self._ranks, self._left = private.eager_seeds()[0], current().world_size, _WATCHED_OPS
        #: For each dataset that comes of such a shuffle, whether it has been sharded since.
        self._sharded: dict[int | None, bool] = {}

    def __call__(
        self,
        op: str | bytes,
        inputs: Sequence[tf.Tensor],
        attrs: object,
        outputs: Sequence[tf.Tensor],
        *args: object,
        **kwargs: object,
    ) -> None:
        op, self._left = op.decode() if isinstance(op, bytes) else op, self._left - 1
        if op == "MakeIterator" and self._sharded.get(private.tensor_id(inputs[0])):
            stop_watching()
            raise ReproError(
                "A tf.data pipeline shuffles and then shards. Each rank has its own seeds, which TensorFlow mixes "
                "even into shuffle(seed=...), so the shards overlap and leave samples out. Shard first, or build the "
                "pipeline inside `with dist_repro.shared('data'):`."
            )
        elif "Dataset" in op and outputs and (made := private.tensor_id(outputs[0])) is not None:
            sources = [self._sharded[key] for key in map(private.tensor_id, inputs) if key in self._sharded]
            if sources or (op.startswith("Shuffle") and private.eager_seeds()[0] == self._own_seed):
                self._sharded[made] = any(sources) or (op == "ShardDataset" and int(inputs[1]) == self._ranks)
        if self._left <= 0:
            stop_watching()


_watcher: _Watcher | None = None


@functools.lru_cache(1)
def _set_up_key(seed: int, rank: int) -> bytes:
    return derivations.library(derivations.set_up(seed, rank), "tensorflow")


def watch_shuffles(key: bytes) -> None:
    """Begin to watch if TensorFlow has just been put on the stream of `init`."""
    global _watcher
    if counters.step < 0 and started() and (job := current()).world_size > 1 and key == _set_up_key(job.seed, job.rank):
        stop_watching()
        private.watch_calls(_watcher := _Watcher(), on=True)


def stop_watching() -> None:
    global _watcher
    watcher, _watcher = _watcher, None
    if watcher is not None:
        private.watch_calls(watcher, on=False)
