"""The rules in the docstring of run/save_policy.py."""

import pytest

from dist_repro.process.steps import Outcome, Step
from dist_repro.run.save_policy import Save, SavePolicy

STEPS = {
    "whole": {},
    "micro": {"may_save": False},
    "last": {"ends_pass": True},
    "fit's last": {"ends_pass": True, "defers_save": True},
    "left": {"outcome": Outcome.LEFT},
    "raised": {"outcome": Outcome.RAISED},
}


def saves(every, events):
    """Each save, with the steps done and whether it came before or after a step."""
    policy, done, made = SavePolicy(every), 0, []

    def make(moment, save):
        if save:
            made.append((done, moment, save) if save != Save() else (done, moment))
            policy.saved(stopped=save.stop)

    during = []
    for event in events:
        if event == "run.save()":
            policy.saved()
        elif event not in STEPS:
            during.append(event)
        else:
            make("before", policy.deferred())
            while during:
                during.pop()(policy)
            step = Step(done, **{"outcome": Outcome.FINISHED, **STEPS[event]})
            done = step.steps_done
            make("after", policy.after_step(step, waits=step.ends_pass))
    return made


def signal(policy):
    policy.request(stop=True)


def save_inside(policy):
    policy.saved_inside_step(["best"])


STOP, BEST = Save(stop=True), Save(("best",))
TABLE = {
    "it falls due": (2, ["whole"] * 5, [(2, "after"), (4, "after")]),
    "it never does": (None, ["whole"] * 3, []),
    "on a micro-step": (2, ["whole", "micro", "whole", "micro"], [(3, "after")]),
    "on a pass's last batch": (2, ["whole", "last", "whole"], [(2, "before")]),
    "on a micro-step that ends a pass": (1, ["micro", "last", "micro"], [(2, "before")]),
    "met by a save in between": (2, ["whole", "last", "run.save()", "whole"], []),
    "on a step that was left": (2, ["whole", "left", "whole"], [(3, "after")]),
    "on a step that raised": (1, ["raised", "whole"], [(1, "after")]),
    "a save inside a step": (None, [save_inside, "whole", "whole"], [(1, "after", BEST)]),
    "inside a pass's last step": (None, [save_inside, "last", "whole"], [(1, "before", BEST)]),
    "inside fit's last step": (None, [save_inside, "fit's last", "whole"], [(1, "before", BEST)]),
    "inside a step that is left": (None, [save_inside, "left", "whole"], []),
    "a signal": (None, [signal, "whole", "whole"], [(1, "after", STOP)]),
    "a signal in an accumulation": (None, [signal, "micro", "micro", "whole"], [(3, "after", STOP)]),
    "a signal outlives a save": (None, [signal, "last", "run.save()", "whole"], [(1, "before", STOP)]),
}


@pytest.mark.parametrize("row", TABLE)
def test_the_table(row):
    every, events, expected = TABLE[row]
    assert saves(every, events) == expected
