"""Keys the `tf.random.*` ops that run eagerly or are put into a `tf.compat.v1` graph.

Each such op is given the global seed and a seed of its own. Here the nth op's is a hash of the stream and n.
"""

from __future__ import annotations

import random
from typing import Any, NamedTuple

import tensorflow as tf

from dist_repro.rng import derivations, generator_types, keys
from dist_repro.tensorflow import private

#: TensorFlow reduces seeds modulo 2**31 - 1.
_BITS = 30
#: How many seeds each stream has handed out since TensorFlow last dropped its kernels.
_spent: dict[bytes, int] = {}
#: Every eager random op leaves a kernel in the cache, so it is emptied now and then anyway.
_MAX_STREAMS = 10_000


def forget_kernels() -> None:
    _spent.clear()
    private.drop_kernels()


class _OpSeeds:
    def __init__(self, key: bytes, count: int = 0) -> None:
        self.key = key
        self.count = count

    def randint(self, low: int, high: int) -> int:
        if self.count < _spent.get(self.key, 0) or len(_spent) > _MAX_STREAMS:
            forget_kernels()
        self.count += 1
        _spent[self.key] = self.count
        return keys.integer(derivations.eager_op(self.key, self.count), _BITS)


def rekey(key: bytes) -> None:
    seed = keys.integer(key, _BITS)
    private.set_eager_seeds(seed, _OpSeeds(key))
    tf.compat.v1.get_default_graph().seed = seed


def position() -> bytes:
    source = private.eager_seeds()[1]
    return b"%s %d" % (source.key, source.count) if isinstance(source, _OpSeeds) else repr(capture()).encode()


class Snapshot(NamedTuple):
    seed: int | None
    graph_seed: int | None
    #: Our key and count, the state of the `random.Random` that `tf.random.set_seed` installs, or None.
    op_seeds: Any


def capture() -> Snapshot:
    seed, source = private.eager_seeds()
    state: Any
    if isinstance(source, _OpSeeds):
        state = ["keyed", source.key.hex(), source.count]
    else:
        state = None if source is None else ["random", *generator_types.PYTHON.pack(source.getstate())]
    return Snapshot(seed, tf.compat.v1.get_default_graph().seed, state)


def restore(snapshot: Snapshot) -> None:
    source: Any = None
    if snapshot.op_seeds and snapshot.op_seeds[0] == "keyed":
        source = _OpSeeds(bytes.fromhex(snapshot.op_seeds[1]), snapshot.op_seeds[2])
    elif snapshot.op_seeds:
        source = random.Random(0)
        source.setstate(generator_types.PYTHON.unpack(snapshot.op_seeds[1:]))
        if capture() != snapshot:
            forget_kernels()
    private.set_eager_seeds(snapshot.seed, source)
    tf.compat.v1.get_default_graph().seed = snapshot.graph_seed
