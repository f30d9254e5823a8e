"""Takes what `run.steps` is given apart, and puts it together again so that it goes on where a saved loop stood.

Our loaders keep their own position. What counts around them does not: `enumerate`, `islice`, a `range` or a list
starts from its beginning in every process. So a checkpoint describes each such part, and says how many items the
loop had taken. After a resume, a part that looks as it did then is moved on by that many. One that looks different
has been moved on by the script itself, as in `range(run.steps_done, total)`, and is left alone.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sized
from types import GeneratorType
from typing import Any, ClassVar, TypedDict

from dist_repro.data.reader import FirstBatches, PassIterator, Reader, ResumableLoader, reader_of
from dist_repro.frameworks import is_instance
from dist_repro.process import counters
from dist_repro.process.counters import SEQUENCE_ITERATORS
from dist_repro.trace import fingerprints

#: So many evenly spaced items stand for a sequence.
_SAMPLED = 16


class Description(TypedDict, total=False):
    """A part as plain values, for a checkpoint. See `Part` for the fields that all have."""

    kind: str
    settings: Any
    length: int | None
    skipped: int
    inner: list[Description]
    #: Of a loader: its epoch as the loop began, and whether it has finished that.
    epoch: int
    finished: bool
    #: Of a chain: how many items each part gave, where the loop has seen it end.
    counts: list[int]
    #: Of a sequence: a fingerprint of some of its items.
    sample: str


class Part:
    """An iterable that we cannot look into, such as a generator. It is put back as a variable is."""

    kind: ClassVar[str] = "other"

    def __init__(self, source: Iterable[object], *inner: Part) -> None:
        self.source = source
        self.inner = list(inner)
        #: The most items that it gives from its beginning, if that is known.
        self.length: int | None = None
        #: How many of those were passed over as this loop began.
        self.skipped = 0
        #: Whether it stands for a saved part that began with another item, as a list does that is shuffled anew.
        self.reordered = False
        #: Whether both ends of a range follow the steps done, as in `range(done, done + 100)`.
        self.slides = False

    def settings(self) -> object:
        """What a script changes if it moves the part on by itself."""
        return None

    def describe(self) -> Description:
        return {
            "kind": self.kind,
            "settings": self.settings(),
            "length": self.length,
            "skipped": self.skipped,
            "inner": [part.describe() for part in self.inner],
        }

    def resembles(self, saved: Description) -> bool:
        pairs = zip(self.inner, saved["inner"])
        alike = (saved["kind"], len(saved["inner"])) == (self.kind, len(self.inner))
        return alike and all(part.resembles(description) for part, description in pairs)

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        """An iterable that goes on after the saved part, from which the saved loop had taken so many items."""
        return self.source

    def fresh(self) -> Iterable[object]:
        """An iterable over all its items. A chain is rebuilt even then, so that it counts those of each part."""
        return self.resumed(self.describe(), 0) if any(isinstance(p, _Chain) for p in self.all_parts()) else self.source

    @property
    def is_opaque(self) -> bool:
        return type(self) is Part

    def readers(self) -> list[Reader]:
        return [part.reader for part in self.all_parts() if isinstance(part, LoaderPart)]

    def all_parts(self) -> Iterator[Part]:
        yield self
        for part in self.inner:
            yield from part.all_parts()


class LoaderPart(Part):
    kind = "loader"

    def __init__(self, source: Iterable[object], reader: Reader) -> None:
        super().__init__(source)
        self.reader = reader
        self._epoch = reader.passes.next_start().epoch

    def settings(self) -> object:
        return self.reader.name

    def describe(self) -> Description:
        return {**super().describe(), "epoch": self._epoch, "finished": self.reader.passes.epoch > self._epoch}

    def resembles(self, saved: Description) -> bool:
        return super().resembles(saved) and saved["settings"] == self.reader.name

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        if not saved["finished"] or self.reader.passes.finished_epoch is None:
            return self.source
        self._epoch, self.reader.passes.finished_epoch = saved["epoch"], None
        return ()


def finished_loaders(saved: Description) -> Iterator[tuple[str, int]]:
    """The name and epoch of each loader that a saved chain had read to its end."""
    for part in saved["inner"]:
        if saved["kind"] == _Chain.kind and part.get("finished"):
            yield part["settings"], part["epoch"]
        yield from finished_loaders(part)


def has_chain(described: Description) -> bool:
    return described["kind"] == _Chain.kind or any(map(has_chain, described["inner"]))


def reopen(source: object) -> None:
    """Open an unfinished pass at once.

    A resumed `islice` may have no item left to ask for. Its pass must still end with it, as the saved one did.
    """
    if isinstance(source, PassIterator) and source.reader.passes.unfinished():
        source.reopen()


def reopen_passes(whole: Part) -> None:
    for part in whole.all_parts():
        reopen(part.source)


def _is_the_same(saved_length: int, now: int, taken: int) -> bool:
    """Whether a part has the saved part's items, and not just those that the script knows to be left."""
    return now == saved_length or not taken or (now != saved_length - taken and now >= taken)


class _Sequence(Part):
    """A range, a list or an array, or an iterator over one."""

    kind = "sequence"

    def __init__(self, source: Any, items: Any, start: int = 0) -> None:
        super().__init__(source)
        self.length = len(items) - start
        self._first = fingerprints.of(items[start]).result() if self.length else None
        self._is_range = type(items) is range
        spaced = range(start, len(items), self.length // _SAMPLED + 1)
        self._sample = fingerprints.of([items[index] for index in spaced]).result()

    def describe(self) -> Description:
        return {**super().describe(), "sample": self._sample}

    def settings(self) -> object:
        return self._first

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        done, length = saved["skipped"] + taken, self.length or 0
        is_moved = self._is_range and saved["settings"] != self._first
        alike = (length == saved["length"] and (self.slides or not is_moved)) or saved["settings"] == self._first
        if not (alike and _is_the_same(saved["length"] or 0, length, done)):
            return self.source
        self.skipped = done
        differs = saved["settings"] != self._first or (
            length == saved["length"] and saved.get("sample", self._sample) != self._sample
        )
        self.reordered = differs and done < length and not self._is_range
        if type(self.source) is range:
            return self.source[: length - done] if is_moved else self.source[done:]
        return itertools.islice(self.source, done, None)


class _Enumerate(Part):
    kind = "enumerate"

    def __init__(self, source: Any) -> None:
        inner, self._start = source.__reduce__()[1]
        super().__init__(source, take_apart(inner))
        self.length = self.inner[0].length

    def settings(self) -> object:
        return self._start

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        if saved["settings"] == self._start:
            self.skipped = saved["skipped"] + taken
        return enumerate(self.inner[0].resumed(saved["inner"][0], taken), self._start + self.skipped)


class _Slice(Part):
    kind = "islice"

    def __init__(self, source: Any) -> None:
        numbers = counters.fields(source)
        held = [item for item in gc.get_referents(source) if not isinstance(item, type)]  # nothing, once it has ended
        self._step: int = numbers.step
        self._start = numbers.next - numbers.count if held else 0
        self._stop = (None if numbers.stop < 0 else numbers.stop - numbers.count) if held else 0
        super().__init__(source, take_apart(held[0] if held else ()))
        ends = [end for end in (self._stop, self.inner[0].length) if end is not None]
        self.length = len(range(self._start, min(ends), self._step)) if ends else None

    def settings(self) -> object:
        return [self._start, self._stop, self._step]

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        start, stop, step = saved["settings"]

        def read_for(items: int) -> int:
            return int(start + (items - 1) * step + 1) if items else 0

        done = saved["skipped"] + taken
        read = read_for(done)
        inner = self.inner[0].resumed(saved["inner"][0], read - read_for(saved["skipped"]))
        alike = (start, step, stop is None) == (self._start, self._step, self._stop is None)
        if not (alike and done and _is_the_same(stop or 0, self._stop or 0, read)):
            return itertools.islice(inner, self._start, self._stop, self._step)
        self.skipped = done
        return itertools.islice(inner, step - 1, None if self._stop is None else self._stop - read, step)


class _Zip(Part):
    kind = "zip"

    def __init__(self, source: Any) -> None:
        _, inner, *self._strict = source.__reduce__()
        if len(set(map(id, inner))) < len(inner):
            raise TypeError("it takes several items at a time from one iterator")
        super().__init__(source, *map(take_apart, inner))
        lengths = [part.length for part in self.inner if part.length is not None]
        self.length = min(lengths, default=None)

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        self.skipped = saved["skipped"] + taken
        inner = [part.resumed(description, taken) for part, description in zip(self.inner, saved["inner"])]
        return zip(*inner, **({"strict": True} if self._strict else {}))


class _Chain(Part):
    kind = "chain"

    def __init__(self, source: Any) -> None:
        # A chain shows its arguments in no other way on every Python.
        held = [item for item in gc.get_referents(source) if not isinstance(item, type)]
        if len(held) != 1 or type(held[0]) not in SEQUENCE_ITERATORS or held[0].__reduce__()[2:] != (0,):
            raise TypeError("it has been started, or its parts come from a generator")
        super().__init__(source, *map(take_apart, held[0].__reduce__()[1][0]))
        #: How many items each part gave, where the loop has seen it end.
        self._counts: list[int] = []

    def describe(self) -> Description:
        return {**super().describe(), "counts": list(self._counts)}

    def _counting(self, parts: list[Iterable[object]]) -> Iterator[object]:
        for part in parts:
            count = 0
            for item in part:
                count += 1
                yield item
            self._counts.append(count)

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        parts = []
        for part, description, count in itertools.zip_longest(self.inner, saved["inner"], saved["counts"]):
            share = taken if count is None else min(count, taken)
            parts.append(part.resumed(description, share))
            taken -= share
        return self._counting(parts)


class _ProgressBar(Part):
    """A tqdm bar, or an iterator over one. It is described as what it wraps, so a script may add or drop it."""

    def __init__(self, source: Iterable[object], bar: Any) -> None:
        self._bar, self._wrapped = bar, take_apart(bar.iterable)
        super().__init__(source, self._wrapped)
        self.length = self._wrapped.length

    def describe(self) -> Description:
        return self._wrapped.describe()

    def resembles(self, saved: Description) -> bool:
        return self._wrapped.resembles(saved)

    def resumed(self, saved: Description, taken: int) -> Iterable[object]:
        self._bar.iterable = self._wrapped.resumed(saved, taken)
        if not self._bar.n:
            self._bar.n = self._bar.last_print_n = self._bar.initial = saved["skipped"] + taken
        return self.source


def _bar_of(value: Any) -> Any:
    if type(value) is GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
        value = inspect.getgeneratorlocals(value).get("self") if value.__name__ == "__iter__" else None
    return value if is_instance(value, "tqdm.std", "tqdm") and value.iterable is not None else None


_WRAPPERS: dict[type, type[Part]] = {
    enumerate: _Enumerate,
    zip: _Zip,
    itertools.chain: _Chain,
    itertools.islice: _Slice,
}


def take_apart(value: Any) -> Part:
    """The parts that an iterable is made of. No item is read from it."""
    value = FirstBatches.__iter__(value) if isinstance(value, FirstBatches) else value
    cls = type(value)
    if isinstance(value, (ResumableLoader, PassIterator)):
        return LoaderPart(value, value.reader if isinstance(value, PassIterator) else reader_of(value))
    if cls in (range, list, tuple) or (hasattr(cls, "__array__") and hasattr(cls, "T") and not hasattr(cls, "iloc")):
        return _Sequence(value, value) if isinstance(value, Sized) else Part(value)
    if cls in SEQUENCE_ITERATORS:
        items = value.__reduce__()[1][0]
        return _Sequence(value, items, len(items) - operator.length_hint(value))
    if (bar := _bar_of(value)) is not None:
        return _ProgressBar(value, bar)
    try:
        return _WRAPPERS.get(cls, Part)(value)
    except TypeError:
        return Part(value)
