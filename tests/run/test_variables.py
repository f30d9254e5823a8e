"""The loop's variables: which come back, which do not, and what stops a run."""

import functools
import io
import itertools
import json
import os
import queue
import random
import signal
import sqlite3
import time
from contextlib import closing, suppress
from fractions import Fraction

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.run import gap_start
from tests.harness import files, legs
from tests.harness.cli import here


class Killed(Exception):
    """Leaves the job with only its checkpoints to show for it."""


def new_run(path, state=None, **options):
    dist_repro.init(1)
    run = Run(path, state or {}, **{"save_every": 1, **options})
    run.resume()
    return run


def die(run, at):
    if run.steps_done == at:
        raise Killed


def resumed(script, path, at, **edits):
    with pytest.raises(Killed):
        script(path, at)
    return script(path, None, **edits)


def variables(path):
    return json.loads(here("inspect", "--json", path).output)["checkpoints"][-1]["variables"]


def test_they_are_named_in_the_log_and_by_inspect_and_settings_can_be_edited(tmp_path, caplog):
    def train(path, at, every=2, total=6):
        run, count, logged = new_run(path), Fraction(0), []
        for step in run.steps(total):
            die(run, at)
            count += Fraction(1, 3)
            if step % every == 0:
                logged.append(step)
        return count, logged

    assert resumed(train, tmp_path, 4, every=3, total=10) == (Fraction(10, 3), [0, 2, 6, 9])
    assert [one.message for one in caplog.records] == [
        "dist_repro: the resume at step 4 put back train:count, train:logged."
    ]
    assert variables(tmp_path) == ["train:count", "train:logged"]
    assert "train:count, train:logged" in here("inspect", tmp_path).output


def test_what_belongs_to_the_launch_starts_again(tmp_path):
    def train(path, at):
        run, retries, warmed_up, file = new_run(path, exempt="retries"), 0, False, None
        last = began = time.monotonic()
        for _ in run.steps(6):
            if not warmed_up:
                os.mkdir(tmp_path / f"warmed up at {run.steps_done}")
                warmed_up = True
            assert began <= last
            die(run, at)
            file = file or open(os.devnull, "w")  # noqa: SIM115
            retries, last = retries + 1, time.monotonic()
        return retries

    assert resumed(train, tmp_path / "run", 4) == 2 and variables(tmp_path / "run") == []
    assert sorted(path.name for path in tmp_path.glob("warmed*")) == ["warmed up at 0", "warmed up at 4"]


def test_a_secret_is_not_among_them(tmp_path):
    def train(path, at):
        run, api_key, session = new_run(path), None, {"calls": 0, "password": None}
        for step in run.steps(4):
            die(run, at)
            assert step in (0, 2) or api_key
            api_key = session["password"] = f"hunter2-and-{step}"
            session["calls"] += 1
        return session["calls"]

    assert resumed(train, tmp_path, 2) == 4 and variables(tmp_path) == ["train:session"]
    assert not any(b"hunter2" in data for data in files.contents(tmp_path).values())


def test_a_checkpoint_holds_no_batch_output_or_dataset(tmp_path):
    run, data, total = new_run(tmp_path), np.ones((8, 100_000)), 0.0
    for _ in run.epochs(2):
        for batch in run.steps(data):
            output = batch * data[0]
            total += output.sum()
    assert sum(map(len, files.contents(tmp_path / "checkpoints").values())) < 200_000


def test_a_few_changed_values_in_a_large_array_come_back(tmp_path):
    def train(path, at):
        run, weights = new_run(path), np.zeros(1_000_003)
        for step in run.steps(4):
            die(run, at)
            weights[step + 7] += 1
        return weights.sum()

    assert resumed(train, tmp_path, 3) == 4


def test_a_sum_that_is_waiting_on_the_stack_comes_back(tmp_path):
    def one_epoch(run, at):
        own = 0
        for item in run.steps([1, 2, 3]):
            die(run, at)
            own += item
        return own

    def train(path, at):
        run, total = new_run(path), 0
        for _ in run.epochs(3):
            total += one_epoch(run, at)
        return total

    assert resumed(train, tmp_path, 7) == 18


@pytest.mark.parametrize("gather", ["list", "sum", "append"])
def test_an_epoch_that_is_a_comprehension_is_repeated_whole(tmp_path, gather):
    def train(path, at):
        run, total, lists = new_run(path), 0, []
        for _ in run.epochs(3):
            if gather == "list":
                items = [die(run, at) or item for item in run.steps([1, 2, 3])]
                total += sum(items)
            elif gather == "append":
                lists.append([die(run, at) or item for item in run.steps([1, 2, 3])])
            else:
                own = sum(die(run, at) or item for item in run.steps([1, 2, 3]))
                total += own
        return total + sum(map(sum, lists))

    assert resumed(train, tmp_path, 5) == 18


def test_a_generator_expression_may_hold_both_loops(tmp_path):
    run = new_run(tmp_path)
    assert sum(item for _ in run.epochs(2) for item in run.steps([1, 2, 3])) == 12
    run.close()


def test_a_while_loop_that_counts_at_its_top_enters_its_last_epoch_again(tmp_path):
    def train(path, at):
        dist_repro.init(1)
        epoch, seen = 0, []
        run = Run(path, {}, save_every=1)
        run.resume()
        while epoch < 3:
            epoch += 1
            for item in run.steps(["a", "b"]):
                die(run, at)
                seen.append(f"{item}{epoch}")
        return seen

    assert resumed(train, tmp_path, 5) == ["a1", "b1", "a2", "b2", "a3", "b3"]


@pytest.mark.parametrize("inside", [True, False], ids=["closed in the function", "closed by its caller"])
def test_a_finished_job_has_its_variables_and_trains_on_to_a_larger_total(tmp_path, inside):
    def train(run, epochs):
        scores, total = [], 0
        for epoch in run.epochs(epochs):
            for item in run.steps([1, 2]):
                total += item
            scores.append((epoch, total))
        total /= 2
        if inside:
            run.close()
        return scores, total

    def launch(path, epochs):
        with new_run(path, save_every=None, config={"num_epochs": epochs}) as run:
            return train(run, epochs)

    assert launch(tmp_path / "a", 2) == launch(tmp_path / "a", 2) == ([(0, 3), (1, 6)], 3)
    assert launch(tmp_path / "a", 4) == launch(tmp_path / "b", 4)


def test_phases_in_turn_keep_the_result_of_the_first(tmp_path):
    def phase(run, items, scale, at):
        total = 0.5
        for item in run.steps(items):
            die(run, at)
            total += item * scale
        return total

    def train(path, at):
        run, warm = new_run(path), 0.5
        for item in run.steps([1, 2, 3]):
            warm += item
        return phase(run, [4, 5, 6], warm, at), run.steps_done

    assert resumed(train, tmp_path, 5) == (0.5 + 15 * 6.5, 6)


@pytest.mark.parametrize("where", ["first", "middle", "last"])
@pytest.mark.parametrize("head", ["epochs", "range", "a variable"])
def test_a_save_anywhere_after_the_inner_loop_is_resumed_exactly(tmp_path, where, head):
    def train(path, at):
        run = new_run(path, state := {"w": np.ones(1)}, save_every=None)
        start, rate, best = run.steps_done // 2, 1.0, 0.0
        epochs = run.epochs(4) if head == "epochs" else range(run.steps_done // 2 if head == "range" else start, 4)
        for _ in epochs:
            for item in run.steps([1, 2]):
                state["w"] += item * rate + best
            for place in "first", "middle", "last":
                if where == place:
                    run.save()
                    die(run, at)
                if place == "first":
                    rate *= 0.5
                elif place == "middle":
                    best = max(best, state["w"][0])
        return state["w"][0], best

    assert resumed(train, tmp_path / "a", 6) == train(tmp_path / "b", None)


def test_a_save_that_ends_its_loops_body_is_gone_on_from(tmp_path):
    def train(path, at):
        run = new_run(path, state := {"w": np.ones(1)}, save_every=None)
        start, rate = run.steps_done, 1.0
        for _ in run.epochs(4):
            rate *= 0.5
            state["w"] *= 3
            for _ in run.steps([1, 2]):
                state["w"] += rate
            run.save()
            print(state)
            die(run, at)
        return start, state["w"][0]

    assert resumed(train, tmp_path / "a", 2) == (2, train(tmp_path / "b", None)[1])


def test_a_change_before_the_loop_is_undone_unless_it_is_saved(tmp_path):
    def train(path, at, change=lambda run, settings: None):
        run, total = new_run(path, {"settings": (settings := {"rate": 1})}), 0
        change(run, settings)
        for _ in run.steps(4):
            die(run, at)
            total += settings["rate"]
        return total

    assert resumed(train, tmp_path / "a", 2, change=lambda run, settings: settings.update(rate=10)) == 4
    assert resumed(train, tmp_path / "b", 2, change=lambda run, settings: (settings.update(rate=10), run.save())) == 22


def test_a_new_run_from_anothers_checkpoint_may_change_its_weights(tmp_path):
    list(new_run(tmp_path / "a", {"w": np.ones(1)}).steps(2))
    run = Run(tmp_path / "b", {"w": (w := np.zeros(1))})
    run.resume(source=tmp_path / "a", exact=False)
    w *= 5
    assert [w[0] for _ in run.steps(3)] == [5]


def test_a_large_entry_is_read_again_and_not_copied(tmp_path):
    def train(path, at):
        run = new_run(path, {"w": (w := np.ones(1 << 19))})
        for _ in run.epochs(2):
            w *= 2
            assert at or not run._core.guide.way_back or not run._core.guide.way_back.reentry.undo._copies
            for _ in run.steps([1, 2]):
                die(run, at)
                w += 1
        return w[-1]

    assert resumed(train, tmp_path, 3) == 10


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("at", [1, 4, 7, 10, 13])
def test_one_function_that_is_called_from_several_places(tmp_path, at, by_hand):
    def one_pass(run, at, seen, items):
        for item in run.steps(items):
            die(run, at)
            seen.append(item)

    def train(path, at):
        run, seen = new_run(path, save_every=None if by_hand else 1), []
        one_pass(run, at, seen, [1, 2, 3])
        one_pass(run, at, seen, [4, 5, 6])
        for _ in range(max(0, run.steps_done // 3 - 2), 2):
            one_pass(run, at, seen, [7, 8, 9])
            run.save()
        one_pass(run, at, seen, [10, 11, 12])
        return seen

    assert resumed(train, tmp_path, at) == [*range(1, 10), *range(7, 13)]


def test_what_the_epochs_function_has_been_passed_is_refilled(tmp_path):
    def one_epoch(run, at, seen):
        for item in run.steps([1, 2]):
            die(run, at)
            seen.append(item)

    def train(path, at):
        run, seen = new_run(path, save_every=None), []
        for _ in range(run.steps_done // 2, 3):
            one_epoch(run, at, seen)
            run.save()
        return seen

    assert resumed(train, tmp_path, 3) == [1, 2] * 3


def test_a_source_that_nothing_can_move_on_stops_the_resume(tmp_path):
    def wrapped(rows):
        for row in rows():
            yield row[0]

    def train(path, at, wrap):
        run = new_run(path)
        with closing(sqlite3.connect(":memory:")) as database:
            for _ in run.steps(wrap(lambda: database.execute("values (1), (2), (3), (4)"))):
                die(run, at)

    for name, wrap in {"Cursor": lambda rows: rows(), "generator": wrapped}.items():
        with pytest.raises(ReproError, match=f"from a {name}, which has started over"):
            resumed(functools.partial(train, wrap=wrap), tmp_path / name, 2)


def test_a_librarys_iterator_stops_the_resume_unless_the_script_moves_it_on(tmp_path):
    def starts_over(path, at):
        run, items = new_run(path), np.nditer(np.arange(9))
        for _ in run.steps(4):
            die(run, at)
            next(items)

    def goes_on(path, at):
        run, total = new_run(path), 0
        items = np.nditer(np.arange(run.steps_done, 9))
        for _ in run.steps(4):
            die(run, at)
            total += int(next(items))
        return total

    with pytest.raises(ReproError, match=r"next\(items\) takes its items from a nditer"):
        resumed(starts_over, tmp_path / "a", 2)
    assert resumed(goes_on, tmp_path / "b", 2) == 6


def test_another_file_under_the_same_variable_stops_the_resume(tmp_path):
    def train(path, at):
        run, file = new_run(path), open(os.__file__)  # noqa: SIM115
        for step in run.steps(4):
            die(run, at)
            file = open(signal.__file__) if step == 1 else file  # noqa: SIM115
            file.readline()

    with pytest.raises(ReproError, match=r"train:file was at a place in the file 'signal\.py'"):
        resumed(train, tmp_path, 3)


def test_what_is_nested_deep_comes_back(tmp_path):
    def train(path, at):
        run, chain = new_run(path, save_every=19), None
        for step in run.steps(40):
            die(run, at)
            chain = [step, chain]
        return chain

    assert resumed(train, tmp_path / "a", 39) == train(tmp_path / "b", None)


@pytest.mark.parametrize("size", [None, 8])
def test_generators_in_a_functions_cache_or_among_its_defaults(tmp_path, size):
    def train(path, at):
        run, total, named = new_run(path), 0, functools.lru_cache(size)(lambda name: random.Random(name))
        draw = lambda generator=random.Random(1): generator.random()  # noqa: B008, E731
        for _ in run.steps(4):
            die(run, at)
            total += named("one").random() + named("other").random() + draw()
        return total

    assert resumed(train, tmp_path / "a", 2) == train(tmp_path / "b", None)


def test_a_queue_and_a_text_in_memory_go_on_where_they_stood(tmp_path):
    def train(path, at):
        run, waiting, text, log, seen = new_run(path), queue.Queue(), io.StringIO("abcdef"), io.StringIO(), []
        for step in run.steps(6):
            die(run, at)
            waiting.put(text.read(1))
            log.write("step")
            seen += [waiting.get()] if step > 1 else []
        return seen, log.getvalue()

    assert resumed(train, tmp_path, 3) == (list("abcd"), "step" * 3)


@pytest.mark.parametrize("at", [2, 4])
def test_a_range_that_the_script_moves_on_is_not_moved_again(tmp_path, at):
    def to_a_total(path, at, total=4):
        run, seen = new_run(path), []
        for step in run.steps(range(run.steps_done, total)):
            die(run, at)
            seen.append(step)
        run.close()
        return seen

    def in_rounds(path, at):
        run, seen = new_run(path), []
        for _ in run.epochs(2):
            for step in run.steps(range(run.steps_done, run.steps_done + 3)):
                die(run, at)
                seen.append(step)
        return seen

    with suppress(Killed):
        to_a_total(tmp_path / "a", at)
    assert to_a_total(tmp_path / "a", None, 4 + at) == list(range(4 + at))  # it is as long as the first
    assert resumed(in_rounds, tmp_path / "b", at) == list(range(6))


@pytest.mark.parametrize("order", [list, sorted])
def test_going_through_a_restored_set_stops_the_resume_unless_it_is_sorted(tmp_path, order):
    def unsorted(path, at):
        run, pool, seen = new_run(path), set(), []
        for step in run.steps(5):
            die(run, at)
            pool.add(80 - 8 * step)
            seen += list(pool)

    def in_order(path, at):
        run, pool, seen = new_run(path), set(), []
        for step in run.steps(5):
            die(run, at)
            pool.add(80 - 8 * step)
            seen += [*sorted(pool), tuple(seen) in pool]
        return seen

    if order is list:
        with pytest.raises(ReproError, match=r"the set `pool`.*sorted\(pool\)"):
            resumed(unsorted, tmp_path, 3)
    else:
        assert resumed(in_order, tmp_path / "a", 3) == in_order(tmp_path / "b", None)


def test_what_cannot_be_stored_stops_the_first_save_and_the_advice_works(tmp_path):
    def train(path, **options):
        run, table = new_run(path, {"w": np.zeros(1)}, **options), None
        for _ in run.steps(3):
            table = table or np.ones(1).flat
        return run.steps_done

    with pytest.raises(ReproError, match=r"cannot store: train:table is a numpy.flatiter.*exempt=\('table',\).*extra-"):
        train(tmp_path / "a")
    assert dist_repro.load(tmp_path / "a")["w"].shape == (1,) and train(tmp_path / "b", exempt=["table"]) == 3


def test_code_that_an_earlier_epoch_has_made_stops_the_resume_until_it_is_accepted(tmp_path, monkeypatch):
    def train(path, at):
        run, scale, total = new_run(path), abs, 0
        for epoch in run.epochs(3):
            if epoch == 1:
                scale = lambda value, factor=2: factor * value  # noqa: E731
            for item in run.steps([1, 2]):
                die(run, at)
                total += scale(item)
        return total

    assert resumed(train, tmp_path / "same epoch", 3) == 15
    with pytest.raises(ReproError, match=r"train:scale was .*<lambda>, and a checkpoint holds no code.*EXACT=0"):
        resumed(train, tmp_path / "later", 5)
    monkeypatch.setenv("DIST_REPRO_EXACT", " Off")
    assert train(tmp_path / "later", None) == 13
    assert any(b'"accepted"' in data for data in files.contents(tmp_path / "later" / "trace").values())


def test_a_stopped_resume_saves_nothing(tmp_path):
    def train(path, at, step=1):
        with new_run(path, {"w": (w := np.zeros(1))}, save_every=2) as run:
            try:
                for _ in run.steps(9):
                    die(run, at)
                    w += step
            finally:
                with suppress(ReproError):
                    run.save()

    with pytest.raises(ReproError, match="Step 2 differs"):
        resumed(train, tmp_path, 3, step=2)
    assert files.checkpoints(tmp_path) == ["step-000000000002"]


@pytest.mark.parametrize(("at", "stops"), [(3, False), (2, True)], ids=["a step to repeat", "none"])
def test_a_changed_environment_stops_a_resume_unless_a_repeated_step_clears_it(tmp_path, monkeypatch, at, stops):
    def train(path, at):
        run = new_run(path, {"w": (w := np.zeros(1))}, save_every=2)
        for _ in run.steps(5):
            die(run, at)
            w += 1
        return w[0]

    with suppress(Killed):
        train(tmp_path, at)
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    if stops:
        with pytest.raises(ReproError, match=r"MKL_CBWR.*No step can be repeated"):
            train(tmp_path, None)
    else:
        assert train(tmp_path, None) == 5


def test_a_script_that_is_edited_before_its_first_save_simply_starts_again(tmp_path):
    def train(path, at, step=1):
        run = new_run(path, {"w": (w := np.zeros(1))}, save_every=9)
        for _ in run.steps(5):
            die(run, at)
            w += step
            run.log(w=w[0])
        return w[0]

    assert resumed(train, tmp_path, 3, step=2) == 10


def test_own_checkpoints_hold_them_too(tmp_path):
    def train(saved=None):
        dist_repro.init(1)
        run, rate, states = Run(None, {"w": (w := np.zeros(1))}, exempt=["states"]), 1.0, []
        if saved:
            run.load_state_dict(saved)
        for _ in run.epochs(3):
            rate *= 0.5
            w *= 2
            for index, item in enumerate(run.steps([1, 2, 3])):
                w += item * rate + index
                states.append(run.state_dict())
        return w[0], states

    straight, states = train()
    assert [train(saved)[0] for saved in states] == [straight] * 9


def test_sigterm_in_a_long_evaluation_saves_in_time_and_the_evaluation_is_repeated(tmp_path, monkeypatch):
    def train(path, stop):
        run = new_run(path, {"w": (w := np.zeros(1))}, save_every=None)
        start, scores = run.steps_done, []
        for epoch in run.epochs(3):
            for item in run.steps([1, 2]):
                w += item + np.random.rand() + len(scores)
            scores.append(np.random.rand())
            w *= 0.5
            if epoch == stop:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(50)
        return start, w[0], scores

    monkeypatch.setattr(gap_start, "_PATIENCE", (0.1, 0.1))
    monkeypatch.setattr(gap_start, "_SHARE", 1)
    (stopped,), (again,), (straight,) = (
        legs.launch(1, train, tmp_path / name, stop) for name, stop in [("a", 1), ("a", None), ("b", None)]
    )
    assert stopped.status == 75 and again.value == (4, *straight.value[1:])


def test_epochs_count_on_and_have_a_length(tmp_path):
    run = new_run(tmp_path)
    assert list(run.epochs(2)) == [0, 1] and len(run.epochs(5)) == 3
    assert list(itertools.takewhile(lambda epoch: epoch < 9, run.epochs(np.int64(4)))) == [2, 3]


@pytest.mark.parametrize("total", [-1, 2.5, "3", None, range(3)])
def test_a_bad_total_of_epochs(tmp_path, total):
    with pytest.raises(ReproError, match=r"total of epochs.*integer"):
        new_run(tmp_path).epochs(total)


@pytest.mark.parametrize("exempt", [3, [3], ["a b"], None])
def test_bad_exempt_names(tmp_path, exempt):
    with pytest.raises(ReproError, match=r"exempt=.*Pass names"):
        new_run(tmp_path, exempt=exempt)


def test_a_bad_value_of_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REPRO_EXACT", "maybe")
    with pytest.raises(ReproError, match=r"DIST_REPRO_EXACT is 'maybe'\. Set it to 0"):
        new_run(tmp_path)
