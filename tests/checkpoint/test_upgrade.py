"""Trees of older formats come out of a checkpoint as today's."""

import copy
from pathlib import Path

from dist_repro.checkpoint import upgrade
from dist_repro.checkpoint.encoding import Decoder, Encoder
from dist_repro.checkpoint.reading import open_checkpoint
from dist_repro.checkpoint.records import RankState, SavedEntry

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_a_tree_of_format_1_has_all_of_todays_keys():
    tree = open_checkpoint(FIXTURES / "format-1").tree(0)
    assert set(tree) == {*RankState.__required_keys__, "loop", "set-up draws", "watched"}
    assert [set(entry) for entry in tree["entries"].values()] == [set(SavedEntry.__annotations__)] * 2


def test_only_the_notes_of_a_fit_gain_what_they_lack():
    notes = {
        "old": {"epochs": 3},
        "new": {"epochs": 3, "epoch": 1, "batch": 2, "metric replicas": {0: [1.0]}},
        "replicas only": {"replicas": {}},
        "none": None,
    }
    entries = {name: {"kind": "keras.Layer", "notes": Encoder().encode(one, "")} for name, one in notes.items()}
    before = copy.deepcopy(entries)
    upgraded = upgrade.to_current({"entries": entries})["entries"]
    assert entries == before
    assert {name: Decoder({}).decode(entry["notes"]) for name, entry in upgraded.items()} == {
        **notes,
        "old": {"epochs": 3, "epoch": 0, "batch": 0, "metric replicas": {}},
    }
