"""What takes another path on a GPU. Tests send the CPU down those paths by replacing these functions."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist


def is_gpu(tensor: torch.Tensor) -> bool:
    """Whether reading it would make the host wait, and each operation on it costs a kernel launch."""
    return tensor.is_cuda


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def backends(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """A group's backend for each type of device. `get_backend` gives only what the script asked for, if anything."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {kind: backend for kind, _, backend in pairs}


def carried_directly(group: dist.ProcessGroup | None = None) -> set[str]:
    """The types of accelerator whose tensors a group can send. gloo sends them only through the host."""
    return {kind for kind, backend in backends(group).items() if kind != "cpu" and backend != "gloo"}


def current_stream(device: torch.device) -> Any:
    """The device's current CUDA stream. None on a device without streams."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@functools.cache
def side_stream(device: torch.device) -> Any:
    """A stream of high priority for reductions, whose kernels other ranks are waiting for."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
