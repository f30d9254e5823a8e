"""Turns a rank's tree of any format into a whole `RankState` of today's, as it is read.

Formats 2 and 3 only added keys, so each key that a tree lacks gets the value that means "nothing". Release 0.1
wrote format 1, and two things in it count a torch model's tensors by position, which takes the live model to undo:

- A model's notes list its `frozen` parameters. `ModuleEntry.load` applies them.
- A trainer's checkpoint holds a `FirstTrainerModel`. `integrations/first_release.py` loads it.
"""

from __future__ import annotations

from typing import Any, TypedDict

from dist_repro.checkpoint.encoding import Node
from dist_repro.checkpoint.records import RankState, SavedEntry

_EMPTY_DICT: Node = {"$": "dict", "items": []}
#: What Keras's `fit` has come to add to its model's notes.
_LATER_IN_FIT = {"epoch": 0, "batch": 0, "metric replicas": _EMPTY_DICT}


class FirstTrainerModel(TypedDict):
    """The state of the entry `model` in a trainer's checkpoint of format 1. The only other entry is `loader`."""

    #: Every module's persistent buffers, and by a parameter's index any gradient that is accumulating.
    buffers: list[Any]
    gradients: dict[int, Any]
    sync_buffers: list[bool]
    #: By entry, a digest of all of its state, with these buffers in it.
    digests: dict[str, str]


def is_first_trainer_layout(tree: RankState) -> bool:
    """Whether a tree from inside a trainer's checkpoint holds a `FirstTrainerModel`."""
    return "remainder" not in tree


def to_current(stored: RankState) -> RankState:
    """Return the tree with every key that a reader may ask for. `stored` is not changed, since ranks share it."""
    tree: RankState = {"provenance": {}, "nested": {}, "variables": {}, "loop": {}, "set-up draws": [], **stored}
    tree.setdefault("watched", {})
    tree["entries"] = {name: _entry(saved) for name, saved in tree["entries"].items()}
    tree["nested"] = {name: _entry(saved) for name, saved in tree["nested"].items()}
    return tree


def _entry(stored: SavedEntry) -> SavedEntry:
    entry: SavedEntry = {"settings": _EMPTY_DICT, "attributes": _EMPTY_DICT, "suspects": [], "expected": {}, **stored}
    if entry["kind"] == "keras.Layer" and isinstance(notes := entry["notes"], dict):
        present = dict(notes["items"])
        if "epochs" in present:  # the model was saved by `fit`
            added = [[name, value] for name, value in _LATER_IN_FIT.items() if name not in present]
            entry["notes"] = {**notes, "items": notes["items"] + added}
    return entry
