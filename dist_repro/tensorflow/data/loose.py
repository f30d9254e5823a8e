"""Notices that a loop's steps are fed by a tf.data iterator which no checkpoint holds, so that a resume can stop."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dist_repro.process.steps import Step
from dist_repro.state.watchers import Watcher
from dist_repro.tensorflow import private_data, private_tracing

REMEDY = "Put the finished tf.data.Dataset into `state`, and loop over that very object."
_IN_MID_PASS = f"The saved run was in the middle of a tf.data pipeline that is not in `state`. {REMEDY}"
_DRAWS = f"The steps read a tf.data pipeline that is not in `state`, whose functions draw or keep state. {REMEDY}"

#: The iterators that the script has made, each with its dataset, and those that it has read since the last step.
_made: weakref.WeakKeyDictionary[Any, tf.data.Dataset] = weakref.WeakKeyDictionary()
_read: weakref.WeakSet[Any] = weakref.WeakSet()


def _note_made(iterator: tf.data.Iterator, dataset: tf.data.Dataset, maker: str) -> None:
    if tf.executing_eagerly() and maker not in ("dist_repro", "keras", "tf_keras"):
        _made[iterator] = dataset


def _note_read(iterator: tf.data.Iterator) -> None:
    if iterator in _made:
        _read.add(iterator)


def _note_inputs(name: str, inputs: Sequence[object]) -> None:
    """A traced function gets an iterator as its handle."""
    for iterator in list(_made) if _made else ():
        if id(private_data.iterator_handle(iterator)) in map(id, inputs):
            _read.add(iterator)


@functools.cache
def install() -> None:
    private_tracing.before_iterators(_note_made)
    private_tracing.before_reads(_note_read)
    private_tracing.before_calls(_note_inputs)


class LooseData(Watcher):
    name = "loose data"

    def __init__(self, state: Sequence[object]) -> None:
        self._held, self._steps = set(map(id, state)), 0
        #: Those that were read for a step. What was read before the first may have been set-up.
        self._feeding: weakref.WeakSet[Any] = weakref.WeakSet()
        self._judged: weakref.WeakSet[Any] = weakref.WeakSet()
        self._draws = False
        #: Why the checkpoint cannot be gone on from, until a step has ended.
        self._saved: str | None = None

    def before_step(self, step: Step) -> None:
        if self._saved:
            self.report(self._saved, is_in_step=True)

    def after_step(self, step: Step) -> None:
        self._steps, self._saved = self._steps + 1, None
        read = [one for one in _read if id(one) not in self._held and step.of_script] if _read else []
        for iterator in (one for one in read if one in self._feeding and one not in self._judged):
            stages = private_data.stages_of(_made[iterator])
            self._draws |= any(map(private_data.has_stateful_function, stages))
            self._judged.add(iterator)
        if self._steps == 2:
            self._feeding.clear()
        if read:
            self._feeding.update(read)
        _read.clear()

    def capture(self) -> str | None:
        return self._saved or (_IN_MID_PASS if self._feeding else _DRAWS if self._draws else None)

    def load(self, saved: str | None) -> None:
        self._saved = saved
