"""Follows one `Trainer.train()`: it notes where in the loop each save is made, and takes a resume back there.

The Trainer itself resumes at the top of an epoch. So a resume first does what the saved run had yet to do before its
next step, and then leaves out what the Trainer would do a second time.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, TypedDict

import torch
import transformers

from dist_repro.data.reader import reader_of
from dist_repro.errors import ReproError
from dist_repro.integrations import early_stops, listeners, trainer_state, uneven
from dist_repro.integrations.shadows import shadowed, wrapped
from dist_repro.integrations.trainer_run import TrainerRun, trainer_run, unpack
from dist_repro.integrations.transformers import loaders, private, state
from dist_repro.process import signals
from dist_repro.state import agreement
from dist_repro.storage.local import LocalFolder
from dist_repro.torch.data.loader import converted
from dist_repro.torch.state import third_party

if TYPE_CHECKING:
    from dist_repro.integrations.transformers.virtual import VirtualTrainer

#: Our part of a checkpoint's folder.
FILE = "dist_repro.bin"
_CALL, _SAVE = "Trainer.train()", "Saving a checkpoint"
_STOP = "should_training_stop"

Stock = Callable[..., Any]


class Place(TypedDict):
    """Where the loop stood at a save."""

    #: Whether the epoch has no batch left, and whether `on_epoch_end` has been called.
    epoch_is_over: bool
    epoch_has_ended: bool
    #: The Trainer's flags, which say what is yet to be logged, evaluated and saved.
    control: dict[str, bool]
    #: Whether this is the save that those flags had asked for.
    awaits_on_save: bool
    stopped_by: list[str]
    #: Each rank's running loss, and what else the next log is made of.
    losses: list[float]
    sums: private.Sums
    grad_norm: float | None
    learning_rate: float | None
    is_training: bool
    held: dict[str, list[str]]
    #: The arguments that decide what a step's batches are.
    options: dict[str, int | None]
    virtual: object


@dataclasses.dataclass
class Call:
    """The arguments of `train` and of the trainer that concern us."""

    #: The checkpoint's folder, if training resumes.
    source: Any
    trial: object
    ignore_keys: object
    trace: bool | range
    exact: bool


class Loop:
    def __init__(self, trainer: transformers.Trainer, call: Call, virtual: VirtualTrainer | None) -> None:
        self._trainer, self._call, self._virtual = trainer, call, virtual
        self.run: TrainerRun | None = None
        path = Path(call.source or "", FILE)
        self._stored = path.read_bytes() if call.source and path.exists() else None
        self._epoch_has_ended = self._awaits_on_save = self._is_asked = False
        #: What the Trainer has last passed to the code between steps.
        self._loss: torch.Tensor | None = None
        self._grad_norm: Any = None
        self._learning_rate: Any = None
        #: A restored running loss that the Trainer's own has yet to take over.
        self._carried: torch.Tensor | None = None
        #: Whether the resumed epoch has begun already, and whether nothing at all is left to do in it.
        self._is_in_epoch = self._is_idle = False
        self._folder: Path | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            handler = trainer.callback_handler
            stack.enter_context(wrapped(handler, on_train_begin=self._begin, on_save=self._on_save))
            stack.enter_context(wrapped(handler, on_epoch_begin=self._epoch_begin, on_epoch_end=self._end))
            stack.enter_context(wrapped(trainer, get_train_dataloader=self._take_over, get_batch_samples=self._fetch))
            stack.enter_context(
                private.wrap_loop(
                    trainer, state_loaded=self._state_loaded, gap=self._gap, evaluate=self._evaluate, save=self._save
                )
            )
            stack.enter_context(wrapped(trainer, training_step=self._training_step))
            stack.enter_context(private.not_skipping_batches())
            stack.callback(lambda: self.run.release() if self.run else None)
            yield
            if self.run is not None:
                self.run.close()

    # Starting

    def _take_over(self, stock: Stock) -> object:
        made = stock()
        made = made.loader if isinstance(made, loaders.Endless) else made
        self._loader = self._virtual.divided(made) if self._virtual else converted(made)
        loaders.rename(self._loader, self._saved_name() or loaders.name_for(self._trainer.args))
        self._has_length = transformers.trainer_utils.has_length(self._loader)
        return self._loader if self._has_length else loaders.Endless(self._loader)

    def _saved_name(self) -> str | None:
        """A resumed run keeps its order. The resume itself reports a checkpoint that cannot be read."""
        with suppress(ReproError, KeyError):
            if self._call.exact:
                checkpoint = unpack(self._call.source, self._stored)
                saved: Any = checkpoint.decoder().decode(checkpoint.tree(0)["entries"]["loader"]["state"])
                return str(saved["layout"]["name"])
        return None

    def _options(self) -> dict[str, int | None]:
        args = self._trainer.args
        return {"gradient_accumulation_steps": args.gradient_accumulation_steps, "data_seed": loaders.data_seed(args)}

    def _state_loaded(self, stock: Stock) -> None:
        """The Trainer works out its place from the count of steps, as if no epoch had ever been cut short."""
        stock()
        saved, args = self._trainer.state, self._trainer.args
        accumulation = args.gradient_accumulation_steps
        batches = len(self._loader) if self._has_length else saved.max_steps * accumulation
        per_epoch = math.ceil(batches / accumulation) if self._has_length else args.max_steps
        self._epoch = max(0, math.ceil(saved.epoch or 0) - 1)
        taken = math.ceil(round(((saved.epoch or 0) - self._epoch) * batches) / accumulation)
        self._global_step, saved.global_step = saved.global_step, self._epoch * per_epoch + taken
        self._is_in_epoch = 0 < taken < per_epoch

    def _begin(self, stock: Stock, *arguments: object) -> object:
        trainer, call = self._trainer, self._call
        if self._virtual:
            self._virtual.begin()
        self._entry = state.entry_of(trainer)
        self._entry.evaluation = lambda _: [trainer.eval_dataset]
        parts = {
            "trainer": self._entry,
            "model": trainer.model_wrapped,
            "optimizer": third_party.unwrapped(trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "loader": self._loader,
        }
        stop_on = signals.check_signals(signals.SIGNALS)
        self.run = run = trainer_run(trainer.args.output_dir, parts, trace=call.trace, save=self._ask, stop_on=stop_on)
        if run.core.registry.meshes and not self._virtual:
            raise ReproError("The model is sharded, which this trainer can save only with virtual_ranks=. Pass that.")
        remedy = "Put output_dir where all hosts see it, or pass save_on_each_node=True."
        claim = agreement.Claim("whether there is a checkpoint to resume from", bool(call.source), remedy)
        agreement.require(run.core.cluster, _CALL, lambda: [claim])
        self._saves_again = run.on_any_rank(state.any_overrides(trainer, "on_save"))
        self._first_options = self._options()
        if not call.source:
            trainer.control = stock(*arguments)
            self._entry.adopt_new_objects()
            run.start(_CALL, 0)
            return trainer.control
        step = trainer.state.global_step = self._global_step
        private.set_sums(trainer, private.Sums(total=0.0, last_logged=step, first_step=step))
        with run.undoing(state.any_overrides(trainer, "on_train_begin")):
            trainer.control = stock(*arguments)
            self._entry.adopt_new_objects()
        run.resume_from(_CALL, call.source, self._stored, exact=call.exact)
        if self._entry.loop is None:
            self._is_in_epoch = False  # the checkpoint does not hold what that epoch's first hooks have done
        else:
            self._restore(self._entry.loop)
            self._finish_gap(self._entry.loop)
        if trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = self._is_idle = True
        if self._carried is not None:  # for the final mean, in case no step follows
            self._sums = private.sums(trainer)
            private.set_sums(trainer, {**self._sums, "total": self._sums["total"] + self._carried.item()})
        return trainer.control

    def _restore(self, place: Place) -> None:
        trainer, run = self._trainer, self.run
        assert run is not None
        for name, now in self._first_options.items():
            if self._call.exact and place["options"][name] != now:
                raise ReproError(
                    f"Cannot resume from {self._call.source}: {name} was {place['options'][name]} and is {now}. Change "
                    "it back, or pass exact=False."
                )
        losses, cluster = place["losses"], run.core.cluster
        is_own = len(losses) == cluster.world_size and not self._virtual
        self._loss = private.running_loss(trainer)
        if self._loss is None:
            self._loss = self._carried = torch.zeros((), device=trainer.args.device)
        self._loss += losses[cluster.rank] if is_own else math.fsum(losses) / len(losses)
        private.set_sums(trainer, place["sums"])
        self._grad_norm, self._learning_rate = place["grad_norm"], place["learning_rate"]
        if trainer.model.training != place["is_training"]:
            trainer.model.train(place["is_training"])
        if self._virtual:
            self._virtual.turns.load(place["virtual"])
            run.around_undoing = self._virtual.turns.keeping
        vars(trainer.control).update(place["control"])
        if run.on_any_rank(place["control"][_STOP]):
            present = early_stops.setters(state.callbacks_of(trainer), _STOP)
            asks = {hook: functools.partial(self._would_stop, hook) for hook in ("on_step_end", "on_epoch_end")}
            holds = early_stops.still_holds(run, place["stopped_by"], self._limits(), present, asks)
            trainer.control.should_training_stop = holds

    def _limits(self) -> dict[str, bool]:
        """Whether each of the Trainer's own limits is reached."""
        trainer = self._trainer
        stoppers = [
            one for one in trainer.callback_handler.callbacks if isinstance(one, transformers.EarlyStoppingCallback)
        ]
        return {
            "max_steps": trainer.state.global_step >= trainer.state.max_steps,
            "early_stopping_patience": any(
                one.early_stopping_patience_counter >= max(1, one.early_stopping_patience) for one in stoppers
            ),
        }

    def _would_stop(self, hook: str, callback: object) -> bool:
        return bool(getattr(self._call_only([callback], hook, transformers.TrainerControl()), _STOP))

    def _call_only(self, callbacks: list[Any], hook: str, control: object) -> Any:
        trainer = self._trainer
        with shadowed(trainer.callback_handler, callbacks=callbacks):
            return trainer.callback_handler.call_event(hook, trainer.args, trainer.state, control)

    def _finish_gap(self, place: Place) -> None:
        """Do what the saved run had yet to do before its next step, or its next epoch."""
        trainer, run = self._trainer, self.run
        assert run is not None
        is_last = place["epoch_is_over"] or trainer.control.should_epoch_stop
        self._epoch_has_ended = place["epoch_has_ended"]
        if place["awaits_on_save"]:
            trainer.control.should_save = False
            users = [one for one in trainer.callback_handler.callbacks if listeners.overrides(one, "on_save")]
            trainer.control = self._call_only(users, "on_save", trainer.control)
        if not (self._epoch_has_ended and (is_last or trainer.control.should_training_stop)):
            lacking = trainer_state.lacking(state.callbacks_of(trainer), place["held"])
            with run.undoing(bool(lacking)):
                self._call_only(lacking, "on_epoch_begin", transformers.TrainerControl())
        self._run_gap()
        is_last |= trainer.control.should_epoch_stop
        if (is_last or trainer.control.should_training_stop) and not self._epoch_has_ended:
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._run_gap()
        self._is_idle = trainer.control.should_training_stop or (is_last and self._is_in_epoch)
        if is_last and not self._has_length and self._loader.position:
            self._loader.set_epoch(self._loader.epoch + 1)

    def _run_gap(self) -> None:
        call, model = self._call, self._trainer.model_wrapped
        arguments = self._loss, self._grad_norm, model, call.trial, self._epoch, call.ignore_keys, time.time()
        private.run_gap(self._trainer, *arguments, learning_rate=self._learning_rate)

    # The Trainer's loop

    def _evaluate(self, stock: Stock, *arguments: object, skip_scheduler: bool = False) -> object:
        """Only `eval_on_start` skips the scheduler, and the run's first launch has done that evaluation."""
        return {} if skip_scheduler and self._call.source else stock(*arguments, skip_scheduler=skip_scheduler)

    def _epoch_begin(self, stock: Stock, args: object, state: object, control: Any) -> object:
        is_resumed, self._is_in_epoch = self._is_in_epoch, False
        self._epoch_has_ended = False
        if not (is_resumed or self._is_idle):
            return stock(args, state, control)
        control.should_epoch_stop = self._is_idle
        return control

    def _fetch(self, stock: Stock, *arguments: object) -> object:
        return ([], None) if self._is_idle else stock(*arguments)

    def _training_step(self, stock: Stock, *arguments: object, **options: object) -> object:
        is_among_real_ranks = not self._virtual and self._trainer.accelerator.num_processes > 1
        with wrapped(self._trainer.accelerator, gather=uneven.joined) if is_among_real_ranks else nullcontext():
            loss, carried, self._carried = stock(*arguments, **options), self._carried, None
        if carried is None:
            return loss
        private.set_sums(self._trainer, self._sums)
        return carried + loss

    def _end(self, stock: Stock, args: object, state: object, control: object) -> object:
        assert self.run is not None
        if self._is_idle:
            return control
        self.run.stop_if_checking()
        self.run.end_step()
        self._epoch_has_ended = True
        return stock(args, state, control)

    def _gap(self, stock: Stock, loss: torch.Tensor, grad_norm: object, *others: object, **options: object) -> None:
        """What follows a step or an epoch: a log, an evaluation and a save, each if it is due."""
        trainer, run = self._trainer, self.run
        assert run is not None
        if self._is_idle:
            self._is_idle = False
            return
        self._loss, self._grad_norm, self._learning_rate = loss, grad_norm, options.get("learning_rate")
        evaluates = trainer.control.should_evaluate
        if evaluates or not trainer.control.should_save:  # a signal does not wait for an evaluation
            run.pause()
        if evaluates or trainer.control.should_save:
            run.stop_if_checking()
        stock(loss, grad_norm, *others, **options)
        run.pause(after_long_gap=evaluates or self._epoch_has_ended)

    # Saves

    def _ask(self, stops: bool) -> object:
        """Make a save that the Trainer has not asked for."""
        trainer = self._trainer
        if self._folder is None or self._folder.name != f"checkpoint-{trainer.state.global_step}":
            if trainer.state.best_global_step == trainer.state.global_step and not trainer.control.should_save:
                trainer.state.best_global_step = None  # an unbroken run has no checkpoint of this step to choose
            self._is_asked = True
            private.save_checkpoint(trainer, self._call.trial)
        return self._folder

    def _save(self, stock: Stock, *arguments: object, **options: object) -> None:
        assert self.run is not None
        self.run.before_save(_SAVE)
        is_asked, self._is_asked = self._is_asked, False
        self._awaits_on_save = not is_asked and self._trainer.control.should_save
        with shadowed(self._trainer.args, **({"save_only_model": False} if is_asked else {})):
            stock(*arguments, **options)

    def _on_save(self, stock: Stock, *arguments: object) -> object:
        """Add to the checkpoint what the callbacks have done with it, so that a resume need not call them again."""
        trainer = self._trainer
        trainer.control, self._awaits_on_save = stock(*arguments), False
        if self._saves_again and self._folder is not None and not trainer.args.save_only_model:
            self.export(self._folder, is_new=False)
        return trainer.control

    def export(self, folder: Path, *, is_new: bool = True) -> None:
        """Collective: write our part of a checkpoint."""
        run, self._folder = self.run, folder
        assert run is not None
        self._entry.loop = self._place()
        data = run.export(_SAVE)
        if self._trainer.args.should_save and (is_new or folder.exists()):
            folder.mkdir(parents=True, exist_ok=True)
            LocalFolder(folder).write(FILE, lambda: [data])

    def _place(self) -> Place:
        trainer, run, loss = self._trainer, self.run, self._loss
        assert run is not None
        callbacks, stopped_by = state.callbacks_of(trainer), []
        if trainer.control.should_training_stop:
            stopped_by = [name for name, is_reached in self._limits().items() if is_reached]
            stopped_by = stopped_by or list(early_stops.setters(callbacks, _STOP))
        losses = run.core.cluster.agree(_SAVE, lambda: 0.0 if loss is None else loss.item(), list)
        return Place(
            epoch_is_over=reader_of(self._loader).passes.at_end(),
            epoch_has_ended=self._epoch_has_ended,
            control={name: bool(flag) for name, flag in dataclasses.asdict(trainer.control).items()},
            awaits_on_save=self._awaits_on_save,
            stopped_by=stopped_by,
            losses=losses[:1] if self._virtual else losses,
            sums=private.sums(trainer),
            grad_norm=None if self._grad_norm is None else float(self._grad_norm),
            learning_rate=None if self._learning_rate is None else float(self._learning_rate),
            is_training=trainer.model.training,
            held=trainer_state.held(callbacks, "on_epoch_begin", run),
            options=self._first_options,
            virtual=self._virtual.turns.export() if self._virtual else None,
        )
