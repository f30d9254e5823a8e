"""Quick readings of a run's state, which show what the script changes between steps.

They matter after a resume that has no step to repeat. Reading a model may be collective, so all ranks do it alike.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from dist_repro.objects import EXEMPT
from dist_repro.state.registry import Registry, path
from dist_repro.trace import fingerprints

_CLOCKS = (time.time, time.time_ns, time.monotonic, time.perf_counter)


class Key(NamedTuple):
    entry: str
    #: The path of a number in the entry. The empty one stands for the entry's weights or other arrays.
    place: str = ""
    #: Where those arrays are. Fingerprints from two kinds of device cannot be compared.
    devices: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return path(self.entry) + self.place


Reading = dict[Key, Any]


def listed(keys: list[Key]) -> str:
    return ", ".join(map(str, keys[:3]))


def verdict(keys: list[Key], remedy: str) -> str:
    """The end of a warning that these have changed. A plain attribute may be one that training never reads."""
    names = tuple(dict.fromkeys(key.place.rpartition(".")[2] for key in keys))
    if not all(name.isidentifier() for name in names):
        return f"So the resume is not exact. {remedy}"
    return (
        f"If training reads that, the resume is not exact. {remedy} If it is only for your log, name it in its class: "
        f"{EXEMPT} = {names[:3]}."
    )


def _devices(arrays: object) -> frozenset[str]:
    return frozenset(str(getattr(array, "device", "")) for array in arrays) if type(arrays) is list else frozenset()


class Readings:
    def __init__(self, registry: Registry) -> None:
        self.entries, self.loaders = registry.all_entries(), list(registry.loaders)
        #: The models, optimizers and schedulers. Other entries may only keep count.
        self.trained = [n for n, e in self.entries.items() if e.is_saved_by_user() or e.schedule_step() is not None]
        self._began = [clock() for clock in _CLOCKS]

    def numbers(self, names: Iterable[str]) -> Reading:
        return {Key(name, place): value for name in names for place, value in self.entries[name].numbers().items()}

    def take(self, names: list[str]) -> Reading:
        lasting = {name: self.entries[name].lasting() for name in names}
        arrays = {Key(name, "", _devices(value)): fingerprints.of(value) for name, value in lasting.items()}
        return {**{key: value.result() for key, value in arrays.items()}, **self.numbers(names)}

    def take_again(self, then: Reading) -> Reading:
        now = self.take(list(dict.fromkeys(key.entry for key in then)))
        return {key: value for key, value in now.items() if key in then}

    def changed(self, then: Reading, now: Reading) -> list[Key]:
        """What differs between two readings, apart from timers."""
        return [key for key, value in now.items() if repr(then[key]) != repr(value) and not self._is_time(value)]

    def _is_time(self, value: Any) -> bool:
        return type(value) is not str and any(
            began < value <= clock() or value == int(began) > 10**9 for began, clock in zip(self._began, _CLOCKS)
        )
