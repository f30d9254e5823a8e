"""One process's generator state as a plain value that can be stored anywhere."""

from __future__ import annotations

import importlib.util
from collections import Counter
from typing import Any

from dist_repro import frameworks
from dist_repro.errors import ReproError
from dist_repro.rng import global_generators
from dist_repro.rng.global_generators import counters

VERSION = 1


def check_format(state: object, format_name: str, maker: str) -> None:
    if not isinstance(state, dict) or state.get("format") != format_name:
        raise ReproError(
            f"This {type(state).__name__} is not a value from {maker}(). Pass what that returned, unchanged. "
            "get_rng_state pairs with set_rng_state, and gather_rng_state with restore_rng_state."
        )
    if state.get("version") != VERSION:
        raise ReproError(
            f"This RNG state has format version {state.get('version')!r}, and this release reads "
            f"version {VERSION}. Upgrade dist_repro."
        )


def get_rng_state() -> dict[str, Any]:
    """This process's global generators, as dicts, lists, strings and numbers. It never starts CUDA."""
    return {
        "format": "dist_repro.rng",
        "version": VERSION,
        "libraries": {library.NAME: library.export() for library in global_generators.keyables()},
        "step": counters.step,
        "shared": [[name, group, count] for (name, group), count in counters.entries.items()],
    }


def set_rng_state(state: dict[str, Any]) -> None:
    """Put back what `get_rng_state` returned. If the value is damaged, nothing changes."""
    check_format(state, "dist_repro.rng", "get_rng_state")
    before = global_generators.capture()
    try:
        saved = state["libraries"]
        step = int(state["step"])
        entries = Counter({(name, group): count for name, group, count in state["shared"]})
        for name in frameworks.NAMES:
            if name in saved and (name in frameworks.imported() or importlib.util.find_spec(name)):
                frameworks.package(name)  # or importing it later would start its stream afresh
        for library in global_generators.keyables():
            if library.NAME in saved:
                library.load(saved[library.NAME])
    except ReproError:
        global_generators.restore(before)
        raise
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        global_generators.restore(before)
        raise ReproError(f"The RNG state is damaged ({error!r}). Restore it from another copy.") from error
    counters.step, counters.entries = step, entries
