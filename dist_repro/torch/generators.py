"""torch's generators, on the CPU and on CUDA, XPU and MPS.

As with `torch.manual_seed`, accelerators take the seed that the CPU generator reports. So the CPU state
also tells which seed an accelerator that has not started yet is waiting for.

CUDA is started only to restore a state that was saved from it, and no context is made on another device. A checkpoint
holds the generator of the one device that the rank draws on. Each step seeds the device again, which also resets
cuDNN's hidden state for RNN dropout. Saving the RNG state would miss that.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from dist_repro.errors import ReproError
from dist_repro.process import memory
from dist_repro.rng import keys
from dist_repro.rng.generator_types import Kind, from_text, to_text
from dist_repro.rng.global_generators import Devices
from dist_repro.torch import private

_WORDS = 624
_WORD = np.dtype("<u4")
#: In 64-bit units: the seed, two of counters, then one for each word.
_FIRST_WORD = 3


class _Form:
    """A freshly seeded state of the CPU's generator, which is filled in again for each key.

    `manual_seed` uses only 32 bits on the CPU, where a million streams would collide about 116 times. So the
    Mersenne Twister's 624 words are filled directly.
    """

    def __init__(self, state: torch.Tensor) -> None:
        self._state = state
        self._numbers = state.numpy().view(np.uint64)
        self.words = self._numbers[_FIRST_WORD : _FIRST_WORD + _WORDS]
        self._digest = bytearray(4 * _WORDS)
        self._narrow_words = np.frombuffer(self._digest, _WORD)

    def filled(self, key: bytes) -> torch.Tensor:
        self._numbers[0] = keys.integer(key, 63)
        self._digest[:] = hashlib.shake_128(key).digest(4 * _WORDS)
        self.words[...] = self._narrow_words
        return self._state


@functools.cache
def _form() -> _Form:
    """The state's layout is private to torch, so it is checked against NumPy's twister."""
    probe = torch.Generator().manual_seed(0)
    if len(state := probe.get_state()) == 5056:
        form = _Form(state)
        probe.set_state(form.filled(bytes(32)))
        reference = np.random.MT19937(0)
        reference.state = {"bit_generator": "MT19937", "state": {"key": form.words.astype(np.uint32), "pos": _WORDS}}
        drawn = torch.rand(_WORDS, generator=probe, dtype=torch.float32, device="cpu").numpy() * 2**24
        if np.array_equal(drawn, reference.random_raw(_WORDS) % 2**24):
            return form
    raise ReproError(
        f"torch {torch.__version__} lays out its CPU generator in a way that dist_repro does not know. "
        "Upgrade dist_repro, or use an earlier torch."
    )


def rekey_generator(generator: torch.Generator, key: bytes) -> None:
    if generator is torch.default_generator or generator.device.type == "cpu":
        generator.set_state(_form().filled(key))
    else:
        generator.manual_seed(keys.integer(key, 63))


class Accelerator:
    """A backend that starts lazily, as CUDA and XPU do. Only `load` starts it.

    Generator objects live on the host, so once a backend has started, using them wakes no device.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._module = getattr(torch, name)

    def started(self) -> bool:
        """False in a child forked after the start, where the backend is unusable."""
        return bool(self._module.is_initialized())

    def generators(self, devices: Devices = None) -> dict[int, torch.Generator]:
        """By device index. Empty before the start."""
        if not self.started():
            return {}
        everything = dict(enumerate(self._module.default_generators))
        if devices is None:
            return everything
        return {index: everything[index] for index in self._indices(devices) if index in everything}

    def _indices(self, devices: Sequence[int | str | torch.device]) -> Iterator[int]:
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
        return next((state for state in states if bool(state[8:].any())), states[0])

    def load(self, state: torch.Tensor) -> None:
        # Before the start a state is only queued, and a queued seed would overrule it.
        self._module.init()
        for generator in self.generators().values():
            generator.set_state(state)


class _Mps(Accelerator):
    """One generator, and no lazy start."""

    def started(self) -> bool:
        return private.mps_is_usable()

    def generators(self, devices: Devices = None) -> dict[int, torch.Generator]:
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
def accelerators() -> list[Accelerator]:
    """The backends that have a device. Counting devices, unlike `is_available`, leaves fork usable."""
    found = [
        Accelerator(name) for name in ("cuda", "xpu") if hasattr(torch, name) and getattr(torch, name).device_count()
    ]
    return [*found, _Mps("mps")] if torch.backends.mps.is_available() else found


def _pack(state: torch.Tensor) -> str:
    return to_text(state.numpy().tobytes())


def _unpack(text: str) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(from_text(text), np.uint8).copy())


#: This much of the CPU state holds the seed, the counters and two words, which change with all others.
_POSITION = 40

NAME = "torch"
KINDS = (
    Kind(
        "torch.Generator",
        torch.Generator,
        rekey=rekey_generator,
        get=lambda generator: generator.get_state(),
        set=lambda generator, state: generator.set_state(state),
        pack=_pack,
        unpack=_unpack,
    ),
)


def _covered(devices: Devices) -> list[Accelerator]:
    return [] if devices == [] else accelerators()


def reset() -> None:
    """Nothing outlives `rekey`."""


def rekey(key: bytes, devices: Devices) -> None:
    rekey_generator(torch.default_generator, key)
    for accelerator in _covered(devices):
        accelerator.seed(torch.default_generator.initial_seed(), devices)


class _Snapshot(NamedTuple):
    host: torch.Tensor
    devices: Devices
    #: For each backend, its generators with their states, or None if it had not started.
    accelerators: list[list[tuple[torch.Generator, torch.Tensor]] | None]


def capture(devices: Devices) -> _Snapshot:
    states = [
        [(generator, generator.get_state()) for generator in accelerator.generators(devices).values()]
        if accelerator.started()
        else None
        for accelerator in _covered(devices)
    ]
    return _Snapshot(torch.default_generator.get_state(), devices, states)


def restore(snapshot: _Snapshot) -> None:
    torch.default_generator.set_state(snapshot.host)
    for accelerator, states in zip(_covered(snapshot.devices), snapshot.accelerators):
        if states is None:
            accelerator.seed(torch.default_generator.initial_seed(), snapshot.devices)
        for generator, state in states or ():
            generator.set_state(state)


def position(devices: Devices) -> bytes:
    host = torch.default_generator.get_state()
    found = memory.window(host.data_ptr(), _POSITION).tobytes()
    for accelerator in _covered(devices):
        # A device that has not drawn counts as one that has not started.
        if (state := accelerator.own_state()) is not None and bool(state[8:].any()):
            found += state.numpy().tobytes()
    return found


def export() -> dict[str, str]:
    states = {accelerator.name: accelerator.own_state() for accelerator in accelerators()}
    states["cpu"] = torch.default_generator.get_state()
    return {name: _pack(state) for name, state in states.items() if state is not None}


def load(exported: dict[str, str]) -> None:
    torch.default_generator.set_state(_unpack(exported["cpu"]))
    for accelerator in accelerators():
        if accelerator.name in exported:
            accelerator.load(_unpack(exported[accelerator.name]))
        else:
            accelerator.seed(torch.default_generator.initial_seed())
