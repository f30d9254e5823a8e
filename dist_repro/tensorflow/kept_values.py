"""Notices a resumed loop whose `tf.function` is traced with other Python values than the saved run's had kept.

A trace keeps a number or a flag as it was then. A script that changes one afterwards trains on with the old value,
and a resume, which puts the new one back, would trace with that.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
import xxhash

from dist_repro.checkpoint import classes
from dist_repro.job import current
from dist_repro.process import steps
from dist_repro.process.steps import Observer, Step
from dist_repro.tensorflow import graphs, private, private_tracing, traced_shapes

#: By the name under which it runs, each trace that is alive.
_traces: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
#: The names of those that the step in progress has called.
_called: set[str] = set()


def _note_call(name: str) -> None:
    if steps.current() is not None:
        _called.add(name)


@functools.cache
def install() -> None:
    private_tracing.after_traces(lambda trace: _traces.__setitem__(tf.compat.as_str(trace.name), trace))
    private_tracing.before_calls(_note_call)
    traced_shapes.install()


def _label(trace: Any) -> str:
    """The function's name, and the arguments that it was traced for."""
    arguments = tf.nest.flatten(trace.structured_input_signature)
    shown = [one for one in arguments if isinstance(one, (int, float, str))], traced_shapes.shapes_in(arguments)
    return f"{trace.graph.name} {xxhash.xxh3_64_hexdigest(repr(shown).encode())}"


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


def _is_in_use(function: Any) -> bool:
    """Each object gets a function of its own for a method, and the class's is never traced."""
    code = getattr(getattr(function, "python_function", None), "__code__", None)
    return code is not None and (code.co_varnames[:1] == ("self",) or function.experimental_get_tracing_count() > 0)


@dataclass
class _Use:
    label: str
    digest: str
    #: How many steps have called it, and how many passes had ended at the first of them.
    steps: int
    passes: int


class KeptValues(Observer):
    def __init__(self) -> None:
        self._uses: dict[str, _Use] = {}
        self._last: list[_Use] = []
        self._passes, self._ends_pass = 0, False
        #: What a checkpoint has of the last step before it, until the next has ended, and how that one has differed.
        self._saved: Mapping[str, Any] | None = None
        self._problems: list[str] = []
        #: The functions that the script had made before the resume, and so does not make anew.
        self._lasting: list[Any] = []
        self._shapes = traced_shapes.TracedShapes()

    @property
    def problems(self) -> list[str]:
        return self._shapes.problems + self._problems

    def before_step(self, step: Step) -> None:
        _called.clear()
        self._shapes.follow()

    def after_step(self, step: Step) -> None:
        for name in _called - self._uses.keys() if step.of_script else ():
            self._uses = {old: use for old, use in self._uses.items() if old in _traces}
            if (trace := _traces.get(name)) is not None:
                digest = xxhash.xxh3_64_hexdigest(b"".join(sorted(_parts(name))))
                self._uses[name] = _Use(_label(trace), digest, 0, self._passes)
        self._last = [self._uses[name] for name in _called if name in self._uses]
        for use in self._last:
            use.steps += 1
        self._passes, self._ends_pass = self._passes + step.ends_pass, step.ends_pass
        saved, self._saved = self._saved, None
        lasting, self._lasting = self._lasting, []
        if saved and saved["rank"] == current().rank:
            names = {one.python_function.__name__ for one in lasting if _is_in_use(one)}
            young = {label: one for label, one in saved.get("young", {}).items() if label.partition(" ")[0] in names}
            expected = {**young, **saved["traces"]}
            self._problems = [
                f"The tf.function {use.label.partition(' ')[0]} has been traced with other Python values than in the "
                "saved run, where a change to one had had no effect on it. Keep such a value in a tf.Variable."
                for use in self._last
                if use.digest not in expected.get(use.label, [use.digest])
            ]

    def capture(self) -> Mapping[str, Any] | None:
        """A `young` function has served only one step or one pass, so the script may be making it anew for each."""
        if self._saved:
            return self._saved
        found: dict[str, dict[str, list[str]]] = {"traces": {}, "young": {}}
        for use in sorted(self._last, key=lambda use: (use.label, use.digest)):
            is_young = use.steps == 1 or (self._ends_pass and use.passes + 1 == self._passes)
            found["young" if is_young else "traces"].setdefault(use.label, []).append(use.digest)
        shapes = self._shapes.capture()
        return {"rank": current().rank, **found, "shapes": shapes} if self._last or shapes else None

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self._saved, self._last, self._problems = saved, [], []
        is_asked = saved and saved.get("young")
        self._lasting = [one for one in gc.get_objects() if classes.is_traced(type(one))] if is_asked else []
        self._shapes.load(saved["shapes"] if saved else {})
