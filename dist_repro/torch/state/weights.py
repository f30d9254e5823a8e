"""Quick looks at a model's weights, which never wait for a device in a step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Union

import torch

from dist_repro.checkpoint.layouts import memory_order
from dist_repro.process import memory
from dist_repro.torch import private
from dist_repro.torch.state.tensors import is_sharded

#: So many neighbouring values stand for each tensor.
_SAMPLED = 8
_CPU = torch.device("cpu")
_PLAIN = (torch.Tensor, torch.nn.Parameter)

#: For each device, the copied values.
Sample = list[Union[torch.Tensor, bytes]]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) in _PLAIN or not is_sharded(tensor) else private.local_tensor(tensor)


def _is_readable(tensor: torch.Tensor) -> bool:
    dense = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_quantized
    return dense and tensor.numel() > 0 and not tensor.is_meta


def by_shard(tensors: Iterable[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
    """Group this rank's parts of the tensors by the names of their shards. A whole tensor's name is empty."""
    found: dict[str, list[torch.Tensor]] = {}
    for tensor in map(torch.Tensor.detach, tensors):
        found.setdefault(_shard_name(tensor) if is_sharded(tensor) else "", []).append(_local(tensor))
    return found


def _shard_name(tensor: Any) -> str:
    """Return a name that is the same on all ranks that hold the same part of a DTensor."""
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements)
    return ",".join(str(index) for index, placement in places if not placement.is_replicate())


class Sampler:
    """Copies a few values from the middle of each tensor, with one call into torch for each GPU and none on a CPU."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if _is_readable(_local(tensor))]
        self._sharded = any(map(is_sharded, self._tensors))
        self._addresses: list[int] = []
        self._views: dict[torch.device, list[torch.Tensor]] = {}
        #: The memory of the views that are on the CPU, which those keep alive.
        self._windows: list[memoryview] = []

    def take(self) -> Sample:
        tensors = list(map(_local, self._tensors)) if self._sharded else self._tensors
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses != self._addresses:  # as after `parameter.data = ...`
            self._addresses = addresses
            self._make_views(tensor for tensor, address in zip(tensors, addresses) if address)
        return [
            b"".join(self._windows) if device == _CPU else torch.cat(views) for device, views in self._views.items()
        ]

    def _make_views(self, tensors: Iterable[torch.Tensor]) -> None:
        self._views = {}
        for tensor in tensors:
            in_memory_order = tensor.detach().permute(memory_order(tensor.stride()))
            if in_memory_order.is_contiguous():
                start = max(0, (tensor.numel() - _SAMPLED) // 2)
                values = in_memory_order.view(-1)[start : start + _SAMPLED]
                self._views.setdefault(tensor.device, []).append(values.view(torch.uint8))
        self._windows = [memory.window(view.data_ptr(), len(view)) for view in self._views.get(_CPU, ())]


def count_non_finite(parameters: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor] = ()) -> int:
    """The values that are NaN, and those of parameters that are infinite. A buffer may well be a mask or a bound."""
    count = 0
    for tensor, suspect in _suspects([*parameters, *buffers]):
        is_parameter = any(tensor is one for one in parameters)
        count += int((~suspect.isfinite() if is_parameter else suspect.isnan()).sum())
    return count


def _suspects(tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Those whose sum is not finite, each with its local values. A sum needs no memory, and one wait for a device."""
    by_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for tensor in tensors:
        local = _local(tensor).detach()
        if _is_readable(local) and (local.is_floating_point() or local.is_complex()) and local.element_size() > 1:
            by_device.setdefault(local.device, []).append((tensor, local))
    found = []
    for pairs in by_device.values():
        finite = torch.stack([local.sum() for _, local in pairs]).isfinite().tolist()
        found += [pair for pair, is_finite in zip(pairs, finite) if not is_finite]
    return found
