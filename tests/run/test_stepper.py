"""The stepper by itself: with no store, no ranks and no keying."""

import random

import pytest

from dist_repro.process.steps import DeferredError, Observer, Outcome, Progress
from dist_repro.run.stepper import Stepper


class Noting(Observer):
    def __init__(self, name, seen):
        self.name, self.seen = name, seen

    def before_step(self, step):
        self.seen.append(f"{self.name} before {step.number}")

    def after_step(self, step):
        self.seen.append(f"{self.name} after {step.number} {step.outcome.name}")


def test_observers_are_told_in_order_and_nothing_is_keyed():
    seen, state = [], random.getstate()
    stepper, outer, inner = Stepper(Progress()), Noting("outer", seen), Noting("inner", seen)
    stepper.before, stepper.after = [outer, inner], [inner, outer]
    stepper.begin()
    stepper.end(Outcome.FINISHED)
    assert seen == ["outer before 0", "inner before 0", "inner after 0 FINISHED", "outer after 0 FINISHED"]
    assert random.getstate() == state


@pytest.mark.parametrize(("outcome", "done"), [(Outcome.FINISHED, 1), (Outcome.LEFT, 1), (Outcome.RAISED, 0)])
def test_which_outcomes_count(outcome, done):
    stepper = Stepper(Progress())
    assert stepper.begin() is stepper.progress.step
    stepper.end(outcome)
    assert (stepper.progress.steps_done, stepper.progress.step, stepper.progress.last.outcome) == (done, None, outcome)


def test_a_deferred_error_fails_the_next_whole_step():
    stepper, failure = Stepper(Progress()), DeferredError()
    stepper.begin().failure, failure.error = failure, KeyError()
    stepper.end(Outcome.FINISHED, may_save=False)
    stepper.begin()
    with pytest.raises(KeyError):
        stepper.end(Outcome.FINISHED)
    assert (stepper.progress.steps_done, stepper.progress.last.outcome, failure.error) == (1, Outcome.RAISED, None)
