"""Which saves a run makes by itself, which ones it keeps, and which one it goes on from."""

import shutil
import sys
import tracemalloc

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, ReproWarning
from tests.harness import files
from tests.harness.numpy_job import finish, new_run, train


def stored(path, **which):
    return dist_repro.load(path, **which)["weights"].tobytes()


@pytest.mark.parametrize("save_every", [None, 4, "10m"])
@pytest.mark.parametrize("ending", ["close", "with", "sys.exit(0)"])
def test_a_job_that_ends_well_saves_its_last_step(tmp_path, save_every, ending):
    run, state = new_run(tmp_path, save_every=save_every)
    if ending == "close":
        weights = train(run, state, 6)
        run.close()
    else:
        with pytest.raises(SystemExit) if ending != "with" else run, run:
            weights = train(run, state, 6)
            if ending != "with":
                sys.exit(0)
    assert stored(tmp_path) == weights and finish(tmp_path, 6) == (6, weights)


def test_closing_writes_nothing_twice_and_nothing_after_an_error(tmp_path):
    run, state = new_run(tmp_path, save_every=3)
    train(run, state, 3)
    written = files.file_of(tmp_path, 3, "manifest").stat()
    run.close()
    with new_run(tmp_path)[0] as reader:
        reader.resume()
    run, state = new_run(tmp_path)
    with pytest.raises(KeyError), run:
        run.resume()
        train(run, state, 5)
        raise KeyError
    assert files.checkpoints(tmp_path) == ["step-000000000003"]
    assert files.file_of(tmp_path, 3, "manifest").stat().st_ino == written.st_ino


def test_closing_after_a_look_at_old_steps_leaves_the_later_checkpoints_alone(tmp_path):
    _, weights = finish(tmp_path, 6, save_every=1, keep=None)
    run, state = new_run(tmp_path, keep=1)
    with run:
        run.resume(step=2)
        train(run, state, 4)
    assert files.saved_steps(tmp_path) == [1, 2, 3, 4, 5, 6] and finish(tmp_path, 6) == (6, weights)
    assert stored(tmp_path / "checkpoints" / "extra-step-000000000004-1") == state["weights"].tobytes()


def spoil_from(state, first, value):
    return lambda step: step >= first and state["weights"].__setitem__(step, value)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("masked", [False, True])
def test_the_last_finite_checkpoint_outlives_pruning_and_is_named(tmp_path, value, masked):
    def launch(total):
        run, state = new_run(tmp_path, save_every=2, keep=2)
        state["weights"][-1] = -np.inf if masked else 0
        run.resume()
        train(run, state, total, spoil_from(state, 5, value))

    launch(4)
    launch(12)
    assert files.saved_steps(tmp_path) == [4, 10, 12]
    with pytest.warns(ReproWarning, match=r"step 12.*NaN or infinite.*step-0+4\b.*resume\(step=4\)"):
        launch(16)
    assert files.saved_steps(tmp_path) == [4, 14, 16]
    assert new_run(tmp_path)[0].resume(step=4) == 4


def test_an_infinite_best_loss_or_mask_keeps_nothing(tmp_path):
    for total in 4, 8:
        run, state = new_run(tmp_path, save_every=1, keep=1)
        state["weights"][0], state["counters"]["best"] = -np.inf, float("inf")
        run.resume()
        train(run, state, total)
    assert files.saved_steps(tmp_path) == [8]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_search_for_nan_copies_no_finite_array(tmp_path, dtype):
    dist_repro.init(0)
    weights = np.ones(1 << 23, dtype)
    with dist_repro.Run(tmp_path, {"weights": weights, "empty": weights[:0].copy()}) as run:
        tracemalloc.start()
        try:
            run.save()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < weights.nbytes / 2


def save_swapped(run, state, **options):
    kept = state["weights"].copy()
    state["weights"][:] = 7
    where = run.save(**options)
    state["weights"][:] = kept
    return where


SWAPPED = np.full(50, 7.0).tobytes()


@pytest.mark.parametrize("tag", [None, "average"])
@pytest.mark.parametrize("save_every", [3, 4])
@pytest.mark.parametrize("goes_on", [False, True])
def test_swapped_weights_stay_readable_and_are_never_trained_on(tmp_path, caplog, tag, save_every, goes_on):
    run, state = new_run(tmp_path / "a", save_every=save_every)
    train(run, state, 4)
    where = save_swapped(run, state, tag=tag)
    train(run, state, 4 + goes_on)
    assert stored(where) == stored(tmp_path / "a", step=4, tag=tag) == SWAPPED
    start = 4 if goes_on else save_every
    assert finish(tmp_path / "a", 9) == (start, finish(tmp_path / "b", 9)[1])
    assert ("other weights than its last step had left" in caplog.text) == (start == 3)


@pytest.mark.parametrize("tag", [None, "average"])
def test_so_do_weights_that_are_swapped_inside_a_step(tmp_path, tag):
    run, state = new_run(tmp_path / "a")
    train(run, state, 4, lambda step: step == 3 and save_swapped(run, state, tag=tag))
    assert stored(tmp_path / "a", tag=tag) == SWAPPED
    assert finish(tmp_path / "a", 9) == (4, finish(tmp_path / "b", 9)[1])


def test_a_finished_job_that_is_launched_again_to_export_keeps_its_checkpoint(tmp_path):
    _, weights = finish(tmp_path, 4, save_every=4)
    for _ in range(2):
        run, state = new_run(tmp_path)
        run.resume()
        save_swapped(run, state, tag="average")
        run.close()
    assert len(files.checkpoints(tmp_path)) == 2 and stored(tmp_path, tag="average") == SWAPPED
    assert finish(tmp_path, 4) == (4, weights)


def test_weights_that_change_for_good_between_steps_are_gone_on_from(tmp_path):
    def launch(path, total):
        run, state = new_run(path, keep=2)
        for step in range(run.resume(), total):
            train(run, state, step + 1)
            if step < total - 1 or total == 9:
                state["weights"] *= 0.5
                assert stored(run.save()) == state["weights"].tobytes()
        return state["weights"].tobytes()

    launch(tmp_path / "a", 6)
    assert files.saved_steps(tmp_path / "a") == [4, 5] and len(files.checkpoints(tmp_path / "a")) == 4
    assert launch(tmp_path / "a", 9) == launch(tmp_path / "b", 9)


def through(items):
    """As a progress bar does."""
    try:
        for item in items:  # noqa: UP028
            yield item
    finally:
        pass


@pytest.mark.parametrize("wrap", [iter, through])
@pytest.mark.parametrize("ending", ["save", "close"])
@pytest.mark.parametrize("save_every", [2, None])
def test_half_a_step_is_never_gone_on_from(tmp_path, wrap, ending, save_every):
    run, state = new_run(tmp_path / "a", save_every=save_every)
    train(run, state, 3)
    try:
        for _ in wrap(run.steps(9)):
            state["weights"] += 1
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    getattr(run, ending)()
    assert stored(tmp_path / "a") == state["weights"].tobytes()
    if save_every:
        assert finish(tmp_path / "a", 9) == (2, finish(tmp_path / "b", 9)[1])
    else:
        with pytest.raises(ReproError, match=r"extra-step-0+4-1 was saved after half a step.*source="):
            finish(tmp_path / "a", 9)


@pytest.mark.parametrize("wrap", [iter, through])
def test_a_step_that_ends_in_a_break_is_whole(tmp_path, wrap):
    run, state = new_run(tmp_path)
    for step in wrap(run.steps(9)):
        state["weights"] += 1
        if step == 2:
            break
    run.close()
    assert files.checkpoints(tmp_path) == ["step-000000000003"]


def test_a_save_inside_a_step_that_fails_is_passed_over(tmp_path):
    run, state = new_run(tmp_path / "a", save_every=2)
    with pytest.raises(KeyboardInterrupt):
        train(run, state, 9, lambda step: step == 3 and run.save() and signal_interrupt())
    assert finish(tmp_path / "a", 9) == (2, finish(tmp_path / "b", 9)[1])


def signal_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("leave", ["break", "exit"])
def test_a_script_that_saves_and_leaves_at_a_time_limit_gets_on(tmp_path, leave):
    def limited():
        run, state = new_run(tmp_path)
        for _ in run.steps(9):
            state["weights"] += 1
            run.save()
            if leave == "exit":
                sys.exit(0)
            break
        sys.exit(0)

    with pytest.raises(SystemExit):
        limited()
    with pytest.warns(ReproWarning, match="saved inside a step"):
        assert new_run(tmp_path)[0].resume() == 1


def from_source(path, source, total, seed=1, **options):
    run, state = new_run(path, seed=seed, save_every=2)
    return run.resume(source=source, **options), train(run, state, total)


@pytest.mark.parametrize("since", ["nothing", "removed", "moved", "trained on"])
def test_a_requeued_job_goes_on_from_its_own_checkpoint(tmp_path, since):
    base = tmp_path / "base"
    finish(base, 3, save_every=3)
    _, expected = from_source(tmp_path / "straight", base, 12, seed=2, exact=False)
    assert from_source(tmp_path / "a", base, 7, seed=2, exact=False)[0] == 3
    if since == "removed":
        shutil.rmtree(base)
    elif since == "moved":
        base = base.rename(tmp_path / "elsewhere")
    elif since == "trained on":
        finish(base, 30, save_every=3)
    assert from_source(tmp_path / "a", base, 9, seed=2, exact=False)[0] == 6
    assert from_source(tmp_path / "a", base, 12, seed=2, exact=False) == (8, expected)


def test_another_source_is_still_gone_to(tmp_path):
    finish(tmp_path / "base", 4, save_every=2)
    from_source(tmp_path / "a", tmp_path / "base", 8)
    with pytest.warns(ReproWarning, match="superseded"):
        assert from_source(tmp_path / "a", tmp_path / "base", 4, step=2)[0] == 2


def test_a_source_whose_newest_save_is_in_doubt_must_be_named_exactly(tmp_path):
    run, state = new_run(tmp_path / "base", save_every=2)
    train(run, state, 3)
    where = save_swapped(run, state)
    with pytest.raises(ReproError, match=r"source=.*extra-step.*step=2"):
        from_source(tmp_path / "a", tmp_path / "base", 3)
    assert from_source(tmp_path / "a", where, 3) == (3, SWAPPED)
    assert from_source(tmp_path / "b", tmp_path / "base", 2, step=2)[0] == 2
