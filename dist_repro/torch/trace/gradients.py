"""Fingerprints the gradients of a backward pass, before anything reduces them.

A hook runs for every parameter in every step, amid work that has emptied the processor's caches. So where it can, it
only notes the gradient, and all are fingerprinted together as the pass ends.
"""

from __future__ import annotations

import threading
from typing import Callable

import torch

from dist_repro.torch import devices, private
from dist_repro.torch.trace.tensor_fingerprints import Group, is_plain, of_memory, part
from dist_repro.trace.fingerprints import Fingerprint, Part
from dist_repro.trace.recorder import Recorder

#: On the host, a gradient of so many bytes is best read at once, while it is still in the cache.
_LARGE = 64 << 10

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", bool)


class Gradients:
    """Its hooks keep it alive, so it refers to no model, and to a recorder only during a step."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        #: The gradients that are read as a backward pass ends, and the passes that will see to it.
        self._group, self._on_host, self._passes = Group(), list[tuple[int, torch.Tensor]](), set[int]()
        self._lock = threading.Lock()  # each GPU has its own thread in a backward pass

    def hook(self, parameter: torch.Tensor, index: int, name: str, *, can_wait: bool) -> Callable[[torch.Tensor], None]:
        """`can_wait` says that nothing changes this parameter's gradient before the backward pass ends."""

        def at_once(parameter: torch.Tensor) -> None:
            if is_compiling() or (recorder := self.recorder) is None or (gradient := parameter.grad) is None:
                return
            waits = can_wait and devices.is_gpu(gradient) and self._expect_end_of_backward()
            # A view may lie in a bucket that is about to be reduced in place.
            if waits and is_plain(gradient) and not private.is_view(gradient):
                with self._lock:
                    found: Part | None = self._group.add(gradient)
            else:
                found = part(gradient)
            if found is not None:
                recorder.add_gradients([(index, found)])
                if recorder.detailed:
                    recorder.add("backward", name, Fingerprint([found]))

        def later(parameter: torch.Tensor) -> None:
            if is_compiling() or (recorder := self.recorder) is None:
                return
            gradient = parameter.grad
            if (
                type(gradient) is torch.Tensor
                and gradient.is_cpu
                and not (gradient.is_sparse or private.is_view(gradient))
                and not recorder.detailed  # which records the order too
                and (private.backward_id() in self._passes or self._expect_end_of_backward())
            ):
                self._on_host.append((index, gradient))
            else:
                at_once(parameter)

        return later if can_wait and _is_small_on_host(parameter) else at_once

    def end(self) -> None:
        if self._passes:
            self._read_waiting()  # of a backward pass that raised
        self.recorder = None

    def _expect_end_of_backward(self) -> bool:
        """DDP puts the means in place as the innermost pass ends, in a callback that it queues later than this."""
        if (backward := private.backward_id()) != -1 and backward not in self._passes:
            self._passes.add(backward)
            private.after_backward(self._read_waiting)
        return backward != -1

    def _read_waiting(self) -> None:
        with self._lock:
            group, on_host = self._group, self._on_host
            self._group, self._on_host, self._passes = Group(), [], set()
        group.close()
        if on_host and (recorder := self.recorder) is not None:
            recorder.add_gradients([(index, found) for index, one in on_host if (found := of_memory(one) or part(one))])


def _is_small_on_host(parameter: torch.Tensor) -> bool:
    values = parameter.detach()
    on_host = values.is_cpu and not devices.is_gpu(values)
    return on_host and is_plain(values) and values.is_floating_point() and values.nbytes < _LARGE
