"""Ways in which a job could lose checkpoints, or be given other ones than it asked for."""

import shutil

import pytest

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.checkpoint import writing
from tests.harness import files
from tests.harness.numpy_job import finish, new_run, train


def test_a_tag_stays_with_its_weights(tmp_path):
    run, state = new_run(tmp_path, keep=1)
    tagged = {}
    train(run, state, 2)
    for tag in "best", "ema", None:
        state["weights"] += 1
        tagged[tag] = state["weights"].tobytes()
        run.save(tag=tag)
    assert dist_repro.load(tmp_path)["weights"].tobytes() == tagged.pop(None)
    train(run, state, 4)
    run.save()
    assert {tag: dist_repro.load(tmp_path, tag=tag)["weights"].tobytes() for tag in tagged} == tagged
    assert run.resume(tag="best") == 2 and state["weights"].tobytes() == tagged["best"]


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(path.with_name("moved"))])
def test_a_job_whose_directory_is_gone_saves_there_no_more(tmp_path, remove):
    run, state = new_run(tmp_path / "run", save_every=2)
    train(run, state, 2)
    remove(tmp_path / "run")
    with pytest.raises(ReproError, match="deleted or moved"):
        train(run, state, 4)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("start", [Run.resume, Run.save])
def test_no_fresh_start_where_the_trace_shows_saves(tmp_path, start):
    finish(tmp_path, 2, save_every=2)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ReproError, match="step 2 was saved, but no checkpoint"):
        start(new_run(tmp_path)[0])


def test_a_run_that_died_before_its_first_save_starts_afresh(tmp_path):
    assert finish(tmp_path, 2) == finish(tmp_path, 2)


def test_a_save_that_could_not_be_read_back_prunes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_HEADER", 10_000)
    dist_repro.init(1)
    run = Run(tmp_path, {"replay": (replay := [])}, keep=1, save_every=1)
    with pytest.raises(ReproError, match="1,000 separate arrays"):
        for step in run.steps(2):
            replay += [number.to_bytes(2, "little") for number in range(1000 * step)]
    assert files.checkpoints(tmp_path) == ["step-000000000001"]


def test_a_densely_cyclic_state_is_refused(tmp_path):
    dist_repro.init(1)
    nodes = [[] for _ in range(30)]
    for node in nodes:
        node += nodes
    with pytest.raises(ReproError, match="contains itself"):
        Run(tmp_path, {"graph": nodes})


def test_typed_input_is_understood_or_refused(tmp_path, monkeypatch):
    folder = tmp_path / "my run"
    for url in folder.as_uri(), f"file://localhost{folder}", type(folder)(f"file://{folder}"):
        assert new_run(url)[0].path == folder
    with pytest.raises(ReproError, match="total such as"):
        new_run(folder)[0].steps("10000")
    monkeypatch.setenv("DIST_REPRO_TRACE", "110:100")
    with pytest.raises(ReproError, match="as in 100:110"):
        new_run(folder)
