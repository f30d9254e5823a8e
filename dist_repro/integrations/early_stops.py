"""Decides whether a run that a listener had told to stop is still stopped when it is launched again.

An early stop is final, but a time limit sets the same flag and is not. So a checkpoint lists the hooks that can set the
flag, and the resume asks them again where that is possible.

A run that `max_steps`, a number of epochs, `max_time` or the patience of `EarlyStoppingCallback` has ended goes on when
that limit is raised. The user's own `on_train_batch_end`, and under the Trainer `on_step_end` and `on_epoch_end`, are
called once more, and the run goes on if they no longer ask to stop. After any other hook, or Lightning's
`EarlyStopping`, it goes on only when that callback is removed.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from typing import Callable

from dist_repro.integrations import listeners
from dist_repro.integrations.trainer_run import TrainerRun

logger = logging.getLogger("dist_repro")

#: Calls a listener's hook again, and returns whether that has set the flag.
Ask = Callable[[object], bool]


def setters(by_label: Mapping[str, object], flag: str) -> dict[str, tuple[object, str]]:
    """By a name that lasts between launches, each listener and method of the user's that can set the flag."""
    return {
        f"{label}.{method}": (listener, method)
        for label, listener in by_label.items()
        for method in sorted(listeners.methods_that_set(listener, flag))
    }


def still_holds(
    run: TrainerRun,
    causes: Collection[str],
    limits: Mapping[str, bool],
    present: Mapping[str, tuple[object, str]],
    asks: Mapping[str, Ask],
) -> bool:
    """Collective: whether any of the saved causes still stops the run. A stop with no known cause does.

    `limits` says which of the trainer's own limits are reached now, and `asks` which hooks can be called again.
    """
    hooks = [present[cause] for cause in causes if cause in present]
    holds = not causes or any(limits.get(cause) for cause in causes) or any(name not in asks for _, name in hooks)
    holds = run.on_any_rank(holds)
    if not holds:
        with run.undoing(bool(hooks)):
            before = run.attributes_digest()
            try:
                # A hook that counts its calls has not been asked the same question.
                holds = any(asks[name](listener) for listener, name in hooks) or run.attributes_digest() != before
            except Exception:
                holds = True
        holds = run.on_any_rank(holds)
    if holds and run.core.cluster.rank == 0:
        why = " or ".join(causes) or "the script"
        logger.warning("dist_repro: this run was stopped by %s, so it takes no more steps.", why)
    return holds
