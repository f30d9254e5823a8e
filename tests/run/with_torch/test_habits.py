"""Loops that are generated from habits, and stopped in every way. Each is exact and quiet, or else stopped."""

import os

import pytest

from tests.harness import files
from tests.torch import habits

#: More can be asked for, to search for new faults.
CASES = int(os.environ.get("HABIT_CASES", 24))


def problem(launch, path, size, chosen, stop):
    """What is wrong with stopping this script there and starting it again, if anything is."""
    straight = launch(size, habits.train, path / "straight", chosen)
    first = launch(size, habits.train, path / "stopped", chosen, stop)
    saved = max(files.saved_steps(path / "stopped"), default=0)
    second = launch(size, habits.train, path / "stopped", chosen)
    if all("was saved after half a step" in leg.error for leg in second) and stop.point == "start" and not saved:
        return None  # it is stopped, having nothing whole to go on from
    if chosen.mistake == "epochs from 0" and all("has not found its way back" in leg.error for leg in second):
        return None
    if stop.way == "break" and all("run.stop()" in leg.error or (leg.value or [0])[0] == saved for leg in second):
        return None  # the script has ended its epoch by itself, and the job too if that was the last
    if errors := [leg.error for leg in (*straight, *second) if leg.status]:
        return errors[0]
    if told := [message for leg in (*straight, *first, *second) for message in leg.warnings]:
        return f"A warning: {told[0]}"
    return None if [leg.value for leg in second] == [leg.value for leg in straight] else "It has ended on other bits."


@pytest.mark.parametrize(
    ("size", "mistakes", "count"), [(1, False, CASES), (1, True, CASES // 2), (3, False, CASES // 10), (3, True, 2)]
)
@pytest.mark.slow
def test_exact_or_stopped(launch, tmp_path, size, mistakes, count):
    cases = {seed: habits.draw(f"{size} {seed}", mistakes=mistakes) for seed in range(count)}
    found = {case: problem(launch, tmp_path / str(seed), size, *case) for seed, case in cases.items()}
    problems = [f"{chosen}, {stop}: {text}" for (chosen, stop), text in found.items() if text]
    assert not problems, "\n".join(problems)
