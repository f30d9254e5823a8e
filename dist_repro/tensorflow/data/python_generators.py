"""A Python generator of batches. Each is drawn under a stream of its own, so a resume can run it on to its place."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping

from dist_repro.data import reader, sharding
from dist_repro.data.passes import Pass
from dist_repro.job import current
from dist_repro.rng import dataset_generators, derivations
from dist_repro.tensorflow.data.feed import UNKNOWN, PythonFeed, replay
from dist_repro.trace import fingerprints

#: As in Keras, so many batches show the shapes.
_LOOKED_AT = 2


class GeneratorReader(PythonFeed):
    def __init__(self, generator: Iterator[object], name: str) -> None:
        super().__init__(name, sharding.choose(shard=False), shuffled=False)
        self.generator = generator
        #: How many batches it has given, how many of them have been used, and those in between.
        self._given = self._used = 0
        self._ahead: deque[object] = deque()
        #: The last batch that was used. After `load_notes`, the count to run on to and that batch's fingerprint.
        self._last: object = None
        self._due: tuple[int, str] | None = None
        #: Whether a pass must know its last batch.
        self.reads_ahead = False
        #: How it has differed from the saved one.
        self.problems: list[str] = []

    def layout(self) -> dict[str, object]:
        return {"generator": True, "batch_size": None, "world_size": 1}

    def length(self) -> int:
        return UNKNOWN

    def _fill(self, count: int) -> bool:
        """Read until so many batches lie ahead, and return whether it had them."""
        while len(self._ahead) < count:
            with dataset_generators.preserved([]):
                stream = derivations.batches(self.seed, self.name, 0, current().rank)
                dataset_generators.rekey([], derivations.batch(stream, self._given))
                batch = next(self.generator, None)
            if batch is None:
                return False
            self._ahead.append(self.as_tensors(batch))  # a copy, since it may fill the same arrays again
            self._given += 1
        return True

    def _look(self) -> list[object]:
        self._fill(_LOOKED_AT)
        return list(self._ahead)

    def rest(self) -> Iterator[object]:
        while self._fill(1):
            self._last, self._used = self._ahead.popleft(), self._used + 1
            yield self._last

    def open(self) -> tuple[Pass, reader.Batches]:
        current_pass = self.passes.open(UNKNOWN, None)
        return current_pass, self._batches(current_pass)

    def _batches(self, current_pass: Pass) -> reader.Batches:
        for batch in self.rest():
            if self.reads_ahead and not self._fill(1):
                current_pass.length = current_pass.taken + 1
            yield self._fingerprinted(batch)

    def notes(self) -> dict[str, object]:
        return {**super().notes(), "used": self._due or (self._used, fingerprints.of(self._last).result())}

    def load_notes(self, notes: Mapping[str, object], *, same_layout: bool) -> None:
        super().load_notes(notes, same_layout=same_layout)
        self._due = notes["used"]  # type: ignore[assignment]

    def catch_up(self) -> None:
        """Run it on to where the checkpoint has it."""
        if self._due is None:
            return
        (count, expected), self._due = self._due, None
        self.spec()  # it comes from the first batches
        rest = itertools.islice(self.rest(), max(0, count - self._used))
        replay(rest, count - self._used, f"Running the generator {self.name!r} on to the checkpoint")
        if self.reads_ahead:
            self._fill(1)
        if (self._used, fingerprints.of(self._last).result()) != (count, expected):
            self.problems.append(
                f"The generator of {self.name} gave another batch {count} than before. It must depend only on its "
                "arguments and on generators that you have seeded. Or read the data in a keras.utils.PyDataset."
            )
