"""As tests/run/test_generated_scripts.py, with our loaders in many kinds of loop, and with torch's objects."""

import os

import pytest

from tests.harness import scripts
from tests.torch.scripts import LOADERS

CASES = int(os.environ.get("HABIT_CASES", 12))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seeds"), [(1, range(CASES)), (3, range(CASES, CASES + CASES // 6))])
def test_any_habits_in_any_loop(launch, tmp_path, size, seeds):
    # Ranks that each pass over batches by their values would take different numbers of steps.
    shapes = {name: shape for name, shape in LOADERS.shapes.items() if size == 1 or "passed over" not in name}
    problems = scripts.problems(LOADERS._replace(shapes=shapes), tmp_path, seeds, size, launch)
    assert not problems, "\n".join(problems)


@pytest.mark.slow
def test_every_loop_from_the_middle_of_an_epoch(launch, tmp_path):
    plans = [scripts.Plan("function", shape, True, ("a count",), 1, (("SIGKILL", 7),)) for shape in LOADERS.shapes]
    found = {
        plan.shape: scripts.problem(scripts.source(plan, LOADERS), tmp_path / str(index), plan.stops, launch=launch)
        for index, plan in enumerate(plans)
    }
    assert {shape: problem for shape, problem in found.items() if problem} == {}
