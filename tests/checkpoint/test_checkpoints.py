"""Saving, choosing, damaging and pruning checkpoints, in one process with no framework."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from tests.harness import files
from tests.harness.numpy_job import new_run, train


@pytest.fixture
def trained(tmp_path):
    """Checkpoints of steps 2, 4 and 6, and the weights after 6."""
    return train(*new_run(tmp_path, save_every=2), 6)


@pytest.mark.parametrize("stem", ["manifest", "state", "tensors"])
@pytest.mark.parametrize("damage", [files.remove, files.cut_short, files.flip_bit])
def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(tmp_path, trained, stem, damage):
    victim = files.file_of(tmp_path, 6, stem)
    damage(victim)
    run, state = new_run(tmp_path)
    with pytest.warns(ReproWarning, match=victim.name):
        assert run.resume() == 4
    assert train(run, state, 6) == trained
    assert files.checkpoints(tmp_path)[0] == "damaged-step-000000000006-1"


def test_every_flipped_bit_of_a_manifest_is_damage(tmp_path, trained):
    from dist_repro.checkpoint import manifest

    data = files.file_of(tmp_path, 6, "manifest").read_bytes()
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(manifest.Damaged):
            manifest.parse(bytes(flipped), "it")


def test_with_no_whole_checkpoint_every_attempt_fails(tmp_path, trained):
    for step in (2, 4, 6):
        files.flip_bit(files.file_of(tmp_path, step, "tensors"))
    before = files.contents(tmp_path)
    for _ in range(2):
        with pytest.raises(ReproError, match=r"No whole checkpoint.*backup"):
            new_run(tmp_path)[0].resume()
    assert files.contents(tmp_path) == before


@pytest.mark.parametrize("sealed", [True, False])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, trained, sealed):
    path = files.file_of(tmp_path, 6, "manifest")
    rest = path.read_text().split("\n", 1)[1].replace('"version": 3', '"version": 4')
    path.write_text(f'{{"checksum": "{xxhash.xxh3_128_hexdigest(rest.encode())}",\n{rest}' if sealed else "{" + rest)
    before = files.contents(tmp_path)
    for read in (new_run(tmp_path)[0].resume, lambda: dist_repro.load(tmp_path)):
        with pytest.raises(ReproError, match=r"format 4.*Upgrade"):
            read()
    assert files.contents(tmp_path) == before


def test_other_tools_can_read_the_files(tmp_path, trained):
    assert json.loads(files.file_of(tmp_path, 6, "manifest").read_text())["step"] == 6
    shared = files.file_of(tmp_path, 6, "state").read_text().splitlines()[0]
    node = json.loads(shared)["base"]["entries"]["weights"]["state"]
    assert safetensors.numpy.load_file(files.file_of(tmp_path, 6, "tensors"))[node["data"]].tobytes() == trained


def test_pruning_spares_tags_and_users_files(tmp_path):
    run, state = new_run(tmp_path, save_every=1, keep=2)
    train(run, state, 1)
    run.save(tag="best")
    run.save()
    train(run, state, 2)
    (tmp_path / "checkpoints" / "step-000000000002" / "notes.txt").write_text("mine")
    train(run, state, 7)
    assert files.saved_steps(tmp_path) == [1, 2, 6, 7]
    assert dist_repro.load(tmp_path, tag="best")["counters"] == {"seen": 1}


@pytest.mark.parametrize("failing", range(4))
def test_saving_a_step_again_replaces_it_or_leaves_it_whole(tmp_path, monkeypatch, failing):
    run, state = new_run(tmp_path)
    run.save()
    state["counters"]["losses"] = np.ones(3)
    replace, calls = os.replace, iter(range(9))

    def unreliable(source, target):
        if "step-" in str(target) and next(calls) == failing:
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", unreliable)
    if failing < 3:
        with pytest.raises(ReproError, match=r"No space left.*unharmed"):
            run.save()
    else:
        assert len(list(run.save().iterdir())) == 3
    assert ("losses" in dist_repro.load(tmp_path)["counters"]) == (failing == 3)
    assert files.checkpoints(tmp_path) == ["step-000000000000"]


def test_going_back_sets_the_later_checkpoints_aside_at_the_first_save(tmp_path, trained):
    run, state = new_run(tmp_path, save_every=3, keep=1)
    assert run.resume(step=2) == 2
    assert files.saved_steps(tmp_path) == [2, 4, 6]
    with pytest.warns(ReproWarning, match=r"\[4, 6\].*superseded"):
        train(run, state, 3)
    assert files.saved_steps(tmp_path) == [3]
    assert dist_repro.load(tmp_path / "checkpoints" / "superseded-step-000000000006-1")["weights"].tobytes() == trained


def test_another_run_or_one_checkpoint_as_the_source(tmp_path, trained):
    before = files.contents(tmp_path / "checkpoints")
    for name, choice in enumerate([{"source": tmp_path, "step": 4}, {"source": files.file_of(tmp_path, 4, "").parent}]):
        run, state = new_run(tmp_path / str(name), save_every=1)
        assert run.resume(**choice) == 4
        assert train(run, state, 6) == trained
    assert files.contents(tmp_path / "checkpoints") == before


@pytest.mark.parametrize("choice", [{"step": 3}, {"tag": "best"}, {"source": "nowhere"}])
def test_asking_for_an_absent_checkpoint_is_no_fresh_start(tmp_path, trained, choice):
    with pytest.raises(ReproError, match="There is no checkpoint"):
        new_run(tmp_path)[0].resume(**choice)


def test_forgetting_to_resume_overwrites_nothing(tmp_path, trained):
    before = files.contents(tmp_path)
    with pytest.raises(ReproError, match=r"Call run\.resume\(\)"):
        train(*new_run(tmp_path, save_every=1), 1)
    assert files.contents(tmp_path) == before


def test_another_seed_needs_the_opt_in(tmp_path, trained):
    run, state = new_run(tmp_path, seed=2)
    with pytest.raises(ReproError, match=r"seed 1, and this run uses 2.*exact=False"):
        run.resume()
    assert not state["weights"].any()
    assert run.resume(exact=False) == 6
    assert state["weights"].tobytes() == trained


def test_a_drawn_seed_is_stored(tmp_path):
    assert dist_repro.stored_seed(tmp_path) is None
    new_run(tmp_path, seed=None)[0].save()
    assert dist_repro.stored_seed(tmp_path) == dist_repro.current().seed


def test_a_changed_environment_is_listed(tmp_path, trained, monkeypatch):
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    monkeypatch.setattr(np, "__version__", "9.9")
    with pytest.raises(ReproError, match=r"numpy: \S+ -> 9\.9; MKL_CBWR: None -> COMPATIBLE"):
        new_run(tmp_path)[0].resume()


def test_an_upgrade_of_dist_repro_raises_no_alarm(tmp_path, trained, monkeypatch):
    monkeypatch.setattr("dist_repro.startup.environments.__version__", "9.0.0")
    assert new_run(tmp_path)[0].resume() == 6


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weights": np.zeros(50)}, r"holds \['counters', 'weights'\], and `state` holds \['weights'\]"),
        ({"counters": {}, "weights": np.zeros(5)}, r"state\['weights'\].*was float64 \(50,\) and is float64 \(5,\)"),
        ({"counters": [], "weights": np.zeros(50)}, "was a dict and is a list"),
    ],
)
def test_a_state_that_does_not_match_is_refused_untouched(tmp_path, trained, state, message):
    before = repr(state), files.contents(tmp_path)
    with pytest.raises(ReproError, match=message):
        Run(tmp_path, state).resume()
    assert (repr(state), files.contents(tmp_path)) == before


def test_an_object_that_loads_badly_is_named(tmp_path):
    class Forgetful:
        count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = float(state["count"])

    dist_repro.init(1)
    Run(tmp_path, {"ema": Forgetful()}).save()
    with pytest.raises(ReproError, match=r"state\['ema'\]\['count'\] is not what was saved"):
        Run(tmp_path, {"ema": Forgetful()}).resume()


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("path", ["runs/a", "~/my runs/café [1] *"])
def test_paths_as_people_write_them(tmp_path, monkeypatch, kind, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    run, state = new_run(kind(path), save_every=1)
    monkeypatch.chdir("/")
    weights = train(run, state, 1)
    monkeypatch.chdir(tmp_path)
    assert files.saved_steps(tmp_path / path.removeprefix("~/")) == [1]
    assert dist_repro.load(kind(path))["weights"].tobytes() == weights
    assert new_run(kind(path))[0].resume() == 1


@pytest.mark.parametrize(("path", "message"), [("", "not a path"), (7, "not a path"), (__file__, "writable directory")])
def test_bad_paths(path, message):
    with pytest.raises(ReproError, match=message):
        new_run(path)
