"""One training step as a value, what may observe it, and the pointer to the step in progress."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, Optional

#: A batch's fingerprint for each virtual rank, or one under None.
BatchFingerprints = Mapping[Optional[int], Any]


class Outcome(enum.Enum):
    FINISHED = enum.auto()
    #: The body of a `run.steps` loop did not come back. The step counts, as `break` would have it, but no save
    #: follows by itself.
    LEFT = enum.auto()
    #: The step does not count.
    RAISED = enum.auto()


class Exit(enum.Enum):
    """How a step that did not finish was left, as far as that can be seen."""

    BREAK = enum.auto()
    SYSTEM_EXIT = enum.auto()
    EXCEPTION = enum.auto()


class DeferredError:
    """Holds an error that arose where nothing can be raised, such as in a generator that is being closed."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def raise_now(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error


@dataclass(eq=False)
class Step:
    #: Zero-based.
    number: int
    #: Whether the script's own loop takes it, as opposed to a trainer's or Keras's, and does so through `run.steps`.
    of_script: bool = False
    in_steps_loop: bool = False
    outcome: Outcome | None = None
    exit: Exit | None = None
    #: False for a micro-step of gradient accumulation.
    may_save: bool = True
    #: Whether the step used the last batch of a pass over a loader in `state`.
    ends_pass: bool = False
    #: Whether it is the first of the script's innermost loop, and whether it is known to be the last of a `run.steps`.
    begins_loop: bool = False
    ends_loop: bool = False
    #: Whether its driver cannot resume right after it, as Keras's `fit` cannot at the end of an epoch.
    defers_save: bool = False
    #: Whether no resume could go on after it: inside a comprehension, or while a wrapper fills or empties its queue.
    postpones_save: bool = False
    #: The batches that it used, as loaders report them.
    batches: list[BatchFingerprints] = field(default_factory=list)
    #: The fingerprint of a `run.steps` loop's item, which stands for the batch where no loader of ours reports one.
    item: Any = None
    #: What it was seen to do, such as "update". A step that was left before doing its usual work is half of one.
    work: set[str] = field(default_factory=set)
    #: An error that makes the step fail when it ends.
    failure: DeferredError | None = None
    #: The virtual rank whose turn it is, and what to call as each turn ends.
    virtual_rank: int | None = None
    after_turn: list[Callable[[], None]] = field(default_factory=list)
    #: What to call when a turn is given up and taken again.
    on_retake: list[Callable[[], None]] = field(default_factory=list)
    #: Where each of this process's virtual ranks stands in its random stream of this step.
    paused_streams: dict[int, Any] = field(default_factory=dict)

    @property
    def steps_done(self) -> int:
        """The count once this step has ended."""
        return self.number if self.outcome is Outcome.RAISED else self.number + 1


@dataclass(eq=False)
class Progress:
    """How far a run has come. Its `Stepper` writes it, and the rest of the run reads it."""

    steps_done: int = 0
    #: The step in progress, and the one that ended last.
    step: Step | None = None
    last: Step | None = None


class Observer:
    """Is told of each step. Both calls come between steps, so an observer may save or exit there."""

    def before_step(self, step: Step) -> None:
        """The step is about to begin."""

    def after_step(self, step: Step) -> None:
        """The step has ended, with any outcome."""


_current: Step | None = None
#: Steps of any run so far. It tells a loader whether a pass was read with no step at all.
begun = 0
#: The epoch that `run.epochs` is in, for a loader that is built in it.
epoch: int | None = None


def current() -> Step | None:
    """The step in progress, for code that is handed none: virtual ranks, and loaders that are in no `state`."""
    return _current


def set_current(step: Step | None) -> None:
    global _current, begun
    _current = step
    if step is not None:
        begun += 1
