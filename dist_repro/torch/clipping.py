"""Clips gradients by a norm that does not depend on how they are sharded. Frozen: it decides users' bits.

Each square is scaled by one power of two and cut to an integer. Integers have one sum, whatever the order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from dist_repro.errors import ReproError
from dist_repro.torch import private
from dist_repro.torch.state.tensors import is_sharded

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    #: An axis of a mesh, and all the axes over which one gradient is spread.
    _Axis = tuple[DeviceMesh, int]
    _Axes = tuple[_Axis, ...]

#: Values are scaled to below 2**22, so a chunk's squares add up to less than 2**62.
_BITS, _CHUNK = 22, 1 << 18
#: A total is kept as two integers, of which the lower has so many bits.
_LOW = 31


def _chunks(tensors: list[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    """The tensors' values as float64 copies, in chunks whose squares cannot overflow their sum."""
    waiting: list[torch.Tensor] = []
    size = 0
    for piece in (piece for tensor in tensors if tensor.numel() for piece in tensor.reshape(-1).split(_CHUNK)):
        if size + len(piece) > _CHUNK:
            yield torch.cat(waiting).double()
            waiting, size = [], 0
        waiting.append(piece.to(device))
        size += len(piece)
    if waiting:
        yield torch.cat(waiting).double()


def _local(gradient: Any) -> tuple[torch.Tensor, _Axes]:
    """The values that this process has, and the axes of the mesh over which the others are spread."""
    axes: _Axes = ()
    if is_sharded(gradient):
        if any(placement.is_partial() for placement in gradient.placements):
            raise ReproError("A gradient is placed as Partial. Redistribute it to Shard or Replicate before clipping.")
        spread = [axis for axis, placement in enumerate(gradient.placements) if not placement.is_replicate()]
        gradient, axes = private.local_tensor(gradient), tuple((gradient.device_mesh, axis) for axis in spread)
    if gradient.is_sparse:
        raise ReproError("clip_grad_norm_ does not take sparse gradients. Build embeddings with sparse=False.")
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient, axes


def _all_reduce(values: torch.Tensor, axes: Iterable[_Axis], operation: str) -> torch.Tensor:
    for mesh, axis in axes:
        dist.all_reduce(sent := values.to(mesh.device_type), getattr(dist.ReduceOp, operation), mesh.get_group(axis))
        values = sent.to(values.device)
    return values


def _norm(by_axes: dict[_Axes, list[torch.Tensor]], device: torch.device) -> torch.Tensor:
    tensors = [tensor for tensors in by_axes.values() for tensor in tensors if tensor.numel()]
    ends = [end.to(device, torch.float64) for tensor in tensors for end in torch.aminmax(tensor)]
    largest = torch.stack([torch.zeros((), dtype=torch.float64, device=device), *ends]).abs().max()
    # A maximum over processes may drop NaN, so that travels as a flag.
    report = torch.stack([largest.nan_to_num(0, torch.inf), largest.isnan().double()])
    largest, has_nan = _all_reduce(report, dict.fromkeys(axis for axes in by_axes for axis in axes), "MAX")
    exponent = torch.frexp(largest.nan_to_num(0, 0)).exponent.clamp(min=-900).long()
    scale = ((1023 + _BITS - exponent) << 52).view(torch.float64)  # a power of two, made of its bits
    total = torch.zeros(2, dtype=torch.int64, device=device)
    for axes, alike in by_axes.items():
        sums = [chunk.mul_(scale).square_().long().sum() for chunk in _chunks(alike, device)]
        own = torch.stack([total.new_zeros(()), *sums])
        total += _all_reduce(torch.stack([(own >> _LOW).sum(), (own & ((1 << _LOW) - 1)).sum()]), axes, "SUM")
    high, low = total[0] + (total[1] >> _LOW), total[1] & ((1 << _LOW) - 1)
    norm = (high.double() * (1 << _LOW) + low.double()).sqrt() / scale
    return torch.where(has_nan > 0, torch.nan, torch.where(largest.isinf(), torch.inf, norm))


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float, *, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """As torch's, with a 2-norm that is the same for every way of sharding, and for none. Collective if sharded."""
    given = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    by_axes: dict[_Axes, list[torch.Tensor]] = {}
    for tensor, axes in (_local(parameter.grad) for parameter in given if parameter.grad is not None):
        by_axes.setdefault(axes, []).append(tensor)
    tensors = [tensor for tensors in by_axes.values() for tensor in tensors]
    if not tensors:
        return torch.tensor(0.0)
    wide = any(tensor.dtype == torch.float64 for tensor in tensors)
    norm = _norm(by_axes, tensors[0].device).to(torch.float64 if wide else torch.float32)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm is {norm.item()}, so they cannot be clipped.")
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    for tensor in tensors:
        tensor.mul_(factor.to(tensor.device))
    return norm
