"""Notices a resumed script whose `tf.function` is traced with other Python values than the saved run's had kept.

A trace keeps a number or a flag as it was then. A script that changes one afterwards trains on with the old value,
and a resume, which puts the new one back, would trace with that. So a checkpoint has a digest of each trace in use,
and the resumed script's traces are compared with those as it first calls them. A script that makes its function anew
in each round of a loop is right to get another trace.
"""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import tensorflow as tf
import xxhash

from dist_repro import objects
from dist_repro.job import current
from dist_repro.process import frames, lifetimes, steps
from dist_repro.process.flow import flow_of
from dist_repro.process.steps import Observer, Step
from dist_repro.tensorflow import graphs, private, private_tracing, traced_shapes

#: By the name under which it runs, each trace that is alive, and those of them whose code is Keras's.
_traces: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_of_keras: weakref.WeakSet[Any] = weakref.WeakSet()
#: That of the run which has last been made or begun a step.
_current: Callable[[], KeptValues | None] = lambda: None  # noqa: E731


def _note_trace(trace: Any, function: object) -> None:
    package = objects.package_of(getattr(function, "__module__", None))
    if package != "dist_repro":
        _traces[tf.compat.as_str(trace.name)] = trace
    if package in ("keras", "tf_keras"):
        _of_keras.add(trace)


def _note_call(name: str, inputs: object) -> None:
    if kept := _current():
        kept.note_call(name)


@functools.cache
def install() -> None:
    private_tracing.after_traces(_note_trace)
    private_tracing.before_calls(_note_call)
    traced_shapes.install()


def _label(trace: Any) -> str:
    """The function's name, the arguments that it was traced for, and the words of the statement that calls it."""
    arguments = tf.nest.flatten(trace.structured_input_signature)
    shown = [one for one in arguments if isinstance(one, (int, float, str))], traced_shapes.shapes_in(arguments)
    caller = frames.caller() if trace in _of_keras else None  # all its models' functions have the same names
    site = sorted(flow_of(caller.f_code).at(caller.f_lasti).mentions) if caller else []
    return f"{trace.graph.name} {xxhash.xxh3_64_hexdigest(repr([shown, site]).encode())}"


def _parts(name: str) -> Iterator[bytes]:
    """Its ops and its numbers. Names count the layers and functions that the process has made."""
    nodes = private.function_nodes(name)
    for node in nodes:
        if node.op != "Const":
            yield b"" if node.op in ("Identity", "NoOp") else node.op.encode()
        elif (tensor := node.attr["value"].tensor).dtype not in (tf.string, tf.resource, tf.variant):
            yield xxhash.xxh3_64_digest(tensor.SerializeToString())
    for callee in graphs.callees(nodes):
        yield from _parts(callee)


def _open_loops() -> list[frames.Loop]:
    """Innermost first."""
    return [(code, one.span.start) for code, at in frames.stack() for one in reversed(flow_of(code).open_loops(at))]


@dataclass
class _Use:
    """A trace that the script has called. Times are counts of finished steps."""

    label: str
    digest: str
    first: int
    last: int
    #: The one before it with this label.
    earlier: _Use | None = None

    def saved(self) -> _Saved:
        period = self.first - self.earlier.first if self.earlier and self.earlier.last <= self.first else 0
        return _Saved(self.label, self.digest, self.first, period)


class _Saved(NamedTuple):
    label: str
    digest: str
    first: int
    #: After how many steps the script had replaced the one before it. 0 if it has not been seen to do that.
    period: int


class KeptValues(Observer):
    def __init__(self, state: Sequence[object]) -> None:
        global _current
        _current, self._state, self._thread = weakref.ref(self), state, threading.get_ident()
        self._uses: dict[str, _Use] = {}
        #: The step that began last, and the one after which garbage was last collected.
        self._step: Step | None = None
        self._collected: Step | None = None
        #: The checkpoint's traces that this launch has yet to call.
        self._expected: list[_Saved] = []
        #: The loops around a resume's first step. None until that has begun, since what comes before is undone.
        self._loops: list[frames.Loop] | None = []
        #: Whether the innermost of them has begun anew since the save.
        self._began_anew = False
        self._problems: list[str] = []
        self._shapes = traced_shapes.TracedShapes()

    def take_problems(self) -> list[str]:
        found, self._shapes.problems, self._problems = self._shapes.problems + self._problems, [], []
        return found

    def before_step(self, step: Step) -> None:
        global _current
        _current, self._thread, self._step = weakref.ref(self), threading.get_ident(), step
        self._began_anew |= step.begins_loop
        self._shapes.follow()
        if self._loops is None:
            self._loops = _open_loops()

    def _now(self) -> int:
        step = self._step
        return 0 if step is None else step.number if step.outcome is None else step.steps_done

    def note_call(self, name: str) -> None:
        if use := self._uses.get(name):
            use.last = self._now()
        elif (trace := _traces.get(name)) is not None and self._is_followed(trace):
            digest = xxhash.xxh3_64_hexdigest(b"".join(sorted(_parts(name))))
            use = _Use(_label(trace), digest, self._now(), self._now())
            for earlier in (one for one in self._uses.values() if one.label == use.label):
                use.earlier, earlier.earlier = earlier, None
            self._uses = {**{old: one for old, one in self._uses.items() if old in _traces}, name: use}
            self._compare(use, trace)

    def _is_followed(self, trace: Any) -> bool:
        """`fit_traces.py` sees to Keras's functions in `fit`. A pipeline's run on other threads, at no fixed time."""
        is_left_to_fit = self._step is not None and not self._step.of_script and trace in _of_keras
        return self._loops is not None and not is_left_to_fit and threading.get_ident() == self._thread

    def _compare(self, use: _Use, trace: Any) -> None:
        alike = [one for one in self._expected if one.label == use.label]
        if not alike:
            return
        saved = next((one for one in alike if one.digest == use.digest), alike[0])
        self._expected.remove(saved)
        is_due = 0 < saved.period <= use.first - saved.first
        if saved.digest == use.digest and not is_due:
            use.first, use.earlier = saved.first, _Use("", "", saved.first - saved.period, saved.first)
        elif is_due or self._is_made_in_each_round(trace):
            use.earlier = _Use("", "", saved.first, use.first)
        else:
            self._problems.append(
                f"The tf.function {use.label.partition(' ')[0]} has been traced with other Python values than in the "
                "saved run, where a change to one had had no effect on it. Keep such a value in a tf.Variable."
            )

    def _is_made_in_each_round(self, trace: Any) -> bool:
        """Whether a loop that has gone round since the save drops it as it does."""
        loops = [loop for loop in _open_loops() if loop in (self._loops or ())]
        if self._began_anew and steps.current() is not None and len(loops) > 1:
            loops = loops[1:]
        return bool(loops) and lifetimes.ends_with_round(trace, loops[0], self._state)

    def capture(self) -> Mapping[str, Any] | None:
        step, is_young = self._step, any(use.first + 1 == self._now() for use in self._uses.values())
        if self._uses and step and step is not self._collected and (step.ends_loop or step.ends_pass or is_young):
            gc.collect()  # a function that the script has just dropped refers to itself
            self._collected = step
        traces = [*self._expected, *(use.saved() for name, use in self._uses.items() if name in _traces)]
        rows, shapes = sorted(map(list, traces)), self._shapes.capture()
        return {"rank": current().rank, "traces": rows, "shapes": shapes} if rows or shapes else None

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self._uses, self._loops, self._began_anew, self._problems = {}, None, False, []
        self._expected = [_Saved(*one) for one in saved["traces"]] if saved and saved["rank"] == current().rank else []
        self._shapes.load(saved["shapes"] if saved else {})
