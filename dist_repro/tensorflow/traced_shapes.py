"""Has a resumed loop's `tf.function(reduce_retracing=True)` use the graphs that the saved run's did.

Such a function traces for the first shapes that it sees, and generalises for later ones. The graphs can round
differently, and a resume meets the shapes in another order. So it first traces for the saved run's, in their order.
"""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

import numpy as np
import tensorflow as tf

from dist_repro.state.sorts import cells_of
from dist_repro.tensorflow import private_tracing

#: The shape of each tensor in a call.
Shapes = list[list[Optional[int]]]
#: By a function's name and the ranks of its tensors: for each such function, the calls that have had it traced.
Saved = dict[str, list[list[Shapes]]]


@dataclass
class _Function:
    name: str
    #: By label, the calls that it was traced for.
    calls: dict[str, list[Shapes]] = field(default_factory=dict)
    #: The scopes and labels for which it has the saved run's traces.
    replayed: set[tuple[object, str]] = field(default_factory=set)


def _spec_of(value: object) -> tf.TypeSpec | None:
    """Of a tensor, or of something made of tensors, such as an iterator."""
    if isinstance(value, (tf.Tensor, np.ndarray)):
        return tf.TensorSpec(value.shape, value.dtype)
    is_composite = isinstance(value, tf.__internal__.CompositeTensor) and not isinstance(value, tf.Variable)
    return tf.type_spec_from_value(value) if is_composite else value if isinstance(value, tf.TypeSpec) else None


def shapes_in(values: Iterable[object]) -> Shapes:
    found: Shapes = []

    def note(shape: list[int | None]) -> object:
        found.append(shape)
        return shape

    for value in values:
        if isinstance(value, (tf.Tensor, np.ndarray)):
            note(list(value.shape))
        elif (spec := _spec_of(value)) is not None:
            private_tracing.with_shapes(spec, note)
    return found


def _with_shapes(arguments: object, shapes: Shapes) -> object:
    left = iter(shapes)

    def changed(value: object) -> object:
        return value if (spec := _spec_of(value)) is None else private_tracing.with_shapes(spec, lambda _: next(left))

    return tf.nest.map_structure(changed, arguments)


def _name_of(function: Callable[..., object]) -> str:
    """Keras's functions for training and for testing differ only in the method that they close over."""
    function = inspect.unwrap(function)
    held: list[object] = []
    for cell in cells_of(function).values():
        with suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    return " ".join(getattr(one, "__name__", "") for one in [function, *filter(inspect.ismethod, held)])


class TracedShapes:
    def __init__(self) -> None:
        self._functions: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
        self._saved: Saved = {}

    def look_up(
        self,
        find: Callable[[Any], object],
        arguments: Any,
        traced: private_tracing.Traced,
        report: Callable[[str], None],
    ) -> object:
        """`find` returns the function's trace for some arguments, and makes it if it must."""
        if (function := self._functions.get(traced.token)) is None:
            function = self._functions[traced.token] = _Function(_name_of(traced.python_function))
        shapes = shapes_in(tf.nest.flatten(arguments))
        label = f"{function.name} {[len(shape) for shape in shapes]}"
        calls = function.calls.setdefault(label, [])
        if label in self._saved and (traced.scope, label) not in function.replayed:
            function.replayed.add((traced.scope, label))
            for earlier in self._saved_calls(label, shapes, report):
                find(_with_shapes(arguments, earlier))
                calls += [] if earlier in calls else [earlier]
        count, found = len(traced.cache), find(arguments)
        calls += [shapes] if len(traced.cache) > count and shapes not in calls else []
        return found

    def _saved_calls(self, label: str, shapes: Shapes, report: Callable[[str], None]) -> list[Shapes]:
        """Several functions may have one name."""
        fitting = self._saved[label]
        if len(fitting) > 1:
            fitting = [calls for calls in fitting if calls[0] == shapes] or fitting
        if len(fitting) > 1:
            report(
                f"Several tf.functions are named {label.partition(' ')[0]}, and have reduce_retracing=True, so their "
                "graphs depend on the order of the batch sizes. Give each a name of its own, or an input_signature."
            )
        return fitting[0]

    def capture(self) -> Saved:
        found: Saved = {}
        for label, calls in (pair for one in self._functions.values() for pair in one.calls.items()):
            if calls and calls not in found.get(label, ()):
                found.setdefault(label, []).append(copy.deepcopy(calls))
        return {**self._saved, **{label: sorted(found[label], key=repr) for label in sorted(found)}}

    def load(self, saved: Mapping[str, Any]) -> None:
        self._saved = dict(saved)
