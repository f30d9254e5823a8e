"""Notices a resumed script whose `tf.function` is traced with other Python values than the saved run's had kept.

A trace keeps a number, a flag or a tensor as it was. A script that changes one afterwards trains on with the old value,
and a resume, which puts the new one back, would trace with that. So a checkpoint has a digest of each trace in use,
and the resumed script's traces are compared with those as it first calls them. A function that the script is sure to
have made anew since the save is right to have another trace.
"""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

import tensorflow as tf
import xxhash

from dist_repro import objects
from dist_repro.job import current
from dist_repro.process import frames, lifetimes, steps
from dist_repro.process.flow import flow_of
from dist_repro.process.steps import Step
from dist_repro.state.watchers import Watcher
from dist_repro.tensorflow import private_tracing, trace_digests, traced_shapes

_OTHER_VALUES = (
    "The tf.function {} has been traced with other Python values than in the saved run, where a change to one had had "
    "no effect on it. Keep such a value in a tf.Variable."
)

#: Each trace that is alive, and those of them whose code is Keras's.
_traces: weakref.WeakSet[Any] = weakref.WeakSet()
_of_keras: weakref.WeakSet[Any] = weakref.WeakSet()
#: That of the run which has last been made or begun a step.
_current: Callable[[], KeptValues | None] = lambda: None  # noqa: E731


def _note_trace(trace: Any, function: object) -> None:
    package = objects.package_of(getattr(function, "__module__", None))
    if package != "dist_repro":
        _traces.add(trace)
    if package in ("keras", "tf_keras"):
        _of_keras.add(trace)


def _note_call(trace: Any) -> None:
    if kept := _current():
        kept.note_call(trace)


def _look_up(find: Callable[[Any], object], arguments: Any, function: private_tracing.Traced) -> object:
    step, kept = steps.current(), _current()
    if kept is None or step is None or not step.of_script or not tf.executing_eagerly():
        return find(arguments)
    return kept.shapes.look_up(find, arguments, function, kept.report)


@functools.cache
def install() -> None:
    private_tracing.after_traces(_note_trace)
    private_tracing.before_uses(_note_call)
    private_tracing.around_generalising_lookups(_look_up)


def _label(trace: Any) -> str:
    """The function's name, the arguments that it was traced for, and the words of the statement that calls it."""
    arguments = tf.nest.flatten(trace.structured_input_signature)
    plain = [one for one in arguments if isinstance(one, (int, float, str))]
    shown = plain, traced_shapes.shapes_in(arguments), len(arguments)
    caller = frames.caller() if trace in _of_keras else None  # all its models' functions have the same names
    site = sorted(flow_of(caller.f_code).at(caller.f_lasti).mentions) if caller else []
    return f"{trace.graph.name} {xxhash.xxh3_64_hexdigest(repr([shown, site]).encode())}"


def _loops_of(stack: frames.Stack) -> list[frames.Loop]:
    """Innermost first."""
    return [(code, one.span.start) for code, at in stack for one in reversed(flow_of(code).open_loops(at))]


class _Use(NamedTuple):
    """A trace that the script has called."""

    label: str
    digest: str
    #: In a checkpoint, the paths of the script's variables that held what it reads and writes.
    paths: Sequence[str] = ()


class KeptValues(Watcher):
    name = "traces"

    def __init__(self, state: Mapping[str, object], handles: Callable[[object], list[int]]) -> None:
        """`handles` returns the ids of the handles of an object's variables."""
        global _current
        _current, self._state, self._thread = weakref.ref(self), state, threading.get_ident()
        self._handles = handles
        self._uses: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()
        #: The step that began last, the last in which a trace was new, and the last after which garbage was collected.
        self._step: Step | None = None
        self._news: Step | None = None
        self._collected: Step | None = None
        #: The checkpoint's traces that this launch has yet to call.
        self._expected: list[_Use] = []
        #: All of the checkpoint's, and the traces whose paths are yet to be compared with theirs.
        self._saved: list[_Use] = []
        self._unchecked: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Where a resume's first step was taken. None until that has begun.
        self._first: frames.Stack | None = ()
        #: Whether the innermost loop there has begun anew since the save.
        self._began_anew = False
        self.shapes = traced_shapes.TracedShapes()

    def before_step(self, step: Step) -> None:
        global _current
        _current, self._thread, self._step = weakref.ref(self), threading.get_ident(), step
        self._began_anew |= step.begins_loop
        if self._first is None:
            self._first = frames.stack()
        else:
            self._compare_paths()

    def note_call(self, trace: Any) -> None:
        if trace not in self._uses and trace in _traces and self._is_followed(trace):
            held = ((name, self._handles(target)) for name, target in self._state.items())
            names = {key: f"{name} {index}" for name, keys in held for index, key in enumerate(keys)}
            use = self._uses[trace] = _Use(_label(trace), trace_digests.of_trace(trace, names))
            self._news = self._step
            self._compare(use, trace)

    def _is_followed(self, trace: Any) -> bool:
        """`fit_traces.py` sees to Keras's functions in `fit`. A pipeline's run on other threads, at no fixed time."""
        is_left_to_fit = self._step is not None and not self._step.of_script and trace in _of_keras
        is_own = threading.get_ident() == self._thread and tf.executing_eagerly()
        return is_own and not is_left_to_fit and not self.is_on_the_way()

    def _compare(self, use: _Use, trace: Any) -> None:
        alike = [one for one in self._expected if one.label == use.label]
        if not alike:
            return
        saved = next((one for one in alike if one.digest == use.digest), alike[0])
        self._expected.remove(saved)
        if saved.digest == use.digest:
            self._unchecked.add(trace)
        elif not self._is_new(trace):
            self.report(_OTHER_VALUES.format(trace.graph.name))

    def _is_new(self, trace: Any) -> bool:
        return any(lifetimes.is_new_since(trace, site, self._state.values()) for site in self._passed())

    def _paths(self) -> dict[str, set[int]]:
        return {path: handles for path, holder in self.holders().items() if (handles := set(self._handles(holder)))}

    def _compare_paths(self) -> None:
        """The digest knows only the variables of `state` by name. A trace may have kept any other too."""
        if not self._unchecked:
            return
        paths, unchecked, self._unchecked = self._paths(), list(self._unchecked), weakref.WeakSet()
        for trace in unchecked:
            others = {path for path, handles in paths.items() if handles.isdisjoint(map(id, trace.captured_inputs))}
            twins = (one for one in self._saved if (one.label, one.digest) == self._uses[trace][:2])
            if not any(others.isdisjoint(one.paths) for one in twins) and not self._is_new(trace):
                self.report(_OTHER_VALUES.format(trace.graph.name))

    def _passed(self) -> list[frames.Site]:
        """Points of the running functions that the script has passed since the save."""
        first, now = self._first, frames.stack()
        if first is None:
            return _loops_of(now)
        gone_round = _loops_of(first)[: 2 if self._began_anew else 1]
        heads = [loop for loop in gone_round if loop in _loops_of(now)]
        offsets = dict(now)
        return heads + [(code, at) for code, at in first if offsets.get(code, at) != at]

    def capture(self) -> Mapping[str, Any] | None:
        step = self._step
        may_have_dropped = step is not None and (step.ends_loop or step.ends_pass or step is self._news)
        if self._uses and may_have_dropped and step is not self._collected:
            gc.collect()  # a function that the script has just dropped refers to itself
            self._collected = step
        self._compare_paths()
        traces, paths = list(self._expected), self._paths() if self._uses else {}
        for trace, use in self._uses.items():
            captured = set(map(id, trace.captured_inputs))
            traces.append(use._replace(paths=[path for path in sorted(paths) if paths[path] & captured]))
        rows, shapes = sorted(map(list, traces)), self.shapes.capture()
        return {"rank": current().rank, "traces": rows, "shapes": shapes} if rows or shapes else None

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self._uses.clear()
        self._unchecked.clear()
        self._first, self._began_anew = None, False
        self._saved = [_Use(*one) for one in saved["traces"]] if saved and saved["rank"] == current().rank else []
        self._expected = list(self._saved)
        self.shapes.load(saved["shapes"] if saved else {})
