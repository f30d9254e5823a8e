"""Follows one `Trainer.fit()`: it makes the run, resumes it, and gives it control wherever a save can be made."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, TypedDict

import torch

from dist_repro.integrations import early_stops, listeners, trainer_state, uneven
from dist_repro.integrations.lightning import places, private, saves, state
from dist_repro.integrations.lightning.loaders import TrainingLoaders
from dist_repro.integrations.lightning.packages import package_of
from dist_repro.integrations.lightning.strategy import turns_of
from dist_repro.integrations.shadows import nothing, shadowed, skipped_once, wrapped
from dist_repro.integrations.trainer_run import TrainerRun, trainer_run
from dist_repro.integrations.virtual.evaluation import unshared
from dist_repro.process import signals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_CALL, _SAVE = "Trainer.fit()", "Trainer.save_checkpoint()"
_STOP = "should_stop"

Stock = Callable[..., Any]


class Loaded(NamedTuple):
    """The checkpoint that Lightning has loaded, and our part of it."""

    path: str
    ours: bytes | None


class Saved(TypedDict):
    place: places.Place
    logged: private.Logged
    #: By label, see `private.schedule_of`.
    schedules: dict[str, dict[str, object]]
    #: None unless `trainer.should_stop` was set.
    stopped_by: list[str] | None
    held: dict[str, list[str]]
    virtual: object


def _numbered(name: str, items: Sequence[object]) -> dict[str, object]:
    return {f"{name} {index}" if index else name: item for index, item in enumerate(items)}


class Fit:
    def __init__(self, trainer: Trainer, loaded: Loaded | None, *, trace: bool | range, exact: bool) -> None:
        """Collective, before any hook of training has run. What those change is then saved too."""
        self._trainer, self._loaded, self._exact = trainer, loaded, exact
        self._turns = turns_of(trainer)
        self.loaders = TrainingLoaders(trainer, is_virtual=self._turns is not None)
        state.exempt_machinery(trainer)
        self._entry = state.entry_of(trainer)
        self._entry.evaluation = lambda sets_up: map(unshared, private.validation_loaders(trainer, sets_up))
        parts = {"trainer": self._entry, "model": trainer.strategy.model, **_numbered("loader", self.loaders.all)}
        parts["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
        parts.update(_numbered("optimizer", trainer.optimizers))
        parts.update(_numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs]))
        # Lightning's handlers act wherever the signal finds a rank, and make collective calls from there.
        is_main = threading.current_thread() is threading.main_thread()
        self._requeue = private.take_signal_handlers(trainer) if is_main else {}
        self._requeue.pop(signal.SIGTERM, None)
        stop_on = {*signals.check_signals(signals.SIGNALS), *self._requeue}
        self.run: TrainerRun = trainer_run(saves.home(trainer), parts, trace=trace, save=self._ask, stop_on=stop_on)
        #: Where a save that no hook makes would be, and the frame below which Lightning calls hooks.
        self._point = ""
        self._frame: FrameType | None = None
        self._is_cut_short = self._has_validated = False
        #: The arguments of the `on_train_batch_end` that is being called.
        self._batch_end: Sequence[object] = ()

    def train(self, stock: Stock, sanity_check: Callable[[], None]) -> None:
        """In the place of `fit_loop.run`."""
        trainer, run, loop = self._trainer, self.run, self._trainer.fit_loop
        self._frame = sys._getframe()
        try:
            with ExitStack() as stack:
                stack.enter_context(private.wrap_callback_hooks(trainer, self._call_hooks))
                stack.enter_context(wrapped(loop, on_advance_end=self._end_epoch))
                stack.enter_context(wrapped(loop.epoch_loop, on_advance_end=self._after_batch))
                if not self._turns and trainer.world_size > 1:
                    stack.enter_context(wrapped(trainer.strategy, all_gather=uneven.stacked))
                if self._loaded is None:
                    self._start(sanity_check)
                else:
                    self._resume(self._loaded, stack)
                if loop.skip:
                    loop.on_run_end()
                else:
                    with wrapped(loop, on_run_start=nothing):
                        stock()
            run.stop_if_checking()
            run.core.inbox.interrupt()  # a save after `fit` still knows how far the last epoch has come
            self._point = places.TRAIN_END
        finally:
            self._frame = None
            run.release()
            if run.is_leaving:
                private.prepare_exit(trainer)
                for saver in trainer.checkpoint_callbacks:  # they would replace our save by one that cannot resume
                    skipped_once(saver, "on_exception")

    def _start(self, sanity_check: Callable[[], None]) -> None:
        trainer = self._trainer
        with package_of(trainer).utilities.seed.isolate_rng():
            sanity_check()
        trainer.fit_loop.on_run_start()
        self._entry.adopt_new_objects()
        # A trainer that goes on has taken steps already, whose streams must not come again.
        self.run.start(_CALL, trainer.fit_loop.epoch_loop.batch_progress.total.completed)

    def _resume(self, loaded: Loaded, until_the_end: ExitStack) -> None:
        trainer, run, by_label = self._trainer, self.run, state.listeners_of(self._trainer)
        private.forget_restart(trainer)
        torch.set_grad_enabled(True)
        progress = trainer.fit_loop.epoch_progress.current
        with run.undoing(any(listeners.overrides(one, places.TRAIN_START) for one in by_label.values())):
            with shadowed(progress, completed=progress.completed):
                trainer.fit_loop.on_run_start()
            self._entry.adopt_new_objects()
        run.resume_from(_CALL, *loaded, exact=self._exact)
        self._loaded = None
        saved: Saved | None = self._entry.loop
        place = (
            saved["place"] if saved and places.can_resume(saved["place"]["point"]) else places.from_counters(trainer)
        )
        if saved:
            self._restore(saved)
        self._is_cut_short = (place := places.rewind(trainer, place))["is_cut_short"]
        if places.is_in_epoch(place):
            lacking = trainer_state.lacking(by_label, saved["held"] if saved else {})
            logged = private.logged(trainer)
            with (
                run.undoing(bool(lacking)),
                places.muted(trainer, places.EPOCH_START, lacking + places.progress_bars(trainer)),
            ):
                private.call_hook(trainer, places.EPOCH_START)
            private.restore_logged(trainer, logged)
        places.go_on(trainer, place, until_the_end)

    def _restore(self, saved: Saved) -> None:
        trainer, by_label = self._trainer, state.listeners_of(self._trainer)
        for label in saved["schedules"].keys() & by_label.keys():
            vars(by_label[label]).update(saved["schedules"][label])
        if self._turns:
            self._turns.load(saved["virtual"])
            self.run.around_undoing = self._turns.keeping
        if self.run.on_any_rank(saved["stopped_by"] is not None):
            arguments = places.batch_end_arguments(trainer, saved["place"]["arguments"])

            def would_stop(listener: object) -> bool:
                with shadowed(trainer, should_stop=False), places.muted(trainer, places.BATCH_END, [listener]):
                    private.call_hook(trainer, places.BATCH_END, *arguments)
                    return bool(trainer.should_stop)

            causes, present = saved["stopped_by"] or [], early_stops.setters(by_label, _STOP)
            asks = {places.BATCH_END: would_stop}
            trainer.should_stop = early_stops.still_holds(self.run, causes, self._limits(), present, asks)
        private.restore_logged(trainer, saved["logged"])

    def _limits(self) -> dict[str, bool]:
        """Whether each of Lightning's own callbacks has a reason to stop."""
        kinds, callbacks = package_of(self._trainer).callbacks, self._trainer.callbacks
        left = [one.time_remaining() for one in callbacks if isinstance(one, kinds.Timer)]
        stoppers = [one for one in callbacks if isinstance(one, kinds.EarlyStopping)]
        return {
            "max_time": any(seconds is not None and seconds <= 0 for seconds in left),
            "EarlyStopping": any(one.stopped_epoch or one.wait_count >= max(1, one.patience) for one in stoppers),
        }

    # Lightning's loops

    def _call_hooks(self, stock: Stock, trainer: Trainer, hook: str, *arguments: Any, **options: object) -> None:
        """See a batch's end before any callback does, since each of them may save."""
        if hook == places.BATCH_END and trainer is self._trainer:
            self._batch_end = arguments[:2]
            if self.run.core.progress.step and isinstance(arguments[0], Mapping) and "loss" in arguments[0]:
                self.run.core.log({"loss": arguments[0]["loss"]})
        stock(trainer, hook, *arguments, **options)

    def end_step(self) -> None:
        # Gradients that are accumulating in shards could not go on with another number of processes.
        in_shards = bool(self._turns and self.run.core.registry.meshes)
        self.run.end_step(may_save=not (in_shards and private.is_accumulating(self._trainer)))

    def validation_begins(self) -> None:
        self.run.stop_if_checking()
        self._has_validated = True

    def _pause(self, point: str, *, after_long_gap: bool) -> None:
        self._point = point
        self.run.pause(after_long_gap=after_long_gap)
        self._point = ""

    def _after_batch(self, stock: Stock, *arguments: object) -> None:
        self._batch_end, self._has_validated = (), False
        if not private.is_finishing_validation(self._trainer):
            self._pause(places.AFTER_BATCH, after_long_gap=False)
        stock(*arguments)
        if self._has_validated:
            self._pause(places.AFTER_VALIDATION, after_long_gap=True)

    def _end_epoch(self, stock: Stock) -> None:
        trainer = self._trainer
        self.run.stop_if_checking()
        self.run.end_step()
        self._is_cut_short = trainer.fit_loop.epoch_loop.done and not private.has_all_batches(trainer)
        stock()
        self._pause(places.AFTER_EPOCH, after_long_gap=True)

    # Saves

    def _ask(self, stops: bool) -> str:
        """Under SLURM, Lightning's handler of the warning saves and requeues the job."""
        for number, handler in self._requeue.items():
            if stops and self.run.on_any_rank(self.run.preemption.heard == number):
                handler(number, None)
                return str(self._trainer.default_root_dir)
        return saves.save(self._trainer)

    def export(self) -> bytes | None:
        """Collective: our part of the checkpoint that Lightning is writing."""
        trainer, run = self._trainer, self.run
        if self._loaded is not None:  # a hook saves as training begins, when only Lightning has loaded its part
            return self._loaded.ours
        hook, saver = private.calling_hook(self._frame) if self._frame else ("", None)
        point, by_label = hook or self._point, state.listeners_of(trainer)
        if point == places.BATCH_END and run.core.progress.step:  # the saver comes before our callback
            self.end_step()
        run.before_save(_SAVE)
        stopped_by = [name for name, is_reached in self._limits().items() if is_reached]
        self._entry.loop = Saved(
            place=places.describe(trainer, point, saver, self._batch_end, is_cut_short=self._is_cut_short),
            logged=private.logged(trainer),
            schedules={
                label: private.schedule_of(one, trainer.global_step if one is saver else None)
                for label, one in by_label.items()
                if one in saves.savers(trainer)
            },
            stopped_by=(stopped_by or list(early_stops.setters(by_label, _STOP))) if trainer.should_stop else None,
            held=trainer_state.held(by_label, places.EPOCH_START, run),
            virtual=self._turns.export() if self._turns else None,
        )
        with private.in_training_modes(trainer):
            return run.export(_SAVE, can_resume=places.can_resume(point) and not trainer.sanity_checking)
