"""Groups parameters into flat buffers for sending."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

_SMALLEST, _LARGEST = 4 << 20, 25 << 20
#: Scratch memory is a few buckets, so a model is cut into at least about this many.
_PARTS = 8


class Bucket:
    def __init__(self, indices: list[int], parameters: list[torch.Tensor]) -> None:
        self.indices = indices
        self._parameters = parameters
        self._sizes = [parameter.numel() for parameter in parameters]

    @functools.cached_property
    def flat(self) -> torch.Tensor:
        """The buffer. It is made on first use, so that a single process never pays for it."""
        return self._parameters[0].new_zeros(sum(self._sizes))

    @functools.cached_property
    def views(self) -> list[torch.Tensor]:
        return self.shape(self.flat)

    def shape(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [part.view(parameter.shape) for part, parameter in zip(flat.split(self._sizes), self._parameters)]


def group(parameters: Sequence[torch.Tensor]) -> list[Bucket]:
    """Make the buckets. The last parameters come first, which is about the order of a backward pass."""
    sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
    limit = min(_LARGEST, max(_SMALLEST, sum(sizes) // _PARTS))
    groups: list[list[int]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for index in reversed(range(len(parameters))):
        kind = parameters[index].dtype, parameters[index].device
        indices, size = filling.get(kind, ([], 0))
        if not indices or size + sizes[index] > limit:
            indices, size = [], 0
            groups.append(indices)
        indices.append(index)
        filling[kind] = indices, size + sizes[index]
    return [Bucket(indices, [parameters[index] for index in indices]) for indices in groups]
