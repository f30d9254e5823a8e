"""The records of a checkpoint's state file. docs/format.md says what each key holds.

Some keys are written only where they have something to say. `upgrade` fills those in as a tree is read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from dist_repro.job import Scalar


class _RareInEntry(TypedDict, total=False):
    #: By path, the code that a resumed script must make by itself, and the flags that seem to stand for such things.
    expected: dict[str, list[str]]


class SavedEntry(_RareInEntry):
    """One object of `state`."""

    kind: str
    #: These four are values as an `Encoder` has turned them into JSON.
    state: object
    notes: object
    settings: object
    attributes: object
    #: The paths of attributes that changed, but could not be saved.
    suspects: list[str]


class SavedEntries(TypedDict):
    entries: dict[str, SavedEntry]
    #: Optimizers and the like that were found inside an entry.
    nested: dict[str, SavedEntry]
    #: By label, what training has changed in the script's variables, encoded.
    variables: dict[str, object]


class SavedRemainder(TypedDict):
    """Ties a checkpoint of ours to the user's or the trainer's, which it travels in."""

    #: For each entry that is saved there, a digest, unless its shards may come back on another mesh.
    digests: dict[str, str | None]
    #: By entry, the parts that were seen to differ between ranks.
    differing: dict[str, list[str]]
    #: The rank that made it, or None if all ranks did.
    rank: int | None


#: The keys that depend on the script and on the destination.
Additions = TypedDict(
    "Additions",
    {
        "set-up draws": Sequence[Sequence[object]],
        "loop": Mapping[str, object],  # the run's `SavedPlace`
        "remainder": SavedRemainder,
        # Whether `run.state_dict()` was called inside a step, and whether the script had drawn since the last one.
        "inside step": bool,
        "drawn": bool,
    },
    total=False,
)


class RankState(SavedEntries, Additions):
    """All that one rank saves: its tree."""

    rng: dict[str, Any]
    environment: dict[str, Scalar]
    provenance: dict[str, dict[str, Scalar]]


class Differing(TypedDict):
    """The names of the entries whose state, and whose notes, are not the same on all ranks."""

    state: list[str]
    notes: list[str]
