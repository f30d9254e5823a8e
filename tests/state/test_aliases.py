"""What a dict or list in `state` holds may have other names in the script."""

from collections import deque

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.state.aliases import Originals
from tests.harness import files


def train(path, steps):
    dist_repro.init(3)
    weights, mean, losses, recent, seen = np.zeros(3), np.zeros(3), [], deque(maxlen=2), set()
    extra = {
        "pair": (mean, {"losses": losses}),
        ("recent", 1): [recent, seen],
        "best": weights,  # a view at first, and later a copy
        "rebuilt": {"mean": mean},
        "constant": np.broadcast_to(np.ones(1), 3),
    }
    run = Run(path, {"weights": weights, "extra": extra})
    run.resume()
    for step in run.steps(steps):
        weights += np.random.rand(3) - mean + sum(recent) + len(seen)
        mean += 0.1 * weights
        losses.append(float(weights.sum()))
        recent.append(losses[-1])
        seen.add(step)
        extra["rebuilt"] = {"mean": mean}
        if step == 1:
            extra["best"] = weights.copy()
    run.save()
    return [array.tobytes() for array in (weights, mean, extra["best"], extra["pair"][0])], losses, list(recent), seen


def resumed_twice(path):
    train(path, 1)
    train(path, 3)
    return train(path, 6)


def test_other_names_stay_good_and_replaced_items_spoil_nothing(tmp_path):
    assert resumed_twice(tmp_path / "resumed") == train(tmp_path / "straight", 6)


@pytest.mark.parametrize("remaining", [lambda self: [], lambda self: list(self._items)], ids=["none", "all"])
def test_neither_replacing_nor_overwriting_every_item_would_do(tmp_path, monkeypatch, remaining):
    monkeypatch.setattr(Originals, "remaining", remaining)
    monkeypatch.setenv("DIST_REPRO_EXACT", "0")
    assert resumed_twice(tmp_path / "resumed") != train(tmp_path / "straight", 6)


def test_a_container_that_holds_itself_is_refused(tmp_path):
    dist_repro.init(3)
    knot = []
    knot += [knot, knot]
    with pytest.raises(ReproError, match="contains itself"):
        Run(tmp_path, {"knot": knot})


@pytest.mark.parametrize("name", ["counters", "added"])
def test_a_later_change_to_the_mapping_itself_stops_the_run_and_loses_nothing(tmp_path, name):
    dist_repro.init(3)
    state = {"counters": {"best": 0}, "unused": None}
    run = Run(tmp_path, state)
    run.save()
    state[name] = {"best": 1}
    for go_on in run.save, lambda: list(run.steps(1)):
        with pytest.raises(ReproError, match=rf"state\['{name}'\] was set after the Run was made"):
            go_on()
    assert files.checkpoints(tmp_path) == ["extra-step-000000000000-1", "step-000000000000"]
