"""Keeps a `tf.py_function` from waiting for ever.

We run one op at a time, so a traced function that it calls would wait for the very op that has called it. There a
`tf.function` runs as plain Python. A tf.data pipeline has threads of its own, and is left alone.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import tensorflow as tf

from dist_repro.errors import ReproError
from dist_repro.tensorflow import private_tracing, traced_ops
from dist_repro.tensorflow.private_tracing import Function


class _Thread(threading.local):
    is_inside_op = False


_thread = _Thread()


def _noting_the_thread(function: Function) -> Function:
    if not tf.inside_function() or traced_ops.in_pipeline():
        return function

    def run(*arguments: object) -> Any:
        before, _thread.is_inside_op = _thread.is_inside_op, tf.config.threading.get_inter_op_parallelism_threads() == 1
        try:
            return function(*arguments)
        finally:
            _thread.is_inside_op = before

    return run


def _refuse_graph(name: str, inputs: object) -> None:
    if _thread.is_inside_op:
        raise ReproError(
            f"A tf.py_function calls the finished graph {name}, and would wait for ever, since ops run one at a time. "
            "Call the graph outside the tf.py_function, or leave out the tf.function around that."
        )


@functools.cache
def install() -> None:
    private_tracing.wrap_py_functions(_noting_the_thread)
    private_tracing.run_untraced_if(lambda: _thread.is_inside_op)
    private_tracing.before_calls(_refuse_graph)
