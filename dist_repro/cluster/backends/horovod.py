"""The Horovod backend, through whichever of its frameworks the program uses."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Callable

import numpy as np

from dist_repro.cluster.backends.blocking import CollectiveTransport, Words
from dist_repro.errors import missing_extra

_FRAMEWORKS = ("torch", "tensorflow")


def live() -> ModuleType | None:
    """The Horovod module on which `init()` has been called, if any. Each framework's has its own."""
    modules = (sys.modules.get(f"horovod.{name}") for name in _FRAMEWORKS)
    # A module that is still loading has no such function yet.
    return next((hvd for hvd in modules if getattr(hvd, "is_initialized", bool)()), None)


def _pick() -> ModuleType:
    candidates = [name for name in _FRAMEWORKS if f"horovod.{name}" in sys.modules]
    candidates += [name for name in _FRAMEWORKS if name in sys.modules]
    candidates += [name for name in _FRAMEWORKS if importlib.util.find_spec(name)]
    if not candidates:
        raise missing_extra("The horovod backend", "torch", "torch")
    return importlib.import_module(f"horovod.{candidates[0]}")


class HorovodTransport(CollectiveTransport):
    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        running = live()
        self._hvd = running or _pick()
        if running is None:
            self._in_time("init()", self._hvd.init)  # the user's own call later does nothing
        self.rank, self.world_size = self._hvd.rank(), self._hvd.size()

    def is_open(self) -> bool:
        return super().is_open() and bool(self._hvd.is_initialized())

    def _run(self, operation: Callable[..., object], words: Words, kind: str, **options: object) -> Words:
        if self._hvd.__name__ == "horovod.torch":
            return np.asarray(operation(sys.modules["torch"].from_numpy(words), name=f"dist_repro.{kind}", **options))
        from dist_repro.tensorflow import private

        # An eager op goes by the name of its type, and a rank that runs it in a graph must use the same.
        return np.asarray(private.run_on_host(functools.partial(operation, name=f"Horovod{kind}", **options), words))

    def _all_gather(self, words: Words) -> Words:
        return self._run(self._hvd.allgather, words, "Allgather")

    def _broadcast(self, words: Words, root: int) -> Words:
        return self._run(self._hvd.broadcast, words, "Broadcast", root_rank=root)
