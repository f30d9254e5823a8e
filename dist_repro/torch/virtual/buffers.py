"""DDP's rule for model buffers: every rank starts from rank 0's, and only rank 0's changes last."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from dist_repro.torch import private
from dist_repro.torch.state.tensors import raw_bytes


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(map(raw_bytes, tensors)), np.uint8))


def unpack(data: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    for tensor, part in zip(tensors, data.split([t.numel() * t.element_size() for t in tensors])):
        if tensor.numel():
            tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))


class Buffers:
    """The persistent buffers during one loop. The others are caches, which no checkpoint holds either."""

    def __init__(self, modules: Sequence[torch.nn.Module], *, several: bool) -> None:
        self._slots = [
            (private.buffer_table(module), name, buffer)
            for module in modules
            for name, buffer in private.persistent_buffers(module).items()
        ]
        self.tensors = [buffer for _, _, buffer in self._slots]
        self._start = [buffer.detach().clone() for buffer in self.tensors] if several else []
        self._first: list[torch.Tensor] | None = None

    def settle(self) -> bool:
        """After a rank's turn: move the values of reassigned buffers into the old tensors, if they fit."""
        for holder, name, buffer in self._slots:
            now = holder[name]
            if now is not buffer:
                if now is None or (now.shape, now.dtype) != (buffer.shape, buffer.dtype):
                    return False
                buffer.data.copy_(now.detach())
                holder[name] = buffer
        return True

    def rewind(self) -> None:
        """Before each turn but the first."""
        if self._first is None:
            self._first = [buffer.detach().clone() for buffer in self.tensors]
        self._write(self._start)

    def keep_first(self) -> None:
        self._write(self._first or [])

    def _write(self, values: Sequence[torch.Tensor]) -> None:
        # Through .data, so that a graph kept for a later loop does not count it as a change.
        for buffer, value in zip(self.tensors, values):
            buffer.data.copy_(value)
