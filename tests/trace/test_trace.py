"""Writing, checking and comparing traces, in one process with no framework."""

import dataclasses
import errno
import random
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.trace import fingerprints, segments
from tests.harness import files
from tests.harness.cli import diff, found, here


def train(path, total, *, seed=1, kick_at=None, name="loss", resume=(), **options):
    dist_repro.init(seed)
    weights = np.zeros(4)
    run = Run(path, {"weights": weights}, **{"save_every": 4, **options})
    run.resume(**dict(resume))
    for step in run.steps(total):
        weights += np.random.rand(4) + (1e-9 if step == kick_at else 0)
        run.log(**{name: weights.sum()})
    return run


@pytest.fixture
def a(tmp_path):
    return train(tmp_path / "a", 10).path


def steps_file(path):
    return sorted(path.glob("trace/*/*.steps"))[-1]


def test_runs_are_compared_over_the_steps_that_they_share(a, tmp_path):
    train(tmp_path / "short", 6)
    train(tmp_path / "late", 12, resume={"source": a, "step": 8})
    train(tmp_path / "other", 12, kick_at=7, save_every=3)
    assert [(r["verdict"], r["steps"]) for r in (diff(a, tmp_path / n) for n in ("short", "late"))] == [
        ("identical", 6),
        ("identical", 2),
    ]
    assert found(diff(a, tmp_path / "other"))[:3] == (7, [0], "logged")
    assert "no step of the same rank in common" in diff(tmp_path / "short", tmp_path / "late")["reason"]


def test_another_seed_is_named(a, tmp_path):
    report = diff(a, train(tmp_path / "b", 3, seed=2**70).path)
    assert (found(report), report["seeds"]) == ((0, [0], "generators", "seed"), ["1", str(2**70)])


def test_with_nothing_logged_a_difference_shows_at_the_next_save(a, tmp_path):
    for kick_at, seen_at in (6, 7), (5, 5):  # the two steps after a save record the weights too
        report = diff(a, train(tmp_path / str(kick_at), 10, kick_at=kick_at, name="other").path)
        assert (found(report)[:3], report["first_difference"]["names"]) == ((seen_at, [0], "state"), ["weights"])


def test_a_resume_only_appends_and_checks_the_steps_that_it_repeats(a, tmp_path):
    straight = train(tmp_path / "straight", 11).path
    before = files.contents(a / "trace")
    train(a, 11)
    assert before.items() < files.contents(a / "trace").items()
    assert diff(a, straight)["steps"] == 11
    recorded = files.contents(a)
    for _ in range(2):
        with pytest.raises(ReproError, match=r"Step 9 differs from its first record on rank 0, in the logged"):
            train(a, 11, kick_at=9)
    assert {**files.contents(a), "lock": None}.keys() == {**recorded, "lock": None}.keys()
    assert diff(a, straight)["verdict"] == "identical"


def test_an_inexact_resume_is_not_checked(a, tmp_path):
    train(a, 11, kick_at=8, resume={"exact": False})
    assert found(diff(a, train(tmp_path / "b", 11).path))[0] == 8


def test_a_kill_at_any_byte_leaves_a_usable_trace(a, tmp_path):
    whole, b = steps_file(a).read_bytes(), shutil.copytree(a, tmp_path / "b")
    header = whole.index(b"\n") + 1
    for size in [0, header - 9, *range(len(whole) - 120, len(whole), 7)]:
        steps_file(b).write_bytes(whole[:size])
        report, lines = diff(a, b), whole[:size].count(b"\n")
        assert (report["verdict"], report.get("steps")) == (("identical", lines - 1) if lines else ("unusable", None))
    train(b, 10)
    assert diff(a, b)["steps"] == 10


def test_damage_is_no_divergence(a, tmp_path):
    b, choose = shutil.copytree(a, tmp_path / "b"), random.Random(0)
    whole = steps_file(a).read_bytes()
    for bit in choose.sample(range(8 * len(whole) - 8), 60):
        steps_file(b).write_bytes(whole)
        files.flip_bit(steps_file(b), bit)
        assert "damaged" in diff(a, b)["reason"]


def test_an_interrupted_step_leaves_no_record(tmp_path):
    run = train(tmp_path, 4)
    with pytest.raises(KeyboardInterrupt):
        for _ in run.steps(9):
            raise KeyboardInterrupt
    assert steps_file(tmp_path).read_bytes().count(b"\n") == 1 + 4
    assert train(tmp_path, 6).steps_done == 6


def test_a_job_that_only_reads_leaves_the_trace_alone(a):
    before = files.contents(a / "trace")
    train(a, 0, resume={"step": 4}).log(accuracy=0.5)
    assert files.contents(a / "trace") == before


def test_values_logged_between_steps_are_compared(tmp_path):
    for name, accuracy in [("a", 0.0), ("b", -0.0)]:
        train(tmp_path / name, 3).log(self=float("nan"), accuracy=accuracy)
    report = diff(tmp_path / "a", tmp_path / "b")
    assert (found(report)[0], report["first_difference"]["names"]) == (3, ["accuracy"])


def test_without_a_trace_the_checkpoints_are_compared(a, tmp_path, monkeypatch):
    train(tmp_path / "b", 10, trace=False, kick_at=1)
    monkeypatch.setenv("DIST_REPRO_TRACE", "off")
    train(tmp_path / "c", 10)
    assert list(tmp_path.glob("*/trace")) == [a / "trace"]
    assert diff(a, tmp_path / "c")["verdict"] == "identical"
    (value,) = diff(a, tmp_path / "b")["values"]
    assert value == {
        "path": "state['weights']",
        "ranks": [0],
        "detail": "float64 (4,), 4 of 4 elements, by at most 1e-09",
    }


def test_what_diff_cannot_use(a, tmp_path):
    checkpoints = sorted(a.glob("checkpoints/*"))
    assert found(diff(*checkpoints))[3] == "step"
    assert "does not exist" in diff(a, tmp_path / "nowhere")["reason"]
    assert "One is a checkpoint" in diff(a, checkpoints[0])["reason"]
    assert "nothing to compare" in diff(a, tmp_path)["reason"]
    files.flip_bit(files.file_of(a, 8, "tensors"))
    assert "checksum" in diff(*checkpoints)["reason"]


@pytest.mark.parametrize(("option", "variable"), [("yes", ""), (5, ""), (True, "3-5"), (True, "1")])
def test_bad_trace_options(tmp_path, monkeypatch, option, variable):
    monkeypatch.setenv("DIST_REPRO_TRACE", variable)
    with pytest.raises(ReproError, match="steps to trace in detail"):
        train(tmp_path, 1, trace=option)


def test_a_full_disk_ends_the_trace_but_not_the_run(tmp_path, monkeypatch):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(segments, "_append", full)
    with pytest.warns(ReproWarning, match="Cannot write the trace") as said:
        train(tmp_path, 8)
    assert (len(said), files.saved_steps(tmp_path)) == (1, [4, 8])


def test_marks_tell_values_apart():
    pair = dataclasses.make_dataclass("Pair", ["x", "y"])

    def values():
        array = np.arange(6.0)
        plain = [1, 1.0, "1", b"1", [1, 2], [2, 1], {"x": 1}, {"y": 1}, {1, 3}, object()]
        arrays = [array, array[::2], array.reshape(2, 3), array.astype("f4"), np.array(["a", None]), np.zeros(0)]
        return [*plain, *arrays, pair(array, 1), pair(array, 2)]

    first, second = ([fingerprints.of(value).result() for value in values()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)


def test_users_text_stays_text(tmp_path):
    name = '</title><script>alert("x")</script>[bold]\x1b[31m&'
    a, b = (train(tmp_path / f"<img src={n}>", 10, name=name, kick_at=n).path for n in (3, 5))
    done = here("diff", a, b, "--html", tmp_path / "page.html")
    assert done.exit_code == 1 and "[bold]" in done.output and "\x1b" not in done.output
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert name in texts and str(a) in texts and any("on a log scale" in text for text in texts)
    assert {"svg", "rect", "polyline"} <= tags and not tags & {"script", "img", "src", "href"}
