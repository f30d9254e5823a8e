"""Notices that a loop's steps are fed by a tf.data iterator which no checkpoint holds, so that a resume can stop."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dist_repro.process.steps import Step
from dist_repro.state.entries import Watcher
from dist_repro.tensorflow import private, private_tracing
from dist_repro.tensorflow.data import pipelines

_REMEDY = "Put the finished tf.data.Dataset into `state`, and loop over that very object."
_IN_MID_PASS = f"The saved run was in the middle of a tf.data pipeline that is not in `state`. {_REMEDY}"
_DRAWS = f"The steps read a tf.data pipeline that is not in `state`, whose shuffles and draws start over. {_REMEDY}"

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
        if id(private.iterator_handle(iterator)) in map(id, inputs):
            _read.add(iterator)


@functools.cache
def install() -> None:
    private_tracing.follow_iterators(_note_made, _note_read)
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
        self._problems: list[str] = []

    def after_step(self, step: Step) -> None:
        self._problems += [self._saved] if self._saved else []
        self._steps, self._saved = self._steps + 1, None
        read = [one for one in _read if id(one) not in self._held and step.of_script] if _read else []
        for iterator in (one for one in read if one in self._feeding and one not in self._judged):
            self._draws |= pipelines.draws(_made[iterator])
            self._judged.add(iterator)
        if self._steps == 2:
            self._feeding.clear()
        if read:
            self._feeding.update(read)
        _read.clear()

    def capture(self) -> str | None:
        return self._saved or (_IN_MID_PASS if self._feeding else _DRAWS if self._draws else None)

    def load(self, saved: str | None) -> None:
        self._saved, self._problems = saved, []

    def take_problems(self) -> list[str]:
        found, self._problems = self._problems, []
        return found
