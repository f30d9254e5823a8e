"""Finds the generators that a function under `functools.cache` has made. A resume calls it to have them made again."""

from __future__ import annotations

import functools
import gc
from typing import Any

from dist_repro.checkpoint.encoding import can_store
from dist_repro.rng import global_generators

WRAPPER = type(functools.cache(abs))


def states(function: Any) -> list[tuple[tuple[object, ...], object]]:
    """The arguments of each call that has returned a generator, and that generator's state."""
    size, found = function.cache_info().currsize, []
    tables = (one for one in gc.get_referents(function) if type(one) is dict and one is not vars(function))
    for key in list(next((table for table in tables if len(table) == size), ())):
        arguments = key if type(key) is tuple else (key,)
        if not can_store(arguments) or function.cache_parameters()["typed"]:
            continue
        if (kind := global_generators.kind_of(result := function(*arguments))) is None:
            break
        found.append((arguments, kind.pack(kind.get(result))))
    return found


def restore(function: Any, saved: list[tuple[tuple[object, ...], object]]) -> None:
    for arguments, state in saved:
        if kind := global_generators.kind_of(generator := function(*arguments)):
            kind.set(generator, kind.unpack(state))
