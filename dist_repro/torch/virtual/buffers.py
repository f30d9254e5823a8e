"""DDP's rule for model buffers: every rank starts from rank 0's, and only rank 0's changes last."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from dist_repro.torch import foreach, private

_PIECE = 16 << 20


def _pieces(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Groups that go to or from a device in one copy. Wide types come first, which keeps all of them aligned."""
    ordered = sorted((one.data for one in tensors if one.numel()), key=lambda one: -one.element_size())
    for _, alike in itertools.groupby(ordered, key=lambda one: (one.dtype, one.device)):
        piece: list[torch.Tensor] = []
        size = 0
        for tensor in alike:
            if piece and size + tensor.nbytes > _PIECE:
                yield piece
                piece, size = [], 0
            piece.append(tensor)
            size += tensor.nbytes
        yield piece


def _places(data: torch.Tensor, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    pieces = list(_pieces(tensors))
    for place, piece in zip(data.split([sum(tensor.nbytes for tensor in piece) for piece in pieces]), pieces):
        yield place.view(piece[0].dtype), piece


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their bytes, on the host."""
    data = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device="cpu")
    for place, piece in _places(data, tensors):
        place.copy_(torch.cat([tensor.reshape(-1) for tensor in piece]) if len(piece) > 1 else piece[0].reshape(-1))
    return data


def unpack(data: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    for place, piece in _places(data, tensors):
        parts = place.to(piece[0].device).split([tensor.numel() for tensor in piece])
        foreach.copy((tensor, part.view(tensor.shape)) for tensor, part in zip(piece, parts))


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
        """Put the buffers back as they were at the loop's start. Call it before each turn but the first."""
        if self._first is None:
            self._first = [buffer.detach().clone() for buffer in self.tensors]
        self._write(self._start)

    def start_over(self) -> None:
        """As `rewind`, for a turn whose changes do not count."""
        self.settle()
        self._write(self._start)

    def keep_first(self) -> None:
        self._write(self._first or [])

    def _write(self, values: Sequence[torch.Tensor]) -> None:
        # Through .data, so that a graph kept for a later loop does not count it as a change.
        foreach.copy((buffer.data, value) for buffer, value in zip(self.tensors, values))
