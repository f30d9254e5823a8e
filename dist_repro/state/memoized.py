"""Finds the generators, arrays and floats that a function under `functools.cache` has kept.

A resume calls the function to have them made again, and then writes into them. They may have come from a draw, or from
the model as it was at the first call. A float cannot be written into, so it must come out the same.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from typing import Any

import numpy as np

from dist_repro.checkpoint import leaves
from dist_repro.checkpoint.encoding import can_store
from dist_repro.rng import global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.state import aliases, clocks, signatures

WRAPPER = type(functools.cache(abs))
#: A function with more results, or with larger ones, is taken to load data.
_RESULTS, _BYTES = 16, 1 << 20


def states(function: Any) -> list[tuple[tuple[object, ...], object]]:
    """The arguments of each call that has returned such a value, and its state."""
    size, found = function.cache_info().currsize, []
    tables = (one for one in gc.get_referents(function) if type(one) is dict and one is not vars(function))
    for key in list(next((table for table in tables if len(table) == size), ())):
        arguments = key if type(key) is tuple else (key,)
        if not can_store(arguments) or function.cache_parameters()["typed"]:
            continue
        if kind := global_generators.kind_of(result := function(*arguments)):
            found.append((arguments, kind.pack(kind.get(result))))
        elif size <= _RESULTS and (_is_small_array(result) or _is_measure(result)):
            found.append((arguments, signatures.detached(result)))
        else:
            break
    return found


def _is_small_array(value: object) -> bool:
    return leaves.is_array(value) and signatures.array_bytes(value) <= _BYTES and can_store(signatures.detached(value))


def _is_measure(value: object) -> bool:
    return isinstance(value, (float, np.floating)) and not clocks.is_clock_reading(value, timed=True)


def restore(function: Any, saved: list[tuple[tuple[object, ...], object]]) -> Iterator[tuple[object, ...]]:
    """Yields the arguments of the calls whose results cannot be put back."""
    for arguments, state in saved:
        with isolate_rng():
            result = signatures.detached(function(*arguments))
        if kind := global_generators.kind_of(result):
            kind.set(result, kind.unpack(state))
        elif signatures.sign(result) != signatures.sign(state) and aliases.written_into(result, state) is not result:
            yield arguments
