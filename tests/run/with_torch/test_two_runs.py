"""Two Runs in one process."""

import dist_repro
from dist_repro import Run
from dist_repro.torch import DataLoader
from tests.harness.cli import diff


def train(path, beside=None):
    dist_repro.init(1)
    loader, other = (DataLoader(range(8), batch_size=2, shuffle=True, name=name) for name in "ab")
    run = Run(path, {"loader": loader})
    second = beside and Run(beside, {"loader": other}, trace=False)
    positions, others = [], iter(other)
    for _ in loader:
        if second:
            before = loader.state_dict()
            next(others)
            with second.step():
                pass
            assert loader.state_dict() == before
            next(iter(other))
        with run.step():
            pass
        positions.append(other.state_dict()["position"])
    return positions


def test_neither_touches_the_others_loader_or_trace(tmp_path):
    train(tmp_path / "alone")
    assert train(tmp_path / "a", tmp_path / "b") == [1, 2, 3, 4]
    assert diff(tmp_path / "alone", tmp_path / "a")["verdict"] == "identical"
    (alone,), (beside,) = ((tmp_path / name).glob("trace/*/*.steps") for name in ("alone", "a"))
    assert alone.read_bytes() == beside.read_bytes()


def test_a_loader_in_both_states_follows_both(tmp_path):
    dist_repro.init(1)
    loader = DataLoader(range(8), batch_size=2)
    runs = [Run(tmp_path / name, {"loader": loader}) for name in "ab"]
    for _, _ in zip(range(3), loader):
        for run in runs:
            with run.step():
                pass
            if run.steps_done == 2:
                run.save()
    assert [dist_repro.load(run.path)["loader"]["position"] for run in runs] == [2, 2]
