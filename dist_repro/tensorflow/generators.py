"""TensorFlow's and Keras's global randomness.

A `tf.random.*` op that runs eagerly or is put into a `tf.compat.v1` graph is given the global seed and a seed of its
own. Here the nth op's is a hash of the stream and n. Traced code draws from the variables in `seed_variables`.
"""

from __future__ import annotations

import random
from typing import Any, NamedTuple, TypedDict

import tensorflow as tf

from dist_repro.errors import ReproError
from dist_repro.rng import derivations, generator_types, keys
from dist_repro.rng.global_generators import HOST, Devices
from dist_repro.tensorflow import graphs, private, private_keras, seed_variables
from dist_repro.tensorflow.data import overlap, reshuffles

NAME = "tensorflow"
KINDS = ()

#: TensorFlow reduces seeds modulo 2**31 - 1.
_BITS = 30
#: How many seeds each stream has handed out since TensorFlow last dropped its kernels.
_spent: dict[bytes, int] = {}
#: Every eager random op leaves a kernel in the cache, so it is emptied now and then anyway.
_MAX_STREAMS = 10_000


def _forget_kernels() -> None:
    _spent.clear()
    private.drop_kernels()


class _OpSeeds:
    """Stands in for the `random.Random` from which each eager op takes its own seed."""

    def __init__(self, key: bytes, count: int = 0) -> None:
        self.key = key
        self.count = count

    def randint(self, low: int, high: int) -> int:
        if self.count < _spent.get(self.key, 0) or len(_spent) > _MAX_STREAMS:
            _forget_kernels()
        self.count += 1
        _spent[self.key] = self.count
        return keys.integer(derivations.eager_op(self.key, self.count), _BITS)


class Snapshot(NamedTuple):
    """The eager ops' seeds. Traces hold a hash of its `repr`, so it and its fields must keep their names."""

    seed: int | None
    graph_seed: int | None
    #: Our key and count, the state of the `random.Random` that `tf.random.set_seed` installs, or None.
    op_seeds: Any


def _capture_eager() -> Snapshot:
    seed, source = private.eager_seeds()
    state: object
    if isinstance(source, _OpSeeds):
        state = ["keyed", source.key.hex(), source.count]
    else:
        state = None if source is None else ["random", *generator_types.PYTHON.pack(source.getstate())]
    return Snapshot(seed, tf.compat.v1.get_default_graph().seed, state)


def _restore_eager(snapshot: Snapshot) -> None:
    source: _OpSeeds | random.Random | None = None
    if snapshot.op_seeds and snapshot.op_seeds[0] == "keyed":
        source = _OpSeeds(bytes.fromhex(snapshot.op_seeds[1]), snapshot.op_seeds[2])
    elif snapshot.op_seeds:
        source = random.Random(0)
        source.setstate(generator_types.PYTHON.unpack(snapshot.op_seeds[1:]))
        if _capture_eager() != snapshot:
            _forget_kernels()
    private.set_eager_seeds(snapshot.seed, source)
    tf.compat.v1.get_default_graph().seed = snapshot.graph_seed


def reset() -> None:
    seed_variables.forget_tracked()
    reshuffles.reset()
    _forget_kernels()


def rekey(key: bytes, devices: Devices) -> None:
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function:
        raise ReproError(
            "A stream was opened inside a tf.function, where that happens only while tracing. Put "
            "`with run.step():` or `with shared(...):` around the call of the function."
        )
    graph.seed = seed = keys.integer(key, _BITS)
    private.set_eager_seeds(seed, _OpSeeds(key))
    private_keras.forget_keras2_seed()
    graphs.drawing_calls = 0
    if devices is not HOST:  # TensorFlow cannot run ops in a forked loader worker
        seed_variables.rekey(key)
        overlap.watch_shuffles(key)


def capture(devices: Devices) -> tuple[Snapshot, seed_variables.Snapshot | None]:
    return _capture_eager(), None if devices is HOST else seed_variables.capture()


def restore(snapshot: tuple[Snapshot, seed_variables.Snapshot | None]) -> None:
    eager, held = snapshot
    _restore_eager(eager)
    if held is not None:
        seed_variables.restore(*held)


def position(devices: Devices) -> bytes:
    """Return where the eager ops' seeds stand.

    The seed variables are left out: reading them takes a call into TensorFlow, and traced code draws alike. The
    host's position also tells whether a loader's Python code has called a traced function that draws.
    """
    source = private.eager_seeds()[1]
    eager = b"%s %d" % (source.key, source.count) if isinstance(source, _OpSeeds) else repr(_capture_eager()).encode()
    return b"%s %d" % (eager, graphs.drawing_calls) if devices is HOST and graphs.drawing_calls else eager


class _Exported(TypedDict):
    eager: list[Any]
    key: str | None
    variables: dict[str, list[int]]


def export() -> _Exported:
    key, values = seed_variables.export()
    return {
        "eager": list(_capture_eager()),
        "key": key.hex() if key else None,
        "variables": {name: words.tolist() for name, words in values.items()},
    }


def load(exported: _Exported) -> None:
    seed_variables.load(bytes.fromhex(exported["key"]) if exported["key"] else None, exported["variables"])
    _forget_kernels()
    _restore_eager(Snapshot(*exported["eager"]))
