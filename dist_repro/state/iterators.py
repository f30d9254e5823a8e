"""Iterators in the script's variables. None can be stored, so a resume runs a new one on to the same place."""

from __future__ import annotations

import io
import itertools
import operator
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import GeneratorType
from typing import Any

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.data.reader import PassIterator, ResumableLoader
from dist_repro.process import counters, frame_variables
from dist_repro.process.flow import flow_of
from dist_repro.rng import global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.state import open_files
from dist_repro.trace import fingerprints

#: A resume takes at most so many items for each step that was done, and for one more.
_ITEMS_PER_STEP = 256

#: The modules of Python whose iterators keep their place in what they read from, or in a count that we can read.
PYTHONS = ("builtins", "itertools", "csv", "_csv")

REPEATS = (
    "repeats a loader's batches from memory with itertools.cycle, and a resume has not got them. Write a generator "
    "with `while True: yield from loader`."
)


def _variables(generator: Any) -> dict[str, object]:
    return frame_variables.read(generator.gi_frame) if generator.gi_frame else {}


def reads_a_loader(iterator: object) -> bool:
    """Whether it gets its items from a loader of ours, and so goes on where that does."""
    sources = list(counters.sources(iterator))
    held = [value for source in sources if type(source) is GeneratorType for value in _variables(source).values()]
    return any(isinstance(value, (PassIterator, ResumableLoader)) for value in [*sources, *held])


def repeats_a_loader(iterator: object) -> bool:
    return any(type(source) is itertools.cycle and reads_a_loader(source) for source in counters.sources(iterator))


def _has_a_place(source: Any) -> bool:
    if type(source) is GeneratorType:
        module = source.gi_frame.f_globals.get("__name__") if source.gi_frame else None
        return objects.package_of(module) not in objects.MACHINERY - {"tqdm"}
    if isinstance(source, io.IOBase):
        return source.closed or source.writable() or source.seekable()  # a pipe that is read has none
    return type(source).__module__ in PYTHONS or classes.is_users(type(source))


def can_follow(iterator: object) -> bool:
    """Whether it is made of Python's own iterators, files, and the user's iterators."""
    return all(map(_has_a_place, counters.sources(iterator))) and not reads_a_loader(iterator)


def is_lost(value: object) -> bool:
    """Whether it is an iterator that goes on neither with a loader of ours, nor by being run on."""
    return counters.is_iterator(value) and not can_follow(value) and not reads_a_loader(value)


def _place_of(source: Any) -> object:
    if type(source) is GeneratorType:
        if source.gi_frame is None:
            return "ended"
        if objects.is_machinery(source.gi_frame.f_globals):
            return None  # a progress bar's, which holds clocks
        flow = flow_of(source.gi_code)
        own = {name for statement in flow.statements for name in statement.stores} - set(source.gi_code.co_freevars)
        live = own & flow.live(max(0, source.gi_frame.f_lasti))
        values = {name: value for name, value in _variables(source).items() if name in live}
        return {n: kind.get(v) if (kind := global_generators.kind_of(v)) else v for n, v in values.items()}
    if isinstance(source, io.IOBase):
        return tuple(open_files.position(source)) if open_files.is_read(source) else None
    if type(source).__module__ not in PYTHONS:
        return {name: value for name, value in objects.followed_attributes(source).items() if type(value) is int}
    if type(source) in (enumerate, itertools.islice):
        return counters.fields(source).count
    if type(source) is itertools.cycle:
        with warnings.catch_warnings(), suppress(TypeError):
            warnings.simplefilter("ignore", DeprecationWarning)
            inner = source.__reduce__()[1][0]
            return operator.length_hint(inner)
    return repr(source) if type(source) is itertools.count else operator.length_hint(source)


def place(iterator: object) -> str:
    """A value that changes as the iterator moves."""
    return fingerprints.of([_place_of(source) for source in counters.sources(iterator)]).result()


def is_hidden(iterator: object) -> bool:
    """Whether its place cannot be read. From Python 3.14 on, that of a `cycle` cannot."""
    cycles = [source for source in counters.sources(iterator) if type(source) is itertools.cycle]
    return bool(cycles) and "__reduce__" not in vars(itertools.cycle)


def run_on(iterator: Iterator[object], saved: str, steps_done: int) -> bool:
    """Take items until the iterator is at the saved place, and return whether it has come there."""
    with isolate_rng():
        for _ in range(_ITEMS_PER_STEP * (steps_done + 1)):
            if place(iterator) == saved or next(iterator, ...) is ...:
                break
    return place(iterator) == saved
