"""Fingerprints of torch's tensors. Those on a GPU are computed there, and read back without waiting."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
import xxhash

from dist_repro.process import memory
from dist_repro.torch import private
from dist_repro.torch.state.tensors import is_sharded, raw_bytes
from dist_repro.trace.fingerprints import Part, Pending

#: On a device, a tensor's 64-bit words are added up in this many columns. Only a change that cancels in each
#: is missed.
_COLUMNS = 256


class _Transfer:
    """Small integer vectors that leave a device in one copy, which the host does not wait for."""

    def __init__(self) -> None:
        self.vectors: list[torch.Tensor] = []
        self.length = 0
        self.host: torch.Tensor | None = None
        self._event: Any = None

    def send(self) -> None:
        if self.host is None:
            joined = torch.cat(self.vectors)
            self.vectors, self.host = [], joined.to("cpu", non_blocking=True)
            if joined.is_cuda:
                self._event = torch.cuda.current_stream(joined.device).record_event()

    def arrived(self) -> bool:
        self.send()
        return self._event is None or bool(self._event.query())

    def contents(self) -> torch.Tensor:
        self.send()
        if self._event is not None:
            self._event.synchronize()
        assert self.host is not None
        return self.host


_loading: dict[torch.device, _Transfer] = {}


class _FromDevice:
    def __init__(self, vector: torch.Tensor, read: Callable[[torch.Tensor], Any]) -> None:
        transfer = _loading.get(vector.device)
        if transfer is None or transfer.host is not None:
            transfer = _loading[vector.device] = _Transfer()
        self._transfer, self._read = transfer, read
        self._place = slice(transfer.length, transfer.length + len(vector))
        transfer.vectors.append(vector)
        transfer.length += len(vector)

    def ready(self) -> bool:
        return self._transfer.arrived()

    def result(self) -> Any:
        return self._read(self._transfer.contents()[self._place])


def _digest(vector: torch.Tensor) -> bytes:
    return xxhash.xxh3_64_digest(raw_bytes(vector))


def on_device(tensor: torch.Tensor) -> Pending:
    """Integer sums wrap around and do not depend on their order, so any kernel gives the same."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = data.view(torch.int64)
    return _FromDevice(words.view(-1, math.gcd(len(words), _COLUMNS)).sum(0), _digest)


def readable(value: torch.Tensor) -> torch.Tensor | None:
    """The values that this process has. None for a kind of tensor whose memory cannot be read."""
    tensor = value.detach()
    if type(tensor) is not torch.Tensor:
        tensor = private.local_tensor(tensor) if is_sharded(tensor) else tensor
        if hasattr(tensor, "__tensor_flatten__"):
            return None
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.is_sparse:
        return tensor.coalesce().values()
    unreadable = tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return None if unreadable or private.is_functorch_wrapped(tensor) else tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are the bytes at its address on the host."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not private.is_functorch_wrapped(tensor)
        and tensor.is_contiguous()
        and tensor.numel() > 0
    )


def _capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def part(value: Any) -> Part | None:
    if not isinstance(value, torch.Tensor):
        return None
    if _is_plain(value) and (address := value.data_ptr()):  # the usual case, without eight calls into torch
        return xxhash.xxh3_64_digest(memory.window(address, value.nbytes))
    tensor = readable(value)
    if tensor is None or not tensor.numel() or _capturing(tensor):
        return b"tensor"
    return on_device(tensor) if tensor.is_cuda else _digest(tensor)


def scalar(value: Any) -> bool | int | float | Pending | None:
    tensor = readable(value) if isinstance(value, torch.Tensor) else None
    if tensor is None or tensor.numel() != 1 or tensor.is_complex() or _capturing(tensor):
        return None
    return late_scalar(tensor) if tensor.is_cuda else tensor.item()


def late_scalar(tensor: torch.Tensor) -> Pending:
    dtype = torch.float64 if tensor.is_floating_point() else torch.int64
    return _FromDevice(tensor.reshape(1).to(dtype, copy=True).view(torch.int64), lambda word: word.view(dtype).item())
