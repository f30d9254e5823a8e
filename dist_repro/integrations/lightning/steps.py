"""Runs Lightning's training and evaluation steps on virtual ranks."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from dist_repro.errors import ReproError
from dist_repro.integrations import listeners
from dist_repro.integrations.lightning import logs, private, state
from dist_repro.integrations.virtual import collectives, evaluation
from dist_repro.integrations.virtual.exchange import Exchange
from dist_repro.integrations.virtual.turns import Surroundings, Turns
from dist_repro.job import current
from dist_repro.torch.virtual.loop import VirtualBatch
from dist_repro.trace import fingerprints

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Stock = Callable[..., Any]

_STAGES = ("train", "validation", "test")


def _virtual_batches(batch: object) -> list[VirtualBatch]:
    """Those in a batch of one loader, or of several that Lightning has combined."""
    found: list[VirtualBatch] = []
    apply_to_collection(batch, VirtualBatch, found.append)
    return found


def _with_parts(batch: object, parts: Sequence[object]) -> object:
    remaining = iter(parts)
    return apply_to_collection(batch, VirtualBatch, lambda _: next(remaining))


def _needs_of_hooks(trainer: Trainer) -> Iterator[tuple[str, str]]:
    """Each batch hook that the user has written, with "hook", and with the names of the arguments that it reads."""
    for listener in state.listeners_of(trainer).values():
        if type(listener).__name__ == "ThroughputMonitor":
            yield from ((f"on_{stage}_batch_end", "batch") for stage in _STAGES)
        for hook in (f"on_{stage}_batch_{side}" for stage in _STAGES for side in ("start", "end")):
            names = ["batch", "outputs"] if hook.endswith("end") else ["batch"]
            yield from ((hook, name) for name in names if listeners.reads(listener, hook, name))
            if listeners.overrides(listener, hook):
                yield hook, "hook"


class VirtualSteps:
    def __init__(self, trainer: Trainer, count: int, to_device: Stock) -> None:
        """Collective."""
        self._trainer, self._count, self._to_device = trainer, count, to_device
        self.turns: Turns | None = None
        self.is_replaying = False
        #: The batch of the step in progress, and what its hooks have been shown of it.
        self._batch: object = None
        self._shown: tuple[object, str] | None = None
        self._ticket: evaluation.Ticket | None = None
        self._loader_index = 0
        state.exempt_machinery(trainer)
        own = {current().rank: list(_needs_of_hooks(trainer))}
        self._needs = {need for theirs in Exchange().merged("the start", own).values() for need in theirs}

    def begin_training(self) -> None:
        """Collective."""
        self.turns = Turns(self._count, self._trainer.lightning_module)
        self.turns.find_parts = lambda: state.parts_of(self._trainer)

    def attached(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(private.wrap_before_transfer(self._trainer.lightning_module, self._before_transfer))
        stack.enter_context(private.wrap_closures(self._trainer, self._closure))
        if self.turns:
            stack.callback(self.turns.ranks.release)
        self._surroundings()  # which keeps metrics from synchronising
        return stack

    def _surroundings(self) -> Surroundings:
        return Surroundings(self._trainer.lightning_module, state.parts_of(self._trainer))

    # Batches

    def _before_transfer(self, stock: Stock, batch: object, *arguments: object, **options: object) -> object:
        is_deferred = isinstance(batch, evaluation.Ticket) or _virtual_batches(batch)
        return batch if is_deferred else stock(batch, *arguments, **options)

    def _transferred(self, batch: object, loader_index: int = 0) -> object:
        """What Lightning does to a batch before a step, which here is a part of each turn."""
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = private.before_transfer(self._trainer.lightning_module)(batch, dataloader_idx=loader_index)
        return self._to_device(batch, dataloader_idx=loader_index)

    def _is_needed(self, side: str, name: str) -> bool:
        stage = "train" if self._trainer.training else "test" if self._trainer.testing else "validation"
        return (f"on_{stage}_batch_{side}", name) in self._needs

    def to_device(self, batch: object, *arguments: object, **options: Any) -> object:
        """Return what the batch hooks get, which is the same on all processes. In training it is rank 0's batch."""
        virtual, turns = _virtual_batches(batch), self.turns
        if not virtual and not isinstance(batch, evaluation.Ticket):
            return self._to_device(batch, *arguments, **options)
        is_read = self._is_needed("start", "batch") or self._is_needed("end", "batch")
        if isinstance(batch, evaluation.Ticket):
            self._ticket, self._loader_index = batch, options["dataloader_idx"]
            return self._transferred(batch.batch(), self._loader_index) if is_read else torch.zeros(1)
        assert turns is not None
        self._batch, self._shown = batch, None
        if not is_read:
            return torch.zeros(1)  # `self.log` looks for a batch size
        shown = self._transferred(turns.from_rank_0(lambda: _with_parts(batch, [one.by_rank[0] for one in virtual])))
        self._shown = (shown, fingerprints.of(shown).result()) if self._is_needed("start", "batch") else None
        return shown

    # Training

    def _closure(self, stock: Stock, arguments: dict[str, object], optimizer: object, index: int) -> object:
        """Lightning's closure goes forward, clears the gradients, and goes backward. Ours clears them first."""
        if self._shown and fingerprints.of(self._shown[0]).result() != self._shown[1]:
            raise ReproError(
                "on_train_batch_start has changed the batch, but with virtual ranks it gets only a copy of rank 0's. "
                "Change the batch in on_after_batch_transfer or in training_step."
            )
        closure, batch, self._batch = stock(arguments, optimizer, index), self._batch, None
        zero_grad, one_rank = private.take_zero_grad(closure), closure.closure
        trainer, turns = self._trainer, self.turns
        assert turns is not None

        def turn(rank: int, parts: list[object]) -> tuple[Any, list[logs.Log]]:
            arguments["batch"] = self._transferred(_with_parts(batch, parts))
            with logs.recording(trainer, arguments["batch"]) as logged:
                result = copy.copy(one_rank())
            result.closure_loss = None
            if rank or not self._is_needed("end", "outputs"):
                result.extra = {}
            return result, logged

        def all_ranks(*_: object, **__: object) -> object:
            zero_grad()
            results, logged = zip(*turns.train(_virtual_batches(batch), turn))
            self._replay(logs.combined(logged))
            if results[0].loss is not None:
                results[0].loss = collectives.reduced([one.loss for one in results], "AVG")
            return results[0]

        closure.closure = all_ranks
        return closure

    def _replay(self, logged: Sequence[logs.Log]) -> None:
        self.is_replaying = True
        try:
            logs.replay(self._trainer, logged)
        finally:
            self.is_replaying = False

    # Evaluation

    def shared_out(self, loader: object) -> object:
        """What Lightning reads in the place of an evaluation's loader."""
        trainer = self._trainer
        if trainer.training or trainer.predicting:
            return loader
        is_sharded = evaluation.is_sharded(trainer.lightning_module)
        return evaluation.SharedLoader(loader, self._count, self._surroundings, is_sharded=is_sharded)

    def evaluate(self, stock: Stock, batch: object, *indices: object) -> object:
        trainer, ticket, self._ticket = self._trainer, self._ticket, None
        if ticket is None:
            return stock(batch, *indices)

        def compute(own: object, number: int) -> tuple[object, list[logs.Log]]:
            own = batch if self._is_needed("start", "batch") else self._transferred(own, self._loader_index)
            with logs.recording(trainer, own) as logged:
                outputs = stock(own, *([number, *indices[1:]] if indices else []))
            return outputs if self._is_needed("end", "outputs") else None, logged

        # A hook before each batch may prepare it, so no batch can be evaluated ahead of its hook.
        outputs, logged = ticket.result(compute, on_all=self._is_needed("start", "hook"))
        self._replay(logged)
        return outputs
