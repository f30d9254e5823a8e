"""A user's tf.data pipeline as a graph, from which a copy with seeds of its own is built for each epoch.

The dataset itself keeps counts of its iterations in hidden resources, which no resume can set. A copy has none, so
its elements depend only on the seeds that it is given.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
import xxhash

from dist_repro.errors import ReproError
from dist_repro.rng import derivations, keys
from dist_repro.tensorflow import graphs, private, private_data, seed_variables, variables
from dist_repro.tensorflow.data import host_copies
from dist_repro.trace import fingerprints

if TYPE_CHECKING:
    from tensorflow.core.framework.node_def_pb2 import NodeDef

#: For each op that draws an order, the place of its two seeds among its inputs.
_SEEDS_AT = {
    **dict.fromkeys(["ShuffleDataset", "ShuffleDatasetV3", "ShuffleAndRepeatDataset", "ShuffleAndRepeatDatasetV2"], 2),
    "RandomDataset": 0,
    "RandomDatasetV2": 0,
    "GlobalShuffleDataset": 1,
    "SamplingDataset": 2,
}
_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
#: Ops that only decide how fast elements come.
_TUNING = {"PrefetchDataset", "OptionsDataset"}
_ELEMENTWISE = {*_TUNING, "MapDataset", "ParallelMapDatasetV2"}
#: Ops whose numbers decide which elements come.
_COUNTING = ("Batch", "ParallelBatch", "PaddedBatch", "Range", "Repeat", "Shard", "Shuffle", "Skip", "Take")
#: Ops whose state TensorFlow's iterator checkpoint has been seen to hold in full.
_CHECKPOINTED = {
    *_ELEMENTWISE,
    *(f"{name}Dataset" for name in ("Filter", "FlatMap", "Interleave", "Range", "Repeat", "Shard", "Zip")),
    *(f"{name}Dataset" for name in ("Tensor", "TensorSlice", "TFRecord")),
    "BatchDatasetV2",
    "ParallelInterleaveDatasetV4",
    "ShuffleDatasetV3",
}
#: TensorFlow would choose the number of processor cores, and the order would change with the host.
_CYCLE_LENGTH = 16
#: A larger constant is kept in a variable, so that it is not copied for each epoch.
_LARGE = 1 << 20
#: Building a copy takes some milliseconds, so a short dataset is repeated up to so many elements in each.
_SEGMENT = 1000


def _array(node: NodeDef) -> np.ndarray:
    return np.asarray(tf.make_ndarray(node.attr["value"].tensor))


def _set(node: NodeDef, value: object) -> None:
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, node.attr["dtype"].type))


def _become(node: NodeDef, op: str) -> None:
    node.op = op
    node.ClearField("attr")


def _seeds(stream: bytes) -> list[int]:
    return [keys.integer(keys.key(stream, index), 30) + 1 for index in range(2)]


def _destroy(handle: tf.Tensor) -> None:
    """The garbage collector may call this while a function is being traced, and holds its graph's lock."""
    with private.eager_mode():
        tf.raw_ops.DestroyResourceOp(resource=handle)


class _Graph:
    def __init__(self, definition: tf.compat.v1.GraphDef) -> None:
        self.definition = definition
        self.nodes = {node.name: node for node in definition.node}
        self.functions = {function.signature.name: function.node_def for function in definition.library.function}
        self.last = self.inputs(next(node for node in definition.node if node.op == "_Retval"))[0]

    def inputs(self, node: NodeDef) -> list[NodeDef]:
        return [self.nodes[name.lstrip("^").partition(":")[0]] for name in node.input]

    def seeds(self, node: NodeDef) -> list[NodeDef]:
        """The two constants that seed an op which draws an order."""
        return self.inputs(node)[_SEEDS_AT[node.op] :][:2]

    def of_kind(self, *prefixes: str) -> list[NodeDef]:
        return [node for node in self.nodes.values() if node.op.startswith(prefixes)]

    def upstream(self, nodes: Iterable[NodeDef]) -> dict[str, NodeDef]:
        """By name, these nodes and all that they read."""
        found, stack = {}, list(nodes)
        while stack:
            if (node := stack.pop()).name not in found:
                found[node.name] = node
                stack += self.inputs(node)
        return found

    def before(self, *prefixes: str) -> dict[str, NodeDef]:
        return self.upstream(self.inputs(node)[0] for node in self.of_kind(*prefixes))

    def called(self, nodes: Iterable[NodeDef]) -> dict[str, Sequence[NodeDef]]:
        """By name, the nodes of the functions that these nodes run."""
        found, stack = {}, list(graphs.callees(nodes))
        while stack:
            if (name := stack.pop()) not in found and name in self.functions:
                found[name] = self.functions[name]
                stack += graphs.callees(found[name])
        return found

    def in_functions(self, nodes: Iterable[NodeDef]) -> list[NodeDef]:
        return [node for function in self.called(nodes).values() for node in function]

    def final_repeat(self) -> NodeDef | None:
        """The count of an endless `repeat` after which elements only pass through, if there is one."""
        node = self.last
        while node.op in _ELEMENTWISE:
            node = self.inputs(node)[0]
        return self.inputs(node)[1] if node.op == "RepeatDataset" and _array(self.inputs(node)[1]) < 0 else None


class Pipeline:
    def __init__(self, dataset: tf.data.Dataset, *, sharded_later: bool, own_seeds: bool = True) -> None:
        """With `sharded_later`, a strategy divides its elements among the workers.

        Without `own_seeds`, only the order of its seeds counts, since it may have been built after a resume.
        """
        self._dataset, self._sharded_later, self._own_seeds = dataset, sharded_later, own_seeds
        held = {id(variable): variable for variable in private_data.variables_read_by(dataset)}
        states = {id(variables.first_copy(one.state)) for one in seed_variables.all_generators()} if held else set()
        self._states = [variable for key, variable in held.items() if key in states]
        self._others = [variable for key, variable in held.items() if key not in states]
        # Layers that were given one seed, as for an image and its mask, go on drawing alike.
        values = [value.tobytes() for value in variables.read(self._states)]
        self._twins = [values.index(value) for value in values]
        self._serialize()
        graph = self._graph
        inner = {node.op for node in graph.in_functions(graph.nodes.values())}
        self.runs_python = bool(inner & _PYTHON)
        self.endless = bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY) or any(
            _array(graph.inputs(node)[1]) < 0 and node.name not in graph.before("Take", "Zip")
            for node in graph.of_kind("RepeatDataset")
        )
        #: How often each copy repeats the data, if the pipeline ends in `repeat()`. The copies then follow each other.
        self.repeats: int | None = None
        if graph.final_repeat() is not None:
            self.repeats = 1
            self.repeats = math.ceil(_SEGMENT / size) if (size := int(self.build(0, 0, 0, 0).cardinality())) > 0 else 1

    # Reading the dataset

    def variables_differ(self, values: Sequence[variables.Value]) -> bool:
        """Whether a variable that it reads has another value now. `self.values` has those of the latest copy."""
        return bool(self._others) and fingerprints.of(self._others).result() != fingerprints.of(values).result()

    @contextmanager
    def with_values(self, values: Sequence[variables.Value] | None) -> Iterator[None]:
        """Copies that are built in this block have these values for the variables, or else the present ones."""
        present = variables.read(self._others) if values else []
        variables.write(self._others, values or [])
        try:
            yield
        finally:
            variables.write(self._others, present)

    def _serialize(self) -> None:
        """The graph holds variables by value. Those of generators are known by a value that they have just for this."""
        own = variables.read(self._states)
        labels = [np.frombuffer(keys.key("state", i), one.dtype, one.size) for i, one in enumerate(own)]
        variables.write(self._states, labels)
        try:
            self._graph = _Graph(host_copies.graph_of(self._dataset, [*self._states, *self._others]))
        except tf.errors.OpError as error:
            remedy = (
                'Build the pipeline after dist_repro.init(), and the layers that it calls under tf.device("CPU:0").'
                if "located in device" in error.message
                else "If it holds arrays of over 2 GB, pass those as dist_repro.tensorflow.Batches((x, y))."
            )
            raise ReproError(
                f"is a pipeline that TensorFlow cannot copy ({error.message.splitlines()[0]:.300}). {remedy} "
                "Otherwise read the data in a keras.utils.PyDataset."
            ) from error
        finally:
            variables.write(self._states, own)
        self.values, graph = variables.read(self._others), self._graph
        twins = {label.tobytes(): twin for label, twin in zip(labels, self._twins)}
        assigned = [graph.inputs(node)[1] for node in graph.of_kind("AssignVariableOp")]
        self._state_nodes = {n.name: twins[data] for n in assigned if (data := _array(n).tobytes()) in twins}
        self._stash: dict[str, bytes] = {}
        for node in graph.of_kind("Const"):
            if node.attr["dtype"].type != tf.resource and node.ByteSize() > _LARGE:
                self._stash[node.name] = _content(node)
                self._keep_in_variable(node)
        for node in graph.of_kind("InterleaveDataset", "ParallelInterleaveDatasetV4"):
            inputs = graph.inputs(node)[1 + len(node.attr["Targuments"].list.type) :]
            if _array(inputs[0]) < 0:
                calls = int(_array(inputs[-1])) if node.op.startswith("Parallel") else 0
                _set(inputs[0], calls if calls > 0 else _CYCLE_LENGTH)

    def _keep_in_variable(self, node: NodeDef) -> None:
        dtype, name = node.attr["dtype"].type, f"dist_repro_{os.urandom(8).hex()}"
        with tf.device("CPU:0"):
            handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=name)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(_array(node), dtype))
        weakref.finalize(self._graph, _destroy, handle).atexit = False
        variable = self._graph.nodes[name] = self._graph.definition.node.add(name=name, op="VarHandleOp")
        variable.attr["shared_name"].s, variable.attr["shape"].shape.unknown_rank = name.encode(), True
        _become(node, "ReadVariableOp")
        node.input.append(name)
        node.attr["dtype"].type = variable.attr["dtype"].type = dtype

    # Copies

    def build(self, seed: int, rank: int, epoch: int, segment: int) -> tf.data.Dataset:
        if self.variables_differ(self.values):
            self._serialize()
        definition = type(self._graph.definition)()
        definition.CopyFrom(self._graph.definition)
        graph = _Graph(definition)
        self._reseed(graph, seed, rank, derivations.tf_data_epoch(epoch, segment))
        if self.repeats:
            _set(graph.final_repeat(), self.repeats)
        with tf.device("CPU:0"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=definition.SerializeToString())
            return tf.data.experimental.from_variant(variant, self._dataset.element_spec)

    def _reseeded_orders(self, graph: _Graph) -> Iterator[NodeDef]:
        """An order that is drawn only once may also define a split, which another dataset shares. It stays."""
        cached = graph.before("CacheDataset")
        for node in graph.of_kind(*_SEEDS_AT):
            once = "reshuffle_each_iteration" in node.attr and not node.attr["reshuffle_each_iteration"].b
            if not once and node.name not in cached:
                yield node

    def _reseed(self, graph: _Graph, seed: int, rank: int, epoch: bytes) -> None:
        """Equal seeds stay equal. Before a `shard` all ranks get the same ones, so that the shards make up the data."""
        shared = graph.nodes if self._sharded_later else graph.before("ShardDataset")
        cached = graph.before("CacheDataset")
        numbers: dict[tuple[int, ...], int] = {}

        def renewed(old: tuple[int, ...], *, is_shared: bool, of_rank: int) -> list[int]:
            if is_shared:
                return _seeds(derivations.tf_data_op_before_shard(epoch, seed, numbers.setdefault(old, len(numbers))))
            if not self._own_seeds:
                old, of_rank = (seed, numbers.setdefault(old, len(numbers))), rank
            return _seeds(derivations.tf_data_op(epoch, old, of_rank))

        for node in self._reseeded_orders(graph):
            constants = graph.seeds(node)
            old = tuple(int(_array(constant)) for constant in constants)
            for constant, new in zip(constants, renewed(old, is_shared=node.name in shared, of_rank=0)):
                _set(constant, new)
        for node in graph.of_kind(*_SEEDS_AT):
            if (last := graph.inputs(node)[-1]).attr["dtype"].type == tf.resource:
                _become(last, "DummySeedGenerator")  # it was the original's count of iterations
        of_shared, of_cached = graph.called(shared.values()), graph.called(cached.values())
        for name, function in graph.called(graph.nodes.values()).items():
            if name in of_cached:
                continue
            for node in function:
                if "seed" in node.attr and "seed2" in node.attr:
                    old = node.attr["seed"].i, node.attr["seed2"].i
                    node.attr["seed"].i, node.attr["seed2"].i = renewed(old, is_shared=name in of_shared, of_rank=rank)
        for name, twin in self._state_nodes.items():
            stream = derivations.tf_data_layer(
                b"" if name in cached else epoch, seed, 0 if name in shared else rank, twin
            )
            label = _array(graph.nodes[name])
            _set(graph.nodes[name], np.frombuffer(stream, label.dtype, label.size))

    def can_be_checkpointed(self) -> bool:
        """TensorFlow's checkpoint leaves out a stage that has run out, and so the epoch of a shuffle before it."""
        graph = self._graph
        stages = {node.op for node in graph.nodes.values() if "Dataset" in node.op}
        for repeat in graph.of_kind("RepeatDataset"):
            first = graph.inputs(repeat)[0]
            if any(node.op in _SEEDS_AT and node is not first for node in graph.upstream([first]).values()):
                return False
        inner = graph.in_functions(graph.nodes.values())
        draws = self._states or self.runs_python or any("seed2" in node.attr for node in inner)
        return stages | {node.op for node in inner if "Dataset" in node.op} <= _CHECKPOINTED and not draws

    # Digests

    def stages(self) -> str:
        """Its ops, with their sizes and seeds."""
        graph, found = self._graph, xxhash.xxh3_64()
        renewed = [] if self._own_seeds else [one for node in self._reseeded_orders(graph) for one in graph.seeds(node)]
        for node in graph.upstream([graph.last]).values():
            if "Dataset" in node.op and node.op not in _TUNING:
                found.update(node.op.removeprefix("Parallel").partition("Dataset")[0].encode())
                if node.op.startswith(_COUNTING):
                    constants = (one for one in graph.inputs(node) if one.op == "Const" and one not in renewed)
                    found.update(b"".join(map(_content, constants)))
        return found.hexdigest()

    def sources(self) -> str:
        """The arrays and the names of the files that it begins with."""
        return self._digest(self._graph.upstream(self._graph.of_kind("TensorSlice", "TensorDataset", "TFRecord")))

    def samples(self) -> str | None:
        """Equal on two ranks only if they read the same samples in the same order."""
        return None if self.runs_python or self._sharded_later else self._digest(self._graph.nodes)

    def before_shard(self, ranks: int) -> str | None:
        """Of what it divides among all ranks, which must be the same on each."""
        graph = self._graph
        shards = [node for node in graph.of_kind("ShardDataset") if _array(graph.inputs(node)[1]) == ranks]
        if not shards and not self._sharded_later:
            return None
        nodes = graph.upstream([graph.inputs(node)[0] for node in shards] or [graph.last])
        for node in self._reseeded_orders(graph):
            for constant in graph.seeds(node):
                nodes.pop(constant.name, None)
        return self._digest(nodes)

    def _digest(self, nodes: dict[str, NodeDef]) -> str:
        graph = self._graph
        # A table's items come in another order in each process.
        left_out = {one.name for node in graph.of_kind("LookupTableImport") for one in graph.inputs(node)}
        constants = [node for name, node in nodes.items() if name not in left_out] + graph.in_functions(nodes.values())
        contents = [_content(node) if node.op == "Const" else self._stash.get(node.name, b"") for node in constants]
        return xxhash.xxh3_64_hexdigest(b"".join(contents))


def _content(constant: NodeDef) -> bytes:
    """Of a path only the last part counts, since each host may keep the data somewhere else."""
    tensor = constant.attr["value"].tensor
    if tensor.dtype in (tf.resource, tf.variant):
        return b""
    if tensor.dtype == tf.string:
        return xxhash.xxh3_64_digest(b"\0".join(text.rpartition(b"/")[2] for text in tensor.string_val))
    return xxhash.xxh3_64_digest(tensor.SerializeToString())
