"""Builds a dataset again with host copies of its variables, since TensorFlow serializes only those on `CPU:0`.

On a host with a GPU, Keras puts the seed of every random layer there. A dataset does not keep the arguments that it was
made from, so those of any that reads another device's variable are noted as it is made.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Callable, NamedTuple

import tensorflow as tf

from dist_repro.tensorflow import private, private_data, variables

_HOST = "/device:CPU:0"
#: The attribute of a dataset's tensor that holds its `_Recipe`.
_RECIPE = "_dist_repro_recipe"


class _Recipe(NamedTuple):
    op: Callable[..., tf.Tensor]
    arguments: tuple[object, ...]
    options: dict[str, object]

    def replacing(self, change: Callable[[object], object]) -> _Recipe:
        """An op's argument is a single value, or a list of them."""

        def changed(value: object) -> object:
            return list(map(change, value)) if isinstance(value, (list, tuple)) else change(value)

        return _Recipe(self.op, tuple(map(changed, self.arguments)), {k: changed(v) for k, v in self.options.items()})

    def inputs(self) -> list[object]:
        values = (*self.arguments, *self.options.values())
        return [one for value in values for one in (value if isinstance(value, (list, tuple)) else [value])]


def _is_off_host(value: object) -> bool:
    """Whether it is the handle of another device's variable, or a dataset that reads one."""
    if not isinstance(value, tf.__internal__.EagerTensor):
        return False
    return hasattr(value, _RECIPE) or (value.dtype == tf.resource and not value.device.endswith(_HOST))


def _noting(op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @functools.wraps(op)
    def make(*arguments: object, **options: object) -> tf.Tensor:
        made, recipe = op(*arguments, **options), _Recipe(op, arguments, options)
        if isinstance(made, tf.__internal__.EagerTensor) and any(map(_is_off_host, recipe.inputs())):
            setattr(made, _RECIPE, recipe)
        return made

    return make


@functools.cache
def install() -> None:
    private_data.wrap_dataset_ops(_noting)


def graph_of(dataset: tf.data.Dataset, read: Iterable[tf.Variable]) -> tf.compat.v1.GraphDef:
    """The dataset's graph, which holds the variables that it reads by their present values."""
    with tf.device(_HOST):
        copies = {
            id(one.handle): private.plain_variable(one.read_value())
            for variable in read
            for one in variables.copies(variable)
            if _is_off_host(one.handle)
        }

        def on_host(value: object) -> object:
            if (recipe := getattr(value, _RECIPE, None)) is None:
                return copies[id(value)].handle if id(value) in copies else value
            op, arguments, options = recipe.replacing(on_host)
            return op(*arguments, **options)

        return private_data.graph_of(on_host(tf.data.experimental.to_variant(dataset)))
