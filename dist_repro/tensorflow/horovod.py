"""Lets Horovod's idioms for TensorFlow stand as they are."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.process.steps import Observer, Step
from dist_repro.startup import fusion
from dist_repro.startup.initialization import cluster
from dist_repro.state import agreement
from dist_repro.state.entries import Entry
from dist_repro.tensorflow import private, private_keras


class _Accumulation(Observer):
    """Makes saves wait for the update under `backward_passes_per_step`, since no checkpoint sees Horovod's sum."""

    def __init__(self, optimizers: Sequence[private.Optimizer]) -> None:
        self._optimizers = optimizers

    def after_step(self, step: Step) -> None:
        step.may_save = step.may_save and not any(map(private_keras.is_accumulating, self._optimizers))


class _Broadcast(Observer):
    """Compares the ranks' weights only after the first step. Horovod's scripts broadcast rank 0's during that step."""

    def __init__(self, models: Mapping[str, Entry]) -> None:
        self._models = {name: entry for name, entry in models.items() if not entry.per_rank}
        for entry in self._models.values():
            entry.broadcast_later = True

    def before_step(self, step: Step) -> None:
        if step.number == 1 and cluster().world_size > 1:
            agreement.require(cluster(), "the second step", self._claims)

    def _claims(self) -> list[agreement.Claim]:
        digests = {name: tree_diff.digest(Encoder().encode(e.weights(), name)) for name, e in self._models.items()}
        return [claim for name, digest in digests.items() for claim in agreement.about_weights(name, {"": digest})]


def take_groups_apart() -> bool:
    """Have each tensor of a group reduced by itself from now on. It is too late once a group has been traced."""
    nodes = (node for name in private.function_names() for node in private.function_definition(name).node_def)
    if any(node.op == "HorovodGroupedAllreduce" for node in nodes):
        return False
    hvd = sys.modules["horovod.tensorflow"]
    reduce = fusion.need(hvd, "_allreduce")

    def reduce_each(tensors: Sequence[object], name: str | None = None, **options: object) -> list[object]:
        return [reduce(tensor, name and f"{name}_{index}", **options) for index, tensor in enumerate(tensors)]

    fusion.replace(hvd, "_grouped_allreduce", reduce_each)
    return True


def observers(models: Mapping[str, Entry], optimizers: Sequence[private.Optimizer]) -> list[Observer]:
    return [_Broadcast(models), _Accumulation(optimizers)] if "horovod.tensorflow" in sys.modules else []
