"""The records of a checkpoint's state file.

Some keys are written only where they have something to say. `upgrade` fills those in as a tree is read.

A rank's tree has these keys. Version 1 has only the first three.

    rng            The value of `get_rng_state()`
    environment    That rank's `environment()`
    entries        An entry for each object in `state`, by name
    nested         Entries for optimizers and schedulers that were found inside another object
    provenance     What the run was made from: `config`, `command`, `git` and `data`
    loop           Where the script stood. See `run/loop_place.py`.
    variables      What training has changed in the script's variables. See `state/changes.py`.
    set-up draws   Each `shared()` block and `random_split` outside the training loop: its kind, its name or size, a
                   digest of its outcome, the key or generator state that repeats it, and whether it is inside a loop
    watched        What cannot be put back: under `traces` a digest of each `tf.function` in use, under `shuffles` the
                   passes over each tf.data stage that draws, and under `loose data` why a pipeline would not go on

An entry has these keys, and version 1 again only the first three.

    kind           The kind of object, such as `torch.Module`
    state          Its `state_dict()`, or its value
    notes          What else an exact resume needs: the names of an optimizer's parameters, gradients that no optimizer
                   has used yet, or whether DDP's next forward pass syncs buffers. For a dict or a list, null or the key
                   paths of the arrays and containers that training has not replaced, which a resume fills in place.
    attributes     What training has changed beyond that
    suspects       The paths of attributes that changed but were not saved
    expected       By path, the name of code that a resumed script must make by itself. For a flag that was left out,
                   its value and the path of what it seemed to stand for.
    settings       The hyperparameters that the run began with

`attributes` maps a path, such as `.blocks[2].temperature`, to a pair: a value, and whether to write it into the object
that is there. A path that ends in `[:]` stands for what that object holds. Two keys are no paths. `deleted` lists
deleted attributes. `packed` has the `tables` of all values that are more than a number or a text, and under `paths`
the number of each. In those, `...` stands for an item that was left out.

Inside the user's or a trainer's checkpoint, the tree also has a `remainder`. Models and optimizers are saved elsewhere
then, so their `state` holds only buffers that differ between ranks. Such a tree without `remainder` is of version 1,
and has only the entries `loader` and `model`.

A trainer's checkpoint also has the entry `trainer`, whose `attributes` are those of the trainer and its callbacks. Its
`state` has `loop`, with the point of the trainer's loop, the sums of logged values and each virtual rank's own
attributes, and `adopted`, with the states of the objects that hooks made as training began. Before version 3 both keys
are absent, and under Lightning the whole entry is.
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
        "watched": Mapping[str, object],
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
