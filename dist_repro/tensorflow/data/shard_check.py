"""Refuses a pipeline outside any run's `state` that shuffles with its rank's own seed and then takes a shard.

TensorFlow mixes the global seed even into `shuffle(seed=7)`, and `init` gives each rank another.
"""

from __future__ import annotations

import functools
from typing import Any

from dist_repro.errors import ReproError
from dist_repro.job import current, started
from dist_repro.rng import derivations
from dist_repro.tensorflow import private

#: Watching slows each eager op a little, so it ends after so many, or after the first step.
_OPS = 20_000


class _Watcher:
    def __init__(self) -> None:
        self._own_seed, self._ranks, self._left = private.eager_seeds()[0], current().world_size, _OPS
        #: For each dataset that comes of such a shuffle, whether it has been sharded since.
        self._sharded: dict[int | None, bool] = {}

    def __call__(self, op: Any, inputs: Any, attrs: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        op, self._left = op.decode() if isinstance(op, bytes) else op, self._left - 1
        if op == "MakeIterator" and self._sharded.get(private.tensor_id(inputs[0])):
            stop()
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
            stop()


_watcher: _Watcher | None = None


@functools.lru_cache(1)
def _set_up_key(seed: int, rank: int) -> bytes:
    return derivations.library(derivations.set_up(seed, rank), "tensorflow")


def keyed(key: bytes) -> None:
    """Begins to watch if TensorFlow has just been put on the stream of `init`."""
    global _watcher
    if started() and (job := current()).world_size > 1 and key == _set_up_key(job.seed, job.rank):
        stop()
        private.watch_calls(_watcher := _Watcher(), on=True)


def stop() -> None:
    global _watcher
    watcher, _watcher = _watcher, None
    if watcher is not None:
        private.watch_calls(watcher, on=False)
