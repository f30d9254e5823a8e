"""Describes where in Lightning's loops a checkpoint is saved, and takes a resumed trainer back there.

Lightning saves in the middle of calling a hook on one listener after another. So a resume enters the loops just before
that call, and leaves out the listeners that have had it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict

from dist_repro.checkpoint.encoding import can_store
from dist_repro.errors import ReproError
from dist_repro.integrations import listeners
from dist_repro.integrations.lightning import private, state
from dist_repro.integrations.lightning.packages import package_of
from dist_repro.integrations.shadows import skipped_once

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

TRAIN_START, TRAIN_END, BATCH_END = "on_train_start", "on_train_end", "on_train_batch_end"
EPOCH_START, EPOCH_END = "on_train_epoch_start", "on_train_epoch_end"
VALIDATION_ENDS = ("on_validation_epoch_end", "on_validation_end")
#: Where no hook is running: after a batch, after the validation that follows one, and between two epochs.
AFTER_BATCH, AFTER_VALIDATION, AFTER_EPOCH = "after a batch", "after a validation", "after an epoch"
_HOOKS = (TRAIN_START, EPOCH_START, BATCH_END, *VALIDATION_ENDS, EPOCH_END, TRAIN_END)
_IN_EPOCH = (BATCH_END, AFTER_BATCH, *VALIDATION_ENDS, AFTER_VALIDATION)
_BATCH_ARGUMENTS = ("outputs", "batch")


class Place(TypedDict):
    #: A hook, or one of the points between hooks.
    point: str
    #: The labels of the listeners that have yet to get that hook, and the arguments of it that they read.
    remaining: list[str]
    arguments: dict[str, object]
    #: Whether the epoch has ended before its last batch, because training was to stop.
    is_cut_short: bool


def can_resume(point: str) -> bool:
    return point in (*_HOOKS, AFTER_BATCH, AFTER_VALIDATION, AFTER_EPOCH)


def describe(trainer: Trainer, point: str, saver: object, batch_end: Sequence[object], *, is_cut_short: bool) -> Place:
    """`saver` is the listener whose hook is running, and `batch_end` has the arguments of `on_train_batch_end`."""
    callbacks, by_label = package_of(trainer).callbacks, state.listeners_of(trainer)
    order = list(by_label)
    if point == EPOCH_END:  # those that monitor a metric come after the module
        order.sort(key=lambda label: isinstance(by_label[label], (callbacks.EarlyStopping, callbacks.Checkpoint)))
    remaining = next((order[index + 1 :] for index, label in enumerate(order) if by_label[label] is saver), [])
    arguments = {
        name: value
        for name, value in zip(_BATCH_ARGUMENTS, batch_end if point == BATCH_END else ())
        if any(listeners.reads(by_label[label], BATCH_END, name) for label in remaining) and can_store(value)
    }
    return Place(point=point, remaining=remaining, arguments=arguments, is_cut_short=is_cut_short)


def from_counters(trainer: Trainer) -> Place:
    """For a checkpoint that names no place to enter. No listener is called again."""
    epochs, batches = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop.batch_progress.current
    if epochs.completed == epochs.ready or epochs.processed == epochs.ready:
        point = AFTER_EPOCH if epochs.completed == epochs.ready else EPOCH_END
    elif epochs.started < epochs.ready:
        point = EPOCH_START
    else:
        point = AFTER_BATCH if batches.completed < batches.ready else AFTER_VALIDATION
    is_cut_short = point == EPOCH_END and not private.has_all_batches(trainer)
    return Place(point=point, remaining=[], arguments={}, is_cut_short=is_cut_short)


class _Lost:
    """Stands for an argument that the checkpoint does not hold."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ReproError(
            "This resume has to call on_train_batch_end, which reads a batch or outputs that no checkpoint can hold. "
            "Make them of tensors, lists and dicts, or resume from the end of a validation or an epoch."
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


def batch_end_arguments(trainer: Trainer, saved: Mapping[str, object]) -> list[object]:
    return [*(saved.get(name, _Lost()) for name in _BATCH_ARGUMENTS), trainer.fit_loop.batch_idx]


def muted(trainer: Trainer, hook: str, but: Sequence[Any]) -> ExitStack:
    """Have the next call of a hook reach only these listeners."""
    stack = ExitStack()
    for listener in state.listeners_of(trainer).values():
        if not any(listener is one for one in but):
            stack.enter_context(skipped_once(listener, hook))
    return stack


def progress_bars(trainer: Trainer) -> list[Any]:
    return [one for one in trainer.callbacks if isinstance(one, package_of(trainer).callbacks.ProgressBar)]


def _set_counts(progress: Any, **counts: int) -> None:
    """Move the total counts along with the current ones."""
    for name, count in counts.items():
        setattr(progress.total, name, getattr(progress.total, name) + count - getattr(progress.current, name))
        setattr(progress.current, name, count)


def rewind(trainer: Trainer, place: Place) -> Place:
    """Set the loops' counters to just before the place. An epoch that a stop has cut short goes on if it may."""
    fit, point = trainer.fit_loop, place["point"]
    epochs, batches = fit.epoch_progress.current, fit.epoch_loop.batch_progress.current
    if place["is_cut_short"] and point in (EPOCH_END, AFTER_EPOCH, TRAIN_END) and not fit.epoch_loop.done:
        place = Place(point=(point := AFTER_VALIDATION), remaining=[], arguments={}, is_cut_short=False)
        private.go_on_in_epoch(trainer)
    if point == EPOCH_START:
        _set_counts(fit.epoch_progress, ready=epochs.started)
    elif point in (*_IN_EPOCH, EPOCH_END):
        _set_counts(fit.epoch_progress, processed=epochs.started - 1, completed=epochs.started - 1)
    if point == AFTER_BATCH:
        private.go_on_in_epoch(trainer)
        _set_counts(
            fit.epoch_loop.batch_progress, **dict.fromkeys(["started", "processed", "completed"], batches.ready)
        )
    return place


def is_in_epoch(place: Place) -> bool:
    return place["point"] in (EPOCH_START, *_IN_EPOCH, EPOCH_END)


def go_on(trainer: Trainer, place: Place, until_the_end: ExitStack) -> None:
    """Run the loops from the place to where `fit_loop.run` can take over: the top of an epoch, or training's end."""
    fit, point, bars = trainer.fit_loop, place["point"], progress_bars(trainer)
    by_label = state.listeners_of(trainer)
    remaining = [by_label[label] for label in place["remaining"] if label in by_label]
    if point in (EPOCH_START, EPOCH_END) or (point == TRAIN_END and fit.done):
        until_the_end.enter_context(muted(trainer, point, [*remaining, *bars]))
    elif point in (TRAIN_START, BATCH_END, *VALIDATION_ENDS):
        until_the_end.enter_context(muted(trainer, point, [one for one in remaining if one not in bars]))
    if point == TRAIN_START:
        private.call_hook(trainer, TRAIN_START)
    elif point == EPOCH_END:
        fit.on_advance_end()
    elif point in _IN_EPOCH:
        if point == BATCH_END:
            private.call_hook(trainer, BATCH_END, *batch_end_arguments(trainer, place["arguments"]))
            private.finish_batch(trainer)
        if point in VALIDATION_ENDS:
            with ExitStack() as stack:
                for bar in bars if point == VALIDATION_ENDS[0] else ():  # they have not seen this validation begin
                    stack.enter_context(skipped_once(bar, VALIDATION_ENDS[1]))
                private.finish_validation(trainer, from_epoch_end=point == VALIDATION_ENDS[0])
        elif point != AFTER_VALIDATION:
            fit.epoch_loop.on_advance_end(private.fetcher(trainer))
        private.finish_epoch(trainer)
