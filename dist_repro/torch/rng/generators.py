"""torch's global generators.

As with `torch.manual_seed`, accelerators take the seed that the CPU generator reports. So the CPU state
also tells which seed an accelerator that has not started yet is waiting for.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from dist_repro.process import memory
from dist_repro.rng.generator_types import Kind, from_text, to_text
from dist_repro.rng.global_generators import Devices
from dist_repro.torch.rng import accelerators, cpu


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
        rekey=cpu.rekey,
        get=lambda generator: generator.get_state(),
        set=lambda generator, state: generator.set_state(state),
        pack=_pack,
        unpack=_unpack,
    ),
)


def _covered(devices: Devices) -> list[accelerators.Accelerator]:
    return [] if devices == [] else accelerators.present()


def reset() -> None:
    """Nothing outlives `rekey`."""


def rekey(key: bytes, devices: Devices) -> None:
    cpu.rekey(torch.default_generator, key)
    for accelerator in _covered(devices):
        accelerator.seed(torch.default_generator.initial_seed(), devices)


class _Snapshot(NamedTuple):
    host: torch.Tensor
    devices: Devices
    #: For each backend, its generators with their states, or None if it had not started.
    accelerators: list[list[tuple[Any, torch.Tensor]] | None]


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
    states = {accelerator.name: accelerator.own_state() for accelerator in accelerators.present()}
    states["cpu"] = torch.default_generator.get_state()
    return {name: _pack(state) for name, state in states.items() if state is not None}


def load(exported: dict[str, str]) -> None:
    torch.default_generator.set_state(_unpack(exported["cpu"]))
    for accelerator in accelerators.present():
        if accelerator.name in exported:
            accelerator.load(_unpack(exported[accelerator.name]))
        else:
            accelerator.seed(torch.default_generator.initial_seed())
