"""The default generators of CUDA, XPU and MPS, handled without starting any of them.

Generator objects live on the host, so once a backend has started, using them wakes no device.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from dist_repro.errors import ReproError
from dist_repro.rng.global_generators import Devices
from dist_repro.torch import private


class Accelerator:
    """A backend that starts lazily, as CUDA and XPU do."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._module = getattr(torch, name)

    def started(self) -> bool:
        """False in a child forked after the start, where the backend is unusable."""
        return bool(self._module.is_initialized())

    def generators(self, devices: Devices = None) -> dict[int, Any]:
        """By device index. Empty before the start."""
        if not self.started():
            return {}
        everything = dict(enumerate(self._module.default_generators))
        if devices is None:
            return everything
        return {index: everything[index] for index in self._indices(devices) if index in everything}

    def _indices(self, devices: Any) -> Iterator[int]:
        for device in devices:
            if isinstance(device, int):
                yield device
            elif (parsed := torch.device(device)).type == self.name:
                yield self._module.current_device() if parsed.index is None else parsed.index

    def seed(self, seed: int, devices: Devices = None) -> None:
        """All devices get it: a rank's stream must not depend on which device it was given, or on
        whether `set_device` has been called yet."""
        if not self.started():
            self._module.manual_seed_all(seed)  # queued until the start
            return
        if self.name == "cuda" and self._module.is_current_stream_capturing():
            raise ReproError(
                "Generators cannot be keyed while a CUDA graph is being captured. Capture inside a step or "
                "before the loop, with no run.step() or shared() in the captured code."
            )
        for generator in self.generators(devices).values():
            generator.manual_seed(seed)

    def own_state(self) -> torch.Tensor | None:
        """The state of the device that this rank draws on: the current one, unless only another has drawn."""
        generators = self.generators()
        if not generators:
            return None
        current = generators[self._module.current_device()]
        states = [generator.get_state() for generator in (current, *generators.values())]
        # A Philox state is the seed, then the offset that drawing advances.
        return next((state for state in states if bool(state[8:].any())), states[0])  # type: ignore[no-any-return]

    def load(self, state: torch.Tensor) -> None:
        # Before the start a state is only queued, and a queued seed would overrule it.
        self._module.init()
        for generator in self.generators().values():
            generator.set_state(state)


class _Mps(Accelerator):
    """One generator, and no lazy start."""

    def started(self) -> bool:
        return private.mps_is_usable()

    def generators(self, devices: Devices = None) -> dict[int, Any]:
        wanted = devices is None or any(str(device).startswith(("mps", "0")) for device in devices)
        return {0: private.mps_generator()} if wanted and self.started() else {}

    def seed(self, seed: int, devices: Devices = None) -> None:
        for generator in self.generators(devices).values():
            generator.manual_seed(seed)

    def own_state(self) -> torch.Tensor | None:
        return next((generator.get_state() for generator in self.generators().values()), None)

    def load(self, state: torch.Tensor) -> None:
        self._module.set_rng_state(state)


@functools.cache
def present() -> list[Accelerator]:
    """The backends that have a device. Counting devices, unlike `is_available`, leaves fork usable."""
    found = [
        Accelerator(name) for name in ("cuda", "xpu") if hasattr(torch, name) and getattr(torch, name).device_count()
    ]
    return [*found, _Mps("mps")] if torch.backends.mps.is_available() else found
