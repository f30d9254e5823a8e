"""Which models virtual ranks can train, and which are already theirs."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from dist_repro.errors import ReproError
from dist_repro.torch import private
from dist_repro.torch.reduction.all_reduce import has_sparse_gradients

#: For each module of a model that virtual ranks train, how many they are.
counts: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()

SPARSE = "Virtual ranks do not take sparse gradients. Build embeddings with sparse=False."


def check(models: Sequence[torch.nn.Module]) -> None:
    if not models or not all(isinstance(model, torch.nn.Module) for model in models):
        raise ReproError(
            "VirtualRanks needs the count and then each model that is trained, as in VirtualRanks(8, net). "
            "Put loose parameters in an nn.ParameterList."
        )
    if any(isinstance(part, torch.nn.SyncBatchNorm) for model in models for part in model.modules()):
        raise ReproError(
            "SyncBatchNorm needs all ranks to run at once, and virtual ranks take turns. Use BatchNorm or GroupNorm."
        )
    if any(map(has_sparse_gradients, models)):
        raise ReproError(SPARSE)
    tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ReproError("A model has lazy parameters with no shape yet. Pass one batch through it first.")
    if any(tensor.is_meta for tensor in tensors):
        raise ReproError("A model is on the meta device. Call dist_repro.torch.materialize(model, device) first.")
    check_not_in_ddp(models)


def check_not_in_ddp(models: Sequence[torch.nn.Module]) -> None:
    """Raise if DDP wraps a model. A module does not know what wraps it, so this asks the garbage collector."""
    ours = {id(parameter) for model in models for parameter in model.parameters()}

    def wrapped() -> bool:
        wrappers = (value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel))
        return any(id(p) in ours for wrapper in filter(private.is_initialized, wrappers) for p in wrapper.parameters())

    if not wrapped():
        return
    gc.collect()  # the wrapper may have been dropped, and live on only in a cycle
    if wrapped():
        raise ReproError(
            "A model is in both VirtualRanks and DistributedDataParallel, which would each reduce its gradients. "
            "VirtualRanks takes DDP's place: remove the DDP wrapper."
        )
