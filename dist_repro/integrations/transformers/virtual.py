"""Runs the Hugging Face Trainer on virtual ranks.

The Trainer's loop gets empty micro-batches. At the last of an update, each virtual rank runs all its real ones in one
turn, which adds their gradients in the order that DDP would.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Callable

import torch
import transformers
from transformers.trainer_pt_utils import find_batch_size

from dist_repro.cluster import reduction_tree
from dist_repro.errors import ReproError
from dist_repro.integrations.shadows import shadowed, wrapped
from dist_repro.integrations.transformers import private, state
from dist_repro.integrations.virtual import collectives, evaluation, shards
from dist_repro.integrations.virtual.turns import Surroundings, Turns
from dist_repro.job import current
from dist_repro.torch.clipping import clip_grad_norm_
from dist_repro.torch.data.loader import DataLoader, for_virtual_ranks
from dist_repro.torch.state import third_party
from dist_repro.torch.virtual.loop import VirtualBatch

Stock = Callable[..., Any]


def _refuse_what_cannot_work(trainer: transformers.Trainer) -> None:
    args, name = trainer.args, type(trainer).__name__
    reasons = {
        f"{name}, which keeps each rank's completions for later steps": private.generation_buffers(trainer),
        "precompute_ref_log_probs, whose batches depend on the processes": getattr(args, "precompute_ref_log_probs", 0),
        "split_batches, which divides a batch by the processes": args.accelerator_config.split_batches,
        "sync_each_batch": (args.accelerator_config.gradient_accumulation_kwargs or {}).get("sync_each_batch"),
        f"optim={args.optim.value!r}, which updates during the backward pass": (
            "lomo" in args.optim or "layerwise" in args.optim
        ),
        "parallelism_config": getattr(args, "parallelism_config", None),
    }
    for reason in (reason for reason, applies in reasons.items() if applies):
        raise ReproError(f"virtual_ranks= cannot work with {reason}. Leave one of them out.")


class VirtualTrainer:
    def __init__(self, trainer: transformers.Trainer, count: int) -> None:
        reduction_tree.share(count, current().rank, current().world_size)  # refuses a bad count
        _refuse_what_cannot_work(trainer)
        self._trainer, self._count = trainer, int(count)
        self._batches: list[VirtualBatch] = []
        self._left = 0
        #: For as long as the trainer lives, since it evaluates and saves outside `train` too.
        self._lasting = ExitStack()
        loaders = dict.fromkeys(["get_eval_dataloader", "get_test_dataloader"], self._undivided)
        self._lasting.enter_context(wrapped(trainer, **loaders, evaluation_loop=self._evaluate))
        if evaluation.is_sharded(trainer.model):
            self._lasting.enter_context(wrapped(trainer, save_model=self._save_model))
            self._lasting.enter_context(wrapped(trainer.accelerator, clip_grad_norm_=self._clip))
            self._lasting.enter_context(private.wrap_optimizer_save(trainer, self._save_optimizer))
            self._lasting.enter_context(wrapped(trainer, create_optimizer=self._create_optimizer))
            private.before_loading(trainer.model, lambda saved, *_: shards.cut_for_model(trainer.model, saved))

    # Training

    @contextmanager
    def training(self) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as self._stack:
            # In evaluation mode, Accelerate sets up mixed precision and compilation, but no DDP.
            unwrapped = wrapped(
                trainer.accelerator,
                prepare_model=lambda stock, model, *_, **options: stock(model, **{**options, "evaluation_mode": True}),
            )
            self._stack.enter_context(unwrapped)
            self._stack.enter_context(private.not_averaging_the_loss(trainer))
            self._stack.enter_context(wrapped(trainer, get_batch_samples=self._fetch, training_step=self._step))
            self._stack.enter_context(wrapped(trainer, get_total_train_batch_size=self._total_batch_size))
            yield

    def divided(self, loader: object) -> DataLoader[object]:
        return for_virtual_ranks(loader, self._count)

    def begin(self) -> None:
        """Collective, when the model has been made and loaded."""
        self.turns = Turns(self._count, self._trainer.model, [f".{name}" for name in private.GATHERED])
        self.turns.find_parts = lambda: state.parts_of(self._trainer)
        self._stack.callback(self.turns.ranks.release)

    def _total_batch_size(self, stock: Stock, args: object) -> int:
        return int(stock(args)) // current().world_size * self._count

    def _fetch(self, stock: Stock, batches: Iterator[VirtualBatch], count: int, device: object) -> object:
        self._batches, self._fetch_samples = [batch for _, batch in zip(range(count), batches)], stock
        self._left, empty = len(self._batches), {}
        if self._counts_tokens():  # or the Trainer would warn that it finds no input
            empty = dict.fromkeys([self._input_name(), "attention_mask"], torch.zeros(0, dtype=torch.int64))
        return [empty] * self._left, None

    def _counts_tokens(self) -> bool:
        return self._trainer.args.include_num_input_tokens_seen not in ("no", False)

    def _input_name(self) -> str:
        return str(getattr(self._trainer.model, "main_input_name", "input_ids"))

    def _tokens_in(self, inputs: Mapping[str, Any]) -> int:
        trainer, name = self._trainer, self._input_name()
        if not self._counts_tokens() or name not in inputs:
            return 0
        padding = getattr(trainer.processing_class, "pad_token_id", None)
        if trainer.args.include_num_input_tokens_seen == "non_padding":
            if "attention_mask" in inputs:
                return int(inputs["attention_mask"].sum())
            if padding is not None:
                return int((inputs[name] != padding).sum())
        return int(inputs[name].numel())

    def _step(self, stock: Stock, model: torch.nn.Module, *_: object, **__: object) -> torch.Tensor:
        trainer, device = self._trainer, self._trainer.args.device
        self._left -= 1
        if self._left:
            return torch.zeros((), device=device)
        batches, self._batches = self._batches, []
        fetched = self.turns.look(batches, lambda _, parts: self._fetch_samples(iter(parts), len(parts), device))
        samples = [
            VirtualBatch(self._count, {rank: inputs[index] for rank, (inputs, _) in fetched.items()})
            for index in range(len(batches))
        ]

        def turn(rank: int, parts: list[Any]) -> tuple[torch.Tensor, float, int]:
            loss, operations, tokens = torch.zeros((), device=device), 0.0, 0
            for index, inputs in enumerate(parts):
                operations += float(trainer.floating_point_ops(inputs))
                tokens += self._tokens_in(inputs)
                trainer.accelerator.sync_gradients = index == len(parts) - 1
                loss += stock(model, inputs, fetched[rank][1])
            return loss, operations, tokens

        losses, operations, tokens = zip(*self.turns.train(samples, turn))
        trainer.state.total_flos += sum(operations)
        trainer.state.num_input_tokens_seen += sum(tokens)
        return collectives.reduced(losses, "AVG")

    # Evaluation

    def _undivided(self, stock: Stock, *arguments: object, **options: object) -> object:
        with wrapped(self._trainer.accelerator, prepare_data_loader=lambda stock, loader, *_, **__: loader):
            return stock(*arguments, **options)

    def _evaluate(
        self,
        stock: Stock,
        dataloader: object,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> object:
        """The Trainer's loop runs as on one process, over batches whose results are known already."""
        trainer, args = self._trainer, self._trainer.args
        predict, preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only

        def compute(inputs: Any, number: int) -> tuple[object, tuple[object, ...]]:
            shown = (
                dict(inputs) if "inputs" in args.include_for_metrics else [torch.zeros(find_batch_size(inputs) or 1)]
            )
            loss, logits, labels = predict(trainer.model, inputs, loss_only, ignore_keys=ignore_keys)
            return shown, (loss, preprocess(logits, labels) if preprocess and logits is not None else logits, labels)

        shared = evaluation.SharedLoader(
            dataloader,
            self._count,
            lambda: Surroundings(trainer.model, state.parts_of(trainer)),
            is_sharded=evaluation.is_sharded(trainer.model),
        )
        results = _Results(shared, compute)
        with ExitStack() as stack:
            stack.enter_context(wrapped(trainer, prediction_step=lambda *_, **__: results.latest))
            stack.enter_context(shadowed(trainer, preprocess_logits_for_metrics=None))
            stack.enter_context(private.as_active_loader(trainer, results))
            stack.enter_context(collectives.accelerate_sees(1))
            return stock(results, description, prediction_loss_only, ignore_keys, metric_key_prefix)

    # Shards

    def _clip(self, stock: Stock, parameters: Any, max_norm: float, *_: object, **__: object) -> torch.Tensor:
        self._trainer.accelerator.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm)

    def _with_whole_state(self, owner: Any) -> Any:
        saved = shards.whole(owner.state_dict(), is_needed=self._trainer.args.should_save)
        return wrapped(owner, state_dict=lambda *_, **__: saved)

    def _save_model(self, stock: Stock, *arguments: object, **options: object) -> None:
        with self._with_whole_state(self._trainer.model):
            stock(*arguments, **options)

    def _save_optimizer(self, stock: Stock, folder: str) -> None:
        with self._with_whole_state(self._trainer.optimizer):
            stock(folder)

    def _create_optimizer(self, stock: Stock, *arguments: object) -> object:
        made = stock(*arguments)
        third_party.unwrapped(self._trainer.optimizer).register_load_state_dict_pre_hook(shards.cut_for_optimizer)
        return made


class _Results:
    """Stands for the loader in the Trainer's evaluation loop."""

    def __init__(self, shared: evaluation.SharedLoader, compute: evaluation.Compute) -> None:
        self._shared, self._compute = shared, compute
        self.dataset = getattr(shared, "dataset", None)
        self.latest: tuple[object, ...] = ()
        #: By these, Accelerate counts a short last batch's loss only once for each of its samples.
        self.end_of_dataloader, self.remainder = False, -1

    def __len__(self) -> int:
        return len(self._shared)

    def __iter__(self) -> Iterator[object]:
        for ticket in self._shared:
            shown, self.latest = ticket.result(self._compute)
            self.end_of_dataloader, self.remainder = ticket.is_last, find_batch_size(shown)
            yield shown
