"""The private attributes of tf.data that we rely on."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable

import tensorflow as tf

from dist_repro.errors import ReproError
from dist_repro.tensorflow import replicas
from dist_repro.tensorflow.private import module, need


def wrap_dataset_ops(wrap: Callable[[Any], object]) -> None:
    """Replace each function by which tf.data makes a stage."""
    for family in ("gen_dataset_ops", "gen_experimental_dataset_ops"):
        ops = module(f"tensorflow.python.ops.{family}")
        for name, op in list(vars(ops).items()):
            if re.fullmatch(r"[a-z]\w*_dataset(_v\d)?", name):
                setattr(ops, name, wrap(op))


def graph_of(variant: tf.Tensor) -> tf.compat.v1.GraphDef:
    """Of the tensor that stands for a dataset."""
    stateful_ops_are_fine = 1
    data = tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=stateful_ops_are_fine, strip_device_assignment=True
    )
    return tf.compat.v1.GraphDef.FromString(data.numpy())


def iterator_handle(iterator: tf.data.Iterator) -> tf.Tensor:
    return need(iterator, "_iterator_resource")


def iterator_records(iterator: tf.data.Iterator) -> list[bytes]:
    """The state of each of its stages."""
    records = tf.raw_ops.SerializeIterator(resource_handle=iterator_handle(iterator))
    return [tf.io.serialize_tensor(record).numpy() for record in tf.unstack(records)]


def next_element(iterator: tf.data.Iterator) -> list[object]:
    """A list that will receive the next element that the script reads, unless it does so inside a `tf.function`."""
    seen: list[object] = []
    read, reference = need(type(iterator), "_next_internal"), weakref.ref(iterator)

    def read_once() -> object:
        del vars(reference())["_next_internal"]
        element = read(reference())
        if tf.executing_eagerly():
            seen.append(element)
        return element

    iterator._next_internal = read_once
    return seen


def variables_read_by(dataset: tf.data.Dataset) -> Iterator[tf.Variable]:
    for function in need(dataset, "_functions")():
        yield from need(function, "function.variables")
    for source in need(dataset, "_inputs")():
        yield from variables_read_by(source)


def inputs_of(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(need(stage, "_inputs")())


def stages_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in inputs_of(dataset):
        yield from stages_of(source)


def kind_of_stage(stage: tf.data.Dataset) -> str:
    """Such as "Shuffle"."""
    return type(stage).__name__.lstrip("_").partition("Dataset")[0]


def reshuffles(stage: tf.data.Dataset) -> bool:
    """Whether each pass over this one stage draws anew."""
    return any(vars(stage).get(name) for name in ("_reshuffle_each_iteration", "_rerandomize"))


def seeds_of(stage: tf.data.Dataset) -> str:
    """Those of this one stage and of the ops in its functions. Empty if it does not draw."""
    own = [int(vars(stage)[name]) for name in ("_seed", "_seed2") if "_seed2" in vars(stage)]
    ops = []
    with suppress(AttributeError):  # a stage may announce itself before it has its functions
        ops = [op for op in _ops_of(stage) if any(one.name == "seed2" for one in op.op_def.attr)]
    return " ".join(map(str, [*own, *(op.get_attr(name) for op in ops for name in ("seed", "seed2"))]))


def _ops_of(stage: tf.data.Dataset) -> Iterator[tf.Operation]:
    return (op for trace in traces_of(stage) for op in trace.graph.get_operations())


def has_stateful_function(stage: tf.data.Dataset) -> bool:
    """Whether a function of this one stage draws, runs Python or reads a variable."""
    return any(need(op, "_is_stateful") for op in _ops_of(stage))


def undistributed(
    data: tf.data.Dataset | tf.distribute.DistributedDataset,
) -> tuple[tf.data.Dataset, Callable[[tf.data.Dataset], tf.distribute.DistributedDataset] | None, bool]:
    """The dataset inside a distributed one, what distributes another alike, and whether that shards it by worker."""
    if isinstance(data, tf.data.Dataset):
        return data, None, False
    strategy, options = need(data, "_strategy"), need(data, "_options")
    if hasattr(data, "_original_dataset"):
        several = replicas.has_several_workers(strategy)
        return data._original_dataset, lambda one: strategy.experimental_distribute_dataset(one, options), several
    dataset, *others = need(data, "_datasets")
    if others:
        raise ReproError("is distributed with a pipeline for each replica. Use InputReplicationMode.PER_WORKER.")
    return dataset, lambda one: strategy.distribute_datasets_from_function(lambda _: one, options), False


def options_of(stage: tf.data.Dataset) -> list[object]:
    """The tensors and plain values that one stage was made from."""
    held = (one for value in vars(stage).values() for one in (value if isinstance(value, (list, tuple)) else [value]))
    return [one for one in held if isinstance(one, (tf.__internal__.EagerTensor, int, float))]


def traces_of(stage: tf.data.Dataset) -> list[Any]:
    return [need(function, "function") for function in need(stage, "_functions")()]
