"""Loops that are generated from habits, and stopped in every way. Each is exact and quiet, or else told."""

import os

import pytest

from dist_repro.storage.paths import folder_at
from dist_repro.trace.segments import History
from tests.harness import files
from tests.torch import habits

#: More can be asked for, to search for new faults.
CASES = int(os.environ.get("HABIT_CASES", 60))


def problem(launch, path, size, chosen, stop):
    """What is wrong with stopping this script there and starting it again, if anything is."""
    straight = launch(size, habits.train, path / "straight", chosen)
    first = launch(size, habits.train, path / "stopped", chosen, stop)
    saved = max(files.saved_steps(path / "stopped"), default=0)
    repeats_steps = any(History(folder_at(path / "stopped"), 0).steps(saved))
    second = launch(size, habits.train, path / "stopped", chosen)
    if all("was saved after half a step" in leg.error for leg in second) and stop.point == "start" and not saved:
        return None  # it is stopped, having nothing whole to go on from
    if errors := [leg.error for leg in (*straight, *second) if leg.status]:
        return errors[0]
    exact = [leg.value for leg in second] == [leg.value for leg in straight]
    told = [message for leg in (*straight, *first, *second) for message in leg.warnings]
    if exact:
        return f"A false alarm: {told[0]}" if told else None
    if not told:
        # The stated limit: only a repeated step shows a variable that we were not given.
        return None if chosen.mistake in ("variable", "enumerate outside") and not repeats_steps else "Silently wrong"
    # Whether these end the epoch, or what they leave of the code after it, cannot be known.
    unclear = stop.way == "break" or (stop.point == "epoch" and chosen.ending == "finally")
    return None if chosen.mistake or unclear else f"Told, where it could be exact: {told[0]}"


@pytest.mark.parametrize(
    ("size", "mistakes", "count"), [(1, False, CASES), (1, True, CASES // 2), (3, False, CASES // 10), (3, True, 3)]
)
@pytest.mark.slow
def test_exact_or_told(launch, tmp_path, size, mistakes, count):
    cases = {seed: habits.draw(f"{size} {seed}", mistakes=mistakes) for seed in range(count)}
    found = {case: problem(launch, tmp_path / str(seed), size, *case) for seed, case in cases.items()}
    problems = [f"{chosen}, {stop}: {text}" for (chosen, stop), text in found.items() if text]
    assert not problems, "\n".join(problems)
