"""What decides the next pass over a loader that is not in `state`, such as one for validation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_repro.data.reader import ResumableLoader, reader_of
from dist_repro.rng import dataset_generators
from dist_repro.rng.dataset_generators import HeldGenerator
from dist_repro.state import recipes
from dist_repro.state.recipes import EPOCH


def among(parts: Mapping[str, object]) -> dict[str, object]:
    """By path, the generators that a loader's parts hold, and the epoch if it is our loader."""
    found = {f"<{one.path}>": one.generator for one in dataset_generators.find(**parts)}
    return found | {name: part for name, part in parts.items() if name == EPOCH}


def _generators_of(source: object) -> list[HeldGenerator]:
    return dataset_generators.find(**recipes.parts_of_loader(source) or {"dataset": source})


def capture(source: object) -> dict[str, object]:
    """Of a loader or a dataset, between two evaluations. The last one's pass may still be open."""
    found = {path: kind.pack(kind.get(generator)) for path, kind, generator in _generators_of(source)}
    if isinstance(source, ResumableLoader):
        found[EPOCH] = reader_of(source).passes.next_start().epoch
    return found


def restore(source: object, saved: Mapping[str, Any]) -> None:
    for path, kind, generator in _generators_of(source):
        if path in saved:
            kind.set(generator, kind.unpack(saved[path]))
    if isinstance(source, ResumableLoader) and EPOCH in saved:
        source.set_epoch(saved[EPOCH])
