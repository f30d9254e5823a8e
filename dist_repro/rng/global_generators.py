"""The global generators of all imported libraries, keyed and captured as one."""

from __future__ import annotations

import random
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional, Protocol

from dist_repro import frameworks
from dist_repro.rng import derivations, host_generators, keras_seeds
from dist_repro.rng.generator_types import Kind

#: Which accelerators to cover. None is all of them, and an empty list none.
Devices = Optional[list[Any]]
#: This very list stands for only what is safe in a forked loader worker.
HOST: Devices = []


class Keyable(Protocol):
    """One library's global generators."""

    @property
    def NAME(self) -> str: ...

    def rekey(self, key: bytes, devices: Devices) -> None: ...

    def capture(self, devices: Devices) -> object:
        """A snapshot for `restore` in this process. It must not start a device."""

    def restore(self, snapshot: Any) -> None: ...

    def export(self) -> object:
        """The state as JSON values, for `load` in another process."""

    def load(self, exported: Any) -> None: ...


class Library(Keyable, Protocol):
    """One whose generators the trace follows too."""

    @property
    def KINDS(self) -> Sequence[Kind]:
        """The types of generator that users can make for themselves."""

    def reset(self) -> None:
        """Forget what belongs to the job of an earlier `init`."""

    def position(self, devices: Devices) -> bytes:
        """Bytes that change with every draw, quick to get. It must not start or wait for a device."""


LIBRARIES = frameworks.Slot[Library]()
#: Mends those of a framework's functions that would draw otherwise on another rank or when repeated, or lose our hooks.
PATCHES = frameworks.Slot[Callable[[], None]]()

#: The stream keyed last. A framework that is imported later joins it.
_stream: bytes | None = None


class Counters:
    """The counters that address the streams of `shared()`. They are part of the RNG state."""

    def __init__(self) -> None:
        self.restart(-1)

    def restart(self, step: int) -> None:
        #: The step that began last, or -1 during set-up.
        self.step = step
        #: How often each `shared(name, group=...)` was entered since that step began.
        self.entries: Counter[tuple[str, int | None]] = Counter()


counters = Counters()


def libraries() -> list[Library]:
    # Python comes last, because frameworks draw from it when they set up their own generators.
    return [*LIBRARIES.active(), host_generators.NUMPY, host_generators.PYTHON]


def keyables() -> list[Keyable]:
    return [*host_generators.imported(), *([keras_seeds] if keras_seeds.is_keyed() else []), *libraries()]


def all_kinds() -> list[Kind]:
    return [kind for library in libraries() for kind in library.KINDS]


def kind_of(value: object) -> Kind | None:
    if isinstance(value, random.SystemRandom):  # a subclass of Random that has no state
        return None
    return next((kind for kind in all_kinds() if isinstance(value, kind.type)), None)


def reset() -> None:
    keras_seeds.reset()
    for library in libraries():
        library.reset()


def rekey(stream: bytes, devices: Devices = None) -> None:
    """Put every library at the start of a stream. Libraries that share an algorithm get different keys."""
    global _stream
    _stream = stream
    for library in keyables():
        library.rekey(derivations.library(stream, library.NAME), devices)


def join_stream(name: str) -> None:
    """For a library that has been imported since the others were keyed."""
    for library in keyables():
        if name == library.NAME and _stream is not None:
            library.rekey(derivations.library(_stream, name), None)


def fingerprints() -> dict[str, str]:
    return {library.NAME: zlib.crc32(library.position(None)).to_bytes(4, "big").hex() for library in libraries()}


def host_positions() -> list[bytes]:
    return [library.position(HOST) for library in libraries()]


class Snapshot(NamedTuple):
    stream: bytes | None
    states: dict[str, object]


def capture(devices: Devices = None) -> Snapshot:
    return Snapshot(_stream, {library.NAME: library.capture(devices) for library in keyables()})


def restore(snapshot: Snapshot) -> None:
    global _stream
    _stream = snapshot.stream
    for library in keyables():
        if library.NAME in snapshot.states:
            library.restore(snapshot.states[library.NAME])
        else:
            join_stream(library.NAME)
