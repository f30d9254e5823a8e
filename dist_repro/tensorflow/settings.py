"""TensorFlow's deterministic switches, and what it reports about itself."""

from __future__ import annotations

from contextlib import ExitStack

import tensorflow as tf

from dist_repro.job import Scalar
from dist_repro.startup import determinism
from dist_repro.tensorflow import private, private_keras


def _threads() -> tuple[int, int]:
    threading = tf.config.threading
    return threading.get_intra_op_parallelism_threads(), threading.get_inter_op_parallelism_threads()


def _set_threads(within: int, between: int) -> None:
    if not private.started():
        tf.config.threading.set_intra_op_parallelism_threads(within)
        tf.config.threading.set_inter_op_parallelism_threads(between)


def set_threads(undo: ExitStack, count: int) -> None:
    # Ops run one at a time, because which buffer an op may reuse, and so its order of adding, follows timing.
    before, wanted = _threads(), (count, 1)
    if private.started() and before != wanted:
        determinism.too_late.append(
            "TensorFlow has already run an op, so it is too late to set intra_op_parallelism_threads to "
            f"{count} and inter_op_parallelism_threads to 1. Call dist_repro.init() before making any tensor, "
            "model or strategy. In a notebook, restart the kernel first."
        )
    undo.callback(_set_threads, *before)
    _set_threads(*wanted)


def make_deterministic(undo: ExitStack, *, strict: bool) -> None:
    # TensorFlow has no warning mode: an op without a deterministic form raises.
    if strict:
        if not private.op_determinism() or "TF_DETERMINISTIC_OPS" in determinism.exported:
            undo.callback(private.disable_op_determinism)
        tf.config.experimental.enable_op_determinism()
    for keras in private.keras_modules():
        if not private_keras.is_keras3(keras):
            # Or layers draw from stateful ops, whose counters cannot be saved.
            switches = keras.backend.experimental
            if not switches.is_tf_random_generator_enabled():
                undo.callback(switches.disable_tf_random_generator)
            switches.enable_tf_random_generator()


def enforce(*, strict: bool) -> None:
    if strict and not private.op_determinism():
        tf.config.experimental.enable_op_determinism()


def environment() -> dict[str, Scalar]:
    within, between = _threads()
    found = {
        "tensorflow": tf.__version__,
        **{keras.__name__: keras.__version__ for keras in private.keras_modules()},
        **{f"{keras.__name__}.policy": private_keras.global_policy(keras) for keras in private.keras_modules()},
        "tensorflow.op_determinism": private.op_determinism(),
        "tensorflow.intra_op_threads": within,
        "tensorflow.inter_op_threads": between,
        "tensorflow.onednn": private.onednn(),
        "tensorflow.tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
    }
    if private.started():
        gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        found["tensorflow.gpu"] = ", ".join(sorted({gpu.get("device_name", "unknown") for gpu in gpus})) or None
        found["tensorflow.cudnn"] = tf.sysconfig.get_build_info().get("cudnn_version")
    return found
