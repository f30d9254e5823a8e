"""Has a tf.data pipeline that no run copies, such as one for validation, go on with the saved run's orders.

A `shuffle` counts the passes over it in a hidden resource, and that count chooses each order. So a checkpoint has our
own count, and a resume opens as many passes before the script's next. Where that would not do, it stops.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from dist_repro.job import current
from dist_repro.process import frames
from dist_repro.process.steps import Step
from dist_repro.state.watchers import Watcher
from dist_repro.tensorflow import private_data, private_tracing
from dist_repro.tensorflow.data import loose

#: Stages that open one pass over each of their inputs, as their own pass opens.
_ONE_FOR_ONE = frozenset(
    """AssertCardinality Batch Filter FlatMap Interleave Map Options PaddedBatch ParallelBatch ParallelInterleave
    ParallelMap Prefetch Shard Skip Take Unbatch Zip""".split()  # noqa: SIM905
)
_UNCOUNTED = (
    "The script reads a tf.data pipeline whose shuffle has started over. A resume cannot count its passes behind "
    "another shuffle, a repeat, a concatenate or a cache that is never filled, nor those inside a tf.function. "
    + loose.REMEDY
)
_OTHER_SEEDS = (
    "The script reads a tf.data pipeline that it has built since the resume, and that has got other seeds than in the "
    "saved run. Build it before run.resume(), or inside `with dist_repro.shared('data'):`."
)


@dataclass
class _Stage:
    """One that draws."""

    #: Its seeds, and how many stages have had the same before it.
    label: str
    is_made_on_the_way: bool
    reshuffles: bool
    passes: int = 0
    #: Whether each of those has moved it on by one order.
    is_counted: bool = True


class _Saved(NamedTuple):
    passes: int
    is_counted: bool
    #: Whether the script had an iterator over it.
    is_open: bool


_stages: weakref.WeakKeyDictionary[tf.data.Dataset, _Stage] = weakref.WeakKeyDictionary()
#: By the id of its tensor, each dataset that has such a stage in it.
_by_tensor: weakref.WeakValueDictionary[int, tf.data.Dataset] = weakref.WeakValueDictionary()
#: By iterator, its stages that draw.
_open: weakref.WeakKeyDictionary[Any, list[tf.data.Dataset]] = weakref.WeakKeyDictionary()
#: By iterator, the caches that are full once it has ended.
_filling: weakref.WeakKeyDictionary[Any, list[tf.data.Dataset]] = weakref.WeakKeyDictionary()
_seen = Counter[str]()
#: That of the run which has last been made or begun a step.
_current: Callable[[], Reshuffles | None] = lambda: None  # noqa: E731


def reset() -> None:
    _stages.clear()
    _open.clear()
    _seen.clear()


def _note_stage(stage: tf.data.Dataset) -> None:
    if not tf.executing_eagerly():
        return
    if seeds := private_data.seeds_of(stage):
        watcher, _seen[seeds] = _current(), _seen[seeds] + 1
        is_on_the_way = watcher is not None and watcher.is_on_the_way()
        _stages[stage] = _Stage(f"{seeds} {_seen[seeds]}", is_on_the_way, private_data.reshuffles(stage))
    if any(map(_stages.__contains__, private_data.stages_of(stage))):
        _by_tensor[id(tf.data.experimental.to_variant(stage))] = stage


def _drawing(dataset: tf.data.Dataset, *, is_counted: bool) -> Iterator[tuple[tf.data.Dataset, bool]]:
    """The stages that draw in a pass, each with whether it is opened once."""
    if dataset in _stages:
        yield dataset, is_counted
    kind = private_data.kind_of_stage(dataset)
    for source in private_data.inputs_of(dataset):
        yield from _drawing(source, is_counted=is_counted and kind in _ONE_FOR_ONE)


def _note_pass(dataset: tf.data.Dataset, iterator: object = None) -> None:
    for stage, is_once in _drawing(dataset, is_counted=iterator is not None) if tf.executing_eagerly() else ():
        if watcher := _current():
            watcher.catch_up(stage, iterator)
        if iterator is not None:
            _open.setdefault(iterator, []).append(stage)
        if (known := _stages[stage]).reshuffles:
            known.passes, known.is_counted = known.passes + 1, known.is_counted and is_once


def _caches_in(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The caches that a whole pass would fill."""
    kind = private_data.kind_of_stage(dataset)
    sources = private_data.inputs_of(dataset) if kind != "Take" else []
    return [*([dataset] if kind == "Cache" else []), *(one for source in sources for one in _caches_in(source))]


def _note_filled(caches: Sequence[tf.data.Dataset]) -> None:
    """A cache that is left early draws again in the next pass. A full one does not, so its passes no longer count."""
    for stage in (one for cache in caches for one in private_data.stages_of(cache) if one in _stages):
        _stages[stage].passes, _stages[stage].is_counted, _stages[stage].reshuffles = 0, False, False


def _note_iterator(iterator: object, dataset: tf.data.Dataset, maker: str) -> None:
    _note_pass(dataset, iterator)
    if maker in ("keras", "tf_keras"):  # it may read inside a traced function, where no end shows
        _note_filled(_caches_in(dataset))
    elif caches := _caches_in(dataset):
        _filling[iterator] = caches


def _note_inputs(name: str, inputs: Sequence[object]) -> None:
    """A traced function gets a dataset as its tensor."""
    for key in set(map(id, inputs)).intersection(_by_tensor) if _by_tensor else ():
        _note_pass(_by_tensor[key])


@functools.cache
def install() -> None:
    private_tracing.follow_datasets(_note_stage, _note_pass)
    private_tracing.before_iterators(_note_iterator)
    private_tracing.after_passes(lambda iterator: _note_filled(_filling.get(iterator, ())))
    private_tracing.before_calls(_note_inputs)


class Reshuffles(Watcher):
    name = "shuffles"

    def __init__(self) -> None:
        global _current
        _current = weakref.ref(self)
        #: By label, the checkpoint's stages. None without a resume.
        self._saved: dict[str, _Saved] | None = None
        #: The labels of those that have been caught up with.
        self._met: set[str] = set()
        #: The iterators that the script has opened a second time on its way back, and may go on to read.
        self._reopened: weakref.WeakKeyDictionary[Any, list[tf.data.Dataset]] = weakref.WeakKeyDictionary()

    def before_step(self, step: Step) -> None:
        global _current
        _current = weakref.ref(self)
        for stage in (one for stages in self._reopened.values() for one in stages) if self._reopened else ():
            if problem := self._problem(stage, may_open_more=False):
                self.report(problem, is_in_step=False)
        self._reopened.clear()

    def _problem(self, stage: tf.data.Dataset, *, may_open_more: bool) -> str | None:
        known, saved = _stages[stage], (self._saved or {}).get(_stages[stage].label)
        if saved is None:
            return _OTHER_SEEDS if known.is_made_on_the_way else None
        can_follow = may_open_more and saved.is_counted and known.is_counted and saved.passes > known.passes
        is_cached = not saved.passes and not saved.is_counted  # see `_note_filled`
        return None if can_follow or is_cached or saved.passes == known.passes else _UNCOUNTED

    def catch_up(self, stage: tf.data.Dataset, iterator: object) -> None:
        """The script is about to open a pass."""
        known = _stages[stage]
        if self._saved is None or known.label in self._met:
            return
        saved = self._saved.get(known.label, _Saved(0, False, False))
        if not self.is_on_the_way():
            self._met.add(known.label)
            if problem := self._problem(stage, may_open_more=True):
                self.report(problem)
            else:
                self._open_passes(stage, saved.passes)
        elif iterator is not None:
            self._reopened.setdefault(iterator, []).append(stage)
            if saved.is_open and saved.is_counted and frames.open_loops(frames.stack()):
                self._open_passes(stage, saved.passes - 1)

    def _open_passes(self, stage: tf.data.Dataset, total: int) -> None:
        saved, self._saved = self._saved, None  # these are not the script's
        for _ in range(total - _stages[stage].passes):
            iter(stage)
        self._saved = saved

    def _as_they_stand(self, waiting: Mapping[str, _Saved]) -> Iterator[tuple[str, _Saved]]:
        opened = {id(stage) for stages in _open.values() for stage in stages}
        for stage, known in _stages.items():
            passes, is_counted = waiting.get(known.label, (known.passes, known.is_counted))[:2]
            yield known.label, _Saved(passes, is_counted, id(stage) in opened)

    def capture(self) -> Mapping[str, object] | None:
        waiting = {label: one for label, one in (self._saved or {}).items() if label not in self._met}
        found = waiting if self.is_on_the_way() else dict(self._as_they_stand(waiting))
        stages = {label: list(found[label]) for label in sorted(found)}
        return {"rank": current().rank, "stages": stages} if stages else None

    def load(self, saved: Mapping[str, Any] | None) -> None:
        is_own = saved and saved["rank"] == current().rank
        self._saved = {label: _Saved(*one) for label, one in saved["stages"].items()} if saved and is_own else None
        self._met.clear()
        self._reopened.clear()
