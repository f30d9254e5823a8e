"""Scripts that are put together from habits, and stopped by SIGKILL and SIGTERM. Each resumes exactly, and quietly."""

import os

import pytest

from tests.harness import scripts

#: More can be asked for, to search for new faults.
CASES = int(os.environ.get("HABIT_CASES", 16))


@pytest.mark.slow
def test_any_habits_in_any_place(tmp_path):
    problems = scripts.problems(scripts.ROWS, tmp_path, range(CASES))
    assert not problems, "\n".join(problems)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["module", "function", "method"])
def test_all_habits_at_once(tmp_path, place):
    plan = scripts.Plan(place, "enumerate outside", False, tuple(scripts.HABITS), 1, (("SIGKILL", 4), ("SIGKILL", 12)))
    assert scripts.problem(scripts.source(plan, scripts.ROWS), tmp_path, plan.stops) is None


@pytest.mark.parametrize("habit", ["a count", "a meter", "a closure", "a global of the module"])
def test_without_its_variables_a_script_ends_on_other_bits(tmp_path, monkeypatch, habit):
    monkeypatch.setattr("dist_repro.run.reentry.Reentry._put_back", lambda *_, **__: [])
    plan = scripts.Plan("function", "a list", True, (habit,), 1, (("SIGKILL", 7),))
    assert scripts.problem(scripts.source(plan, scripts.ROWS), tmp_path, plan.stops) == "It has ended on other bits."
