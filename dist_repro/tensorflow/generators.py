"""TensorFlow's and Keras's global randomness."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dist_repro.errors import ReproError
from dist_repro.rng.global_generators import HOST, Devices
from dist_repro.tensorflow import eager_seeds, private, seed_variables
from dist_repro.tensorflow.data import shard_check

NAME = "tensorflow"
KINDS = ()


def reset() -> None:
    seed_variables.forget_tracked()
    eager_seeds.forget_kernels()


def rekey(key: bytes, devices: Devices) -> None:
    if tf.inside_function():
        raise ReproError(
            "A stream was opened inside a tf.function, where that happens only while tracing. Put "
            "`with run.step():` or `with shared(...):` around the call of the function."
        )
    eager_seeds.rekey(key)
    private.forget_keras2_seed()
    if devices is not HOST:  # TensorFlow cannot run ops in a forked loader worker
        seed_variables.rekey(key)
        shard_check.keyed(key)


def capture(devices: Devices) -> Any:
    return eager_seeds.capture(), None if devices is HOST else seed_variables.capture()


def restore(snapshot: Any) -> None:
    eager, held = snapshot
    eager_seeds.restore(eager)
    if held is not None:
        seed_variables.restore(*held)


def position(devices: Devices) -> bytes:
    """Where the eager ops' seeds stand.

    The seed variables are left out: reading them takes a call into TensorFlow, and traced code draws alike.
    """
    return eager_seeds.position()


def export() -> dict[str, Any]:
    key, values = seed_variables.capture()
    return {
        "eager": list(eager_seeds.capture()),
        "key": key and key.hex(),
        "variables": {name: words.tolist() for name, words in values.items()},
    }


def load(exported: dict[str, Any]) -> None:
    seed_variables.load(exported["key"] and bytes.fromhex(exported["key"]), exported["variables"])
    eager_seeds.forget_kernels()
    eager_seeds.restore(eager_seeds.Snapshot(*exported["eager"]))
