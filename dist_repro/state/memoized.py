"""Finds the generators, arrays and floats that a function under `functools.cache` has kept.

A resume calls the function to have them made again, and then writes into them. They may have come from a draw, or from
the model as it was at the first call. A float cannot be written into, so it must come out the same.
"""

from __future__ import annotations

import functools
import gc
import itertools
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

#: Its arguments and its keywords.
Call = tuple[tuple[object, ...], dict[str, object]]


def _call_of(key: Any) -> Call:
    """In a key, a bare object stands before the keywords' names and values."""
    words: Any = key if type(key) is tuple else (key,)
    mark = next((index for index, word in enumerate(words) if type(word) is object), len(words))
    return tuple(words[:mark]), dict(zip(words[mark + 1 :: 2], words[mark + 2 :: 2]))


def _parts(result: Any) -> list[object]:
    held = result.values() if type(result) is dict else result if isinstance(result, (tuple, list)) else [result]
    return list(itertools.islice(held, _RESULTS))


def _state(part: object, *, is_one_of_few: bool) -> object:
    if kind := global_generators.kind_of(part):
        return kind.pack(kind.get(part))
    return signatures.detached(part) if is_one_of_few and (_is_small_array(part) or _is_measure(part)) else None


def states(function: Any) -> list[tuple[Call, list[object]]]:
    """Each call that has returned such values, with the state of each part of its result, or None."""
    size, found = function.cache_info().currsize, []
    tables = (one for one in gc.get_referents(function) if type(one) is dict and one is not vars(function))
    for key in list(next((table for table in tables if len(table) == size), ())):
        if function.cache_parameters()["typed"] or not can_store(call := _call_of(key)):
            continue
        parts = _parts(function(*call[0], **call[1]))
        kept = [_state(part, is_one_of_few=size <= _RESULTS) for part in parts]
        if all(one is None for one in kept):
            break
        found.append((call, kept))
    return found


def _is_small_array(value: object) -> bool:
    return leaves.is_array(value) and signatures.array_bytes(value) <= _BYTES and can_store(signatures.detached(value))


def _is_measure(value: object) -> bool:
    return isinstance(value, (float, np.floating)) and not clocks.is_clock_reading(value, timed=True)


def _put_back(part: object, state: object) -> bool:
    if kind := global_generators.kind_of(part):
        kind.set(part, kind.unpack(state))
        return True
    part = signatures.detached(part)
    return signatures.sign(part) == signatures.sign(state) or aliases.written_into(part, state) is part


def restore(function: Any, saved: list[tuple[Call, list[object]]]) -> Iterator[tuple[object, ...]]:
    """Yields the arguments of the calls whose results cannot be put back."""
    for (arguments, keywords), kept in saved:
        with isolate_rng():
            parts = _parts(function(*arguments, **keywords))
        pairs = [(part, state) for part, state in zip(parts, kept) if state is not None]
        if len(parts) != len(kept) or not all(_put_back(*pair) for pair in pairs):
            yield (*arguments, *keywords.values())
