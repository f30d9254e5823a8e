"""A tf.data pipeline whose batch is a pure function of the seed, the epoch, the position and the rank."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

import numpy as np
import tensorflow as tf
import xxhash

from dist_repro.data import reader, sharding
from dist_repro.data.batch_plans import SamplePlan, Slots
from dist_repro.data.passes import Pass
from dist_repro.data.position import Position
from dist_repro.data.reader import ResumableLoader
from dist_repro.errors import ReproError, check_integer
from dist_repro.rng import derivations
from dist_repro.rng.permutation import Permutation
from dist_repro.startup.initialization import check_rank
from dist_repro.tensorflow import graphs
from dist_repro.tensorflow.data.feed import Feed

#: Reading a variable is harmless. Changing one from a prefetching thread is a race.
_WRITES = ("RngReadAndSkip", "AssignVariableOp", "AssignAddVariableOp")
_OF_NUMPY = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


class Batches(ResumableLoader):
    """This rank's batches of some arrays, in the order of `dist_repro.torch.DataLoader`.

    Args:
        arrays: An array or tensor, or a tuple or dict of them, with one row for each sample.
        map: `map(batch, seed)` is traced and applied to each batch. The seed suits `tf.random.stateless_*`.

    The other arguments are those of the torch loader.
    """

    def __init__(
        self,
        arrays: object,
        *,
        batch_size: int = 32,
        shuffle: bool = False,
        drop_last: bool = False,
        map: Callable[[Any, tf.Tensor], object] | None = None,
        name: str = "data",
        shard: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
    ) -> None:
        check_rank()
        share = sharding.choose(shard=shard, rank=rank, world_size=world_size)
        self._reader = ArrayReader(name, share, arrays, batch_size, map, shuffle=shuffle, drop_last=drop_last, pad=pad)

    def _current_reader(self) -> ArrayReader:
        return self._reader

    def as_dataset(self) -> tf.data.Dataset:
        """The current epoch as a `tf.data.Dataset`, for `model.evaluate` and the like. Reading it moves nothing."""
        return self._reader.pipeline([Position(self.epoch)]).apply(tf.data.experimental.assert_cardinality(len(self)))


class ArrayReader(Feed):
    def __init__(
        self,
        name: str,
        share: sharding.Sharding,
        arrays: object,
        batch_size: int,
        map: Callable[[Any, tf.Tensor], object] | None,
        *,
        shuffle: bool,
        drop_last: bool,
        pad: bool,
    ) -> None:
        super().__init__(name, share, shuffled=bool(shuffle))
        self._batch_size = check_integer("batch_size", batch_size, 1)
        self._drop_last, self._pad = bool(drop_last), bool(pad)
        self._arrays, self._size = _as_tensors(arrays)
        self._slots = Slots(self._size, self._batch_size, share.world_size, drop_last=drop_last, pad=pad)

        def fetch(indices: tf.Tensor, seed: tf.Tensor) -> object:
            batch = tf.nest.map_structure(lambda array: tf.gather(array, indices), self._arrays)
            return batch if map is None else map(batch, seed)

        self._requests = tf.TensorSpec([batch_size if drop_last else None], tf.int64), tf.TensorSpec([2], tf.int32)
        self._fetch = tf.function(fetch).get_concrete_function(*self._requests)
        _refuse_state(self._fetch.graph.as_graph_def())
        #: The arrays' memory, if NumPy can do the pipeline's work. That takes a step much less time.
        self._rows = _for_numpy(tf.nest.flatten(self._arrays)) if map is None else None

    def length(self) -> int:
        return SamplePlan(None, self._size, self._slots, self.sharding.world_size).length(self.sharding.rank)

    def open(self) -> tuple[Pass, reader.Batches]:
        self.report_padding(self._slots.padding)
        current = self.passes.open(self.length(), None)
        return current, self._batches(current.start)

    def _batches(self, start: Position) -> reader.Batches:
        if self._rows is None:
            yield from map(self._fingerprinted, self.pipeline([start]))
            return
        with ThreadPoolExecutor(1) as thread:  # it cuts out the next batch while a step runs
            started = (thread.submit(self._cut_out, self._rows, indices) for indices, _ in self._planned(start))
            coming = next(started, None)
            while coming is not None:
                batch, coming = coming.result(), next(started, None)
                yield batch

    def _cut_out(self, arrays: list[np.ndarray], indices: list[object]) -> reader.Batch:
        rows = np.array(indices)
        parts = [tf.constant(array.take(rows, 0)) for array in arrays]
        return self._fingerprinted(tf.nest.pack_sequence_as(self._arrays, parts))

    def spec(self) -> object:
        return self.pipeline(()).element_spec

    def preview(self) -> tf.data.Dataset:
        return self.pipeline([Position(0)]).take(1)

    def _planned(self, start: Position) -> Iterator[tuple[list[object], bytes]]:
        """Yield each batch's indices and its key."""
        (epoch, first, _), rank = start, self.sharding.rank
        order = Permutation(derivations.order(self.seed, self.name, epoch), self._size) if self.shuffled else None
        stream = derivations.batches(self.seed, self.name, epoch, rank)
        plan = SamplePlan(order, self._size, self._slots, self.sharding.world_size)
        for position, indices in enumerate(plan.batches(rank, first), first):
            yield indices, derivations.batch(stream, position)

    def pipeline(self, passes: Iterable[Position]) -> tf.data.Dataset:
        def requests() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for indices, key in itertools.chain.from_iterable(map(self._planned, passes)):
                yield np.array(indices, np.int64), np.frombuffer(key, "<i4", 2)

        dataset = tf.data.Dataset.from_generator(requests, output_signature=self._requests)
        return dataset.map(self._fetch, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True).prefetch(2)

    def layout(self) -> dict[str, object]:
        rows = xxhash.xxh3_64()
        for array in tf.nest.flatten(self._arrays):
            rows.update(tf.io.serialize_tensor(array[:: max(1, self._size // reader.ROWS_COMPARED)]).numpy())
        return {
            "dataset length": self._size,
            "split": rows.hexdigest(),
            "name": self.name,
            "shuffle": self.shuffled,
            "batch_size": self._batch_size,
            "drop_last": self._drop_last,
            "pad": self._pad,
            "world_size": self.sharding.world_size,
        }


def _for_numpy(tensors: list[tf.Tensor]) -> list[np.ndarray] | None:
    is_plain = all(isinstance(one, tf.Tensor) and one.dtype.name in _OF_NUMPY for one in tensors)
    return [np.asarray(memoryview(tensor)) for tensor in tensors] if is_plain else None


def _as_tensors(arrays: object) -> tuple[object, int]:
    def convert(value: object) -> object:
        if isinstance(value, dict):
            return {name: convert(item) for name, item in value.items()}
        if isinstance(value, tuple) or (
            isinstance(value, list) and any(len(getattr(v, "shape", ())) for v in value[:1])
        ):
            return tuple(convert(item) for item in value)
        return tf.convert_to_tensor(value)

    try:
        with tf.device("CPU:0"):
            tensors = convert(arrays)
    except (TypeError, ValueError) as error:
        raise ReproError(
            f"Batches cannot take a {type(arrays).__name__} ({error!s:.200}). Pass arrays, as in Batches((x, y)). "
            "A tf.data.Dataset or a PyDataset needs no Batches: put it into `state` as it is."
        ) from error
    lengths: set[Any] = {tensor.shape[0] if tensor.shape else None for tensor in tf.nest.flatten(tensors)}
    if len(lengths) != 1 or None in lengths:
        raise ReproError(f"The arrays have the lengths {lengths}. Give each one row for every sample.")
    return tensors, lengths.pop()


def _refuse_state(graph: tf.compat.v1.GraphDef) -> None:
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    ops = graphs.stateful_random_ops(nodes) | {f"{node.op} ({node.name})" for node in nodes if node.op in _WRITES}
    if ops:
        raise ReproError(
            f"`map` runs the stateful op {', '.join(sorted(ops)[:5])}, so a batch would depend on those before it. "
            "Use tf.random.stateless_* with the seed that it is given, or a tf.data.Dataset, whose map() may draw."
        )
