"""Fingerprints of torch's tensors. Those on a GPU are computed there, and read back without waiting."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Callable, Generic, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from dist_repro.process import memory
from dist_repro.torch import checksums, devices, private
from dist_repro.torch.state.tensors import is_sharded, raw_bytes
from dist_repro.trace.fingerprints import Part, Pending

T = TypeVar("T")

_UNREAD = b"tensor"


class _Transfer:
    """Small integer vectors that leave a device in one copy, which the host does not wait for."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        #: The one that computes them, which may no longer be current when they are sent.
        self._stream = stream
        self.vectors: list[torch.Tensor] = []
        self.length = 0
        self.host: torch.Tensor | None = None
        self._event: torch.Event | None = None

    def send(self) -> None:
        if self.host is None:
            with torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
                self.vectors, self.host = [], torch.cat(self.vectors).to("cpu", non_blocking=True)
            self._event = self._stream.record_event() if self._stream is not None else None

    def arrived(self) -> bool:
        self.send()
        if self._event is not None and self._event.query():
            self._event = None
        return self._event is None

    @functools.cached_property
    def contents(self) -> NDArray[np.int64]:
        if not self.arrived() and self._event is not None:
            self._event.synchronize()
        assert self.host is not None
        return self.host.numpy()


_loading: dict[tuple[torch.device, torch.cuda.Stream | None], _Transfer] = {}


class _FromDevice(Generic[T]):
    def __init__(self, vector: torch.Tensor, read: Callable[[NDArray[np.int64]], T]) -> None:
        stream = devices.current_stream(vector.device)
        transfer = _loading.get((vector.device, stream))
        if transfer is None or transfer.host is not None:
            transfer = _loading[vector.device, stream] = _Transfer(stream)
        self._transfer, self._read = transfer, read
        self._place = slice(transfer.length, transfer.length + len(vector))
        transfer.vectors.append(vector)
        transfer.length += len(vector)

    def ready(self) -> bool:
        return self._transfer.arrived()

    def result(self) -> T:
        return self._read(self._transfer.contents[self._place])


def on_device(tensor: torch.Tensor) -> Pending:
    return _FromDevice(checksums.column_sums(tensor), functools.partial(checksums.digest, size=tensor.nbytes))


def _digests(sums: NDArray[np.int64], sizes: Sequence[int]) -> list[bytes]:
    return list(map(checksums.digest, sums.reshape(len(sizes), -1), sizes))


class Group:
    """Tensors on a GPU that are fingerprinted together, in a few launches. They must not change until `close`."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._batches: list[tuple[list[int], _FromDevice[list[bytes]]]] = []
        self._ready = False
        self.nbytes = 0

    def add(self, tensor: torch.Tensor) -> Pending:
        self._tensors.append(tensor)
        self.nbytes += tensor.nbytes
        return _Member(self, len(self._tensors) - 1)

    @torch.no_grad()
    def close(self) -> None:
        tensors, self._tensors = self._tensors, []
        if tensors and not devices.is_capturing(tensors[0]):
            for places, sums in checksums.many_column_sums(tensors):
                read = functools.partial(_digests, sizes=[tensors[place].nbytes for place in places])
                self._batches.append((places, _FromDevice(sums, read)))

    def ready(self) -> bool:
        self._ready = self._ready or all([batch.ready() for _, batch in self._batches])  # noqa: C419
        return self._ready

    @functools.cached_property
    def digests(self) -> dict[int, bytes]:
        return {place: one for places, batch in self._batches for place, one in zip(places, batch.result())}


class _Member:
    def __init__(self, group: Group, place: int) -> None:
        self._group, self._place = group, place

    def ready(self) -> bool:
        return self._group.ready()

    def result(self) -> bytes:
        return self._group.digests.get(self._place, _UNREAD)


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


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has values, and they are in its own memory as they are."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not private.is_functorch_wrapped(tensor)
        and tensor.numel() > 0
    )


def _of_memory(tensor: torch.Tensor) -> bytes | None:
    """Of a plain tensor on the host, if it is contiguous. It saves eight calls into torch."""
    if tensor.is_contiguous() and (address := tensor.data_ptr()):
        return xxhash.xxh3_64_digest(memory.window(address, tensor.nbytes))
    return None


def part(value: object) -> Part | None:
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_cpu and not devices.is_gpu(value) and is_plain(value) and (found := _of_memory(value)):
        return found
    tensor = readable(value)
    if tensor is None or not tensor.numel() or devices.is_capturing(tensor):
        return _UNREAD
    if not devices.is_gpu(tensor):
        return xxhash.xxh3_64_digest(raw_bytes(tensor))
    # A transfer cannot leave its process: sending it to another would free the memory that its result is read from.
    return on_device(tensor) if torch.utils.data.get_worker_info() is None else bytes(on_device(tensor).result())


def of_gradients(gradients: Iterable[torch.Tensor]) -> list[Part]:
    """The `part` of each. The gradient of a plain parameter on the host needs few of its checks."""
    return [(one.is_cpu and not one.is_sparse and _of_memory(one)) or part(one) or _UNREAD for one in gradients]


def scalar(value: object) -> bool | int | float | Pending | None:
    tensor = readable(value) if isinstance(value, torch.Tensor) else None
    if tensor is None or tensor.numel() != 1 or tensor.is_complex() or devices.is_capturing(tensor):
        return None
    return late_scalar(tensor) if devices.is_gpu(tensor) else tensor.item()


def late_scalar(tensor: torch.Tensor) -> Pending:
    dtype, name = (torch.float64, "float64") if tensor.is_floating_point() else (torch.int64, "int64")
    return _FromDevice(tensor.reshape(1).to(dtype, copy=True).view(torch.int64), lambda word: word.view(name).item())
