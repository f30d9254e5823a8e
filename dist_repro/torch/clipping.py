"""Clips gradients by a norm that does not depend on how they are sharded. Frozen: it decides users' bits.

Each square is scaled by one power of two and cut to an integer. Integers have one sum, whatever the order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from dist_repro.errors import ReproError
from dist_repro.torch import devices, foreach, private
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
#: A GPU takes so many values in each launch. A CPU is quicker with one chunk, which stays in its cache.
_GPU_PIECE = 32 * _CHUNK


def _batches(tensors: list[torch.Tensor], limit: int) -> Iterator[list[torch.Tensor]]:
    """Lists of neighbours with at most so many values in all. A larger tensor is alone in its list."""
    batch: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + tensor.numel() > limit:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.numel()
    if batch:
        yield batch


def _concatenated(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _values(tensors: list[torch.Tensor]) -> torch.Tensor:
    """In any order. Tensors with equal rows are joined as they are, which saves a call to flatten each."""
    by_row: dict[torch.Size, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_row.setdefault(tensor.shape[1:], []).append(tensor if tensor.dim() else tensor[None])
    return _concatenated([_concatenated(alike).reshape(-1) for alike in by_row.values()])


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not devices.is_gpu(tensor)


def _peaks(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A vector that holds their largest magnitude. The tensors have one dtype and one device."""
    if _is_on_host(tensors[0]):  # where the norm is several times slower
        dtype = torch.float32 if tensors[0].dtype == torch.float16 else tensors[0].dtype  # for older torch
        batches = (_values(batch).to(dtype) for batch in _batches(tensors, _CHUNK))
        return torch.stack([end for values in batches for end in values.aminmax()]).abs()
    return torch.stack(private.foreach_norm(tensors, torch.inf))


def _sums_of_squares(tensors: list[torch.Tensor], scale: torch.Tensor) -> Iterator[torch.Tensor]:
    """Vectors with an integer for each chunk. The tensors have one dtype and one device."""
    limit = _CHUNK if _is_on_host(tensors[0]) else _GPU_PIECE
    for batch in _batches(tensors, limit):
        for piece in _values(batch).split(limit):
            width = min(len(piece), _CHUNK)
            chunks = torch.constant_pad_nd(piece, [0, -len(piece) % width]) if len(piece) % width else piece
            values = chunks.view(-1, width).to(scale, copy=True)
            yield values.mul_(scale).square_().long().sum(1)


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
    kinds = {axes: foreach.kinds(one for one in tensors if one.numel()) for axes, tensors in by_axes.items()}
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    largest = torch.cat([zero, *(_peaks(alike).to(zero) for lists in kinds.values() for alike in lists)]).max()
    # A maximum over processes may drop NaN, so that travels as a flag.
    report = torch.stack([largest.nan_to_num(0, torch.inf), largest.isnan().double()])
    largest, has_nan = _all_reduce(report, dict.fromkeys(axis for axes in by_axes for axis in axes), "MAX")
    exponent = torch.frexp(largest.nan_to_num(0, 0)).exponent.clamp(min=-900).long()
    scale = ((1023 + _BITS - exponent) << 52).view(torch.float64)  # a power of two, made of its bits
    total = torch.zeros(2, dtype=torch.int64, device=device)
    for axes, lists in kinds.items():
        own = torch.cat([total.new_zeros(1), *(sums for alike in lists for sums in _sums_of_squares(alike, scale))])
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
    for alike in foreach.kinds(tensors):
        private.foreach_multiply(alike, factor.to(alike[0].device))
    return norm
