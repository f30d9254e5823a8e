"""Gives every process what each has found in its turns, and turns one process's error into an error on all."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dist_repro.errors import ReproError
from dist_repro.startup.initialization import cluster

_FAILED, REHEARSE = "failed", "rehearse"


class Rehearse(BaseException):
    """Ends the first turn on every process, because a collective call in it needs ranks that have had no turn yet."""


def _tensor(data: bytes, dtype: torch.dtype, shape: torch.Size, device_type: str) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(shape).to(device_type)


class _Pickler(pickle.Pickler):
    """Sends a tensor's values without its graph, to the receiver's own device."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return NotImplemented
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().reshape(-1))
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, value.shape, value.device.type)


def packed(value: object) -> bytes:
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.fast = True  # so that equal values give equal bytes
    pickler.dump(value)
    return buffer.getvalue()


class Exchange:
    def __init__(self) -> None:
        self._all_know = False

    def _share(self, subject: str, value: object) -> list[tuple[str, Any]]:
        transport, own = cluster().transport, packed((subject, value))
        self._all_know = True  # a lost connection cannot be reported over it
        parts = transport.gather(own)
        joined = transport.broadcast(pickle.dumps(list(map(bytes, parts))) if transport.rank == 0 else b"", 0)
        return list(map(pickle.loads, pickle.loads(joined)))

    def merged(self, subject: str, by_rank: dict[int, Any]) -> dict[int, Any]:
        """Collective: all processes' values, in the order of their keys."""
        found = self._share(subject, by_rank)
        for process, (theirs, value) in enumerate(found):
            if theirs == _FAILED:
                raise ReproError(f"A turn on process {process} has failed with {value}. See that process's log.")
        subjects = sorted({theirs for theirs, _ in found})
        if len(subjects) > 1 and REHEARSE not in subjects:
            raise ReproError(
                f"The virtual ranks are out of step: some are at {subjects[0]}, and others at {subjects[1]}. Make the "
                "same collective calls on every rank."
            )
        self._all_know = False
        if REHEARSE in subjects:
            raise Rehearse
        return dict(sorted((pair for _, theirs in found for pair in theirs.items()), key=lambda pair: pair[0]))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """For code that ends in an exchange. If it raises before that, the others get the error in its place."""
        self._all_know = False
        try:
            yield
        except Exception as error:
            if not self._all_know:
                self._share(_FAILED, f"{type(error).__name__}: {error}")
            raise
