"""The global generators of all imported libraries, keyed and captured as one."""

from __future__ import annotations

import random
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional, Protocol

import numpy as np

from dist_repro import frameworks
from dist_repro.rng import kinds, numpy_global, python_global
from dist_repro.rng.keys import key
from dist_repro.rng.kinds import Kind

#: Which accelerators to cover. None is all of them, and an empty list none.
Devices = Optional[list[Any]]
#: This very list stands for only what is safe in a forked loader worker.
HOST: Devices = []


class Library(Protocol):
    """One library's global generators."""

    NAME: str
    #: The types of generator that users can make for themselves.
    KINDS: Sequence[Kind]

    def reset(self) -> None:
        """Forget what belongs to the job of an earlier `init`."""

    def rekey(self, key: bytes, devices: Devices) -> None: ...

    def capture(self, devices: Devices) -> Any:
        """A snapshot for `restore` in this process. It must not start a device."""

    def restore(self, snapshot: Any) -> None: ...

    def position(self, devices: Devices) -> bytes:
        """Bytes that change with every draw, quick to get. It must not start or wait for a device."""

    def export(self) -> Any:
        """The state as JSON values, for `load` in another process."""

    def load(self, exported: Any) -> None: ...


class _ModuleLibrary:
    """`random` and `numpy.random`, whose functions are the methods of one hidden generator."""

    def __init__(self, name: str, module: Any, kind: Kind, *others: Kind) -> None:
        self.NAME = name
        self.KINDS: Sequence[Kind] = (kind, *others)
        self._module = module
        self._kind = kind

    def reset(self) -> None:
        """Nothing outlives `rekey`."""

    def rekey(self, key: bytes, devices: Devices) -> None:
        self._kind.rekey(self._module, key)

    def capture(self, devices: Devices) -> Any:
        return self._kind.get(self._module)

    def restore(self, snapshot: Any) -> None:
        self._kind.set(self._module, snapshot)

    def export(self) -> Any:
        return self._kind.pack(self.capture(None))

    def load(self, exported: Any) -> None:
        self.restore(self._kind.unpack(exported))


class _NumPy(_ModuleLibrary):
    def rekey(self, key: bytes, devices: Devices) -> None:
        numpy_global.rekey(key)

    def position(self, devices: Devices) -> bytes:
        return numpy_global.position()


class _Python(_ModuleLibrary):
    def position(self, devices: Devices) -> bytes:
        return python_global.position()


_ALWAYS: list[Library] = [
    _NumPy("numpy", np.random, kinds.NUMPY_LEGACY, kinds.NUMPY),
    _Python("python", random, kinds.PYTHON),
]

#: The stream keyed last. A framework that is imported later joins it.
_stream: bytes | None = None


def libraries() -> list[Library]:
    # Python comes last, because frameworks draw from it when they set up their own generators.
    return frameworks.parts("generators") + _ALWAYS


def all_kinds() -> list[Kind]:
    return [kind for library in libraries() for kind in library.KINDS]


def kind_of(value: Any) -> Kind | None:
    if isinstance(value, random.SystemRandom):  # a subclass of Random that has no state
        return None
    return next((kind for kind in all_kinds() if isinstance(value, kind.type)), None)


def reset() -> None:
    for library in libraries():
        library.reset()


def rekey(stream: bytes, devices: Devices = None) -> None:
    """Put every library at the start of a stream. Libraries that share an algorithm get different keys."""
    global _stream
    _stream = stream
    for library in libraries():
        library.rekey(key(stream, library.NAME), devices)


def join_stream(framework: str) -> None:
    if _stream is not None:
        frameworks.part(framework, "generators").rekey(key(_stream, framework), None)


def fingerprints() -> dict[str, str]:
    return {library.NAME: f"{zlib.crc32(library.position(None)):08x}" for library in libraries()}


def host_positions() -> list[bytes]:
    return [library.position(HOST) for library in libraries()]


class Snapshot(NamedTuple):
    stream: bytes | None
    states: dict[str, Any]


def capture(devices: Devices = None) -> Snapshot:
    return Snapshot(_stream, {library.NAME: library.capture(devices) for library in libraries()})


def restore(snapshot: Snapshot) -> None:
    global _stream
    _stream = snapshot.stream
    for library in libraries():
        if library.NAME in snapshot.states:
            library.restore(snapshot.states[library.NAME])
        else:
            join_stream(library.NAME)
