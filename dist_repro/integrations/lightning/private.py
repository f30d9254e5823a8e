"""Every private name of Lightning that we rely on. A missing one is a clear error."""

from __future__ import annotations

import dataclasses
import functools
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, TypedDict, TypeVar, cast

import torch

from dist_repro.integrations.private import need
from dist_repro.integrations.shadows import nothing, shadowed, skipped_once, wrapped

if TYPE_CHECKING:
    import lightning.pytorch as pl

Wrapper = TypeVar("Wrapper", bound=Callable[..., object])

#: The attributes of a LightningModule that Lightning and we change for our own purposes.
MODULE_MACHINERY = (
    "_compiler_ctx",
    "_current_fx_name",
    "_device",
    "_device_mesh",
    "_dtype",
    "_fabric",
    "_fabric_optimizers",
    "_metric_attributes",
    "_on_before_batch_transfer",
    "_param_requires_grad_state",
    "_trainer",
    "forward",
)


# Loaders


def wrap_loader_preparation(trainer: pl.Trainer, make_wrapper: Callable[[], Wrapper]) -> Wrapper:
    """`wrapper(stock, loader, ...)` takes the place of what rebuilds loaders. A trainer keeps its first wrapper."""
    connector = need(trainer, "_data_connector")
    if not isinstance(stock := need(connector, "_prepare_dataloader"), functools.partial):
        connector._prepare_dataloader = functools.partial(make_wrapper(), stock)
    return cast(Wrapper, connector._prepare_dataloader.func)


def training_loaders(trainer: pl.Trainer) -> tuple[list[Any], str]:
    """The training loaders, and the mode in which they are combined."""
    return list(need(trainer, "fit_loop._combined_loader.flattened")), need(trainer, "fit_loop._combined_loader._mode")


def validation_loaders(trainer: pl.Trainer, sets_up: bool) -> list[object]:
    """Lightning may set them up only for the first validation."""
    loop = need(trainer, "fit_loop.epoch_loop.val_loop")
    if sets_up and need(loop, "_combined_loader") is None:
        stage, trainer.validating = trainer.state.stage, True
        loop.setup_data()
        trainer.state.stage = stage
    return list(getattr(need(loop, "_combined_loader"), "flattened", ()))


def shards_loaders(trainer: pl.Trainer) -> bool:
    return bool(need(trainer, "_accelerator_connector.use_distributed_sampler"))


def fetcher(trainer: pl.Trainer) -> Any:
    return need(trainer, "fit_loop._data_fetcher")


def fetches_batch_by_batch(trainer: pl.Trainer) -> bool:
    return type(fetcher(trainer)).__name__ == "_PrefetchDataFetcher"


# Checkpoints


def choose_checkpoint(trainer: pl.Trainer, choose: Callable[[], object]) -> None:
    """`fit` resumes from what `choose` returns, whatever it was given."""
    connector = need(trainer, "_checkpoint_connector")
    restore = need(connector, "_restore_modules_and_callbacks")
    connector._restore_modules_and_callbacks = lambda _, *args: restore(choose(), *args)


def next_hpc_path(trainer: pl.Trainer) -> str:
    return str(need(trainer, "_checkpoint_connector").hpc_save_path(trainer.default_root_dir))


def save_as_usual(trainer: pl.Trainer, saver: pl.callbacks.ModelCheckpoint) -> None:
    """Write a checkpoint under the saver's usual name, unless it has one of this step. It will not count as that."""
    if saver._last_global_step_saved != trainer.global_step:
        with shadowed(saver, _last_global_step_saved=saver._last_global_step_saved):
            saver._save_topk_checkpoint(trainer, saver._monitor_candidates(trainer))


def save_as_last(trainer: pl.Trainer, saver: pl.callbacks.ModelCheckpoint) -> None:
    with shadowed(saver, save_last=True, save_weights_only=False):
        saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))


def schedule_of(saver: object, step: int | None) -> dict[str, object]:
    """What decides a ModelCheckpoint's next save, and is not in its state. `step` is for one that is saving now."""
    saving = {"_last_global_step_saved": step, "_defer_save_until_validation": False}
    return {name: vars(saver)[name] if step is None else now for name, now in saving.items() if name in vars(saver)}


# Signals


def requeues(trainer: pl.Trainer) -> bool:
    """Whether this is a SLURM job that resumes by itself from its newest HPC checkpoint."""
    return bool(getattr(need(trainer, "_accelerator_connector.cluster_environment"), "auto_requeue", False))


def take_signal_handlers(trainer: pl.Trainer) -> dict[signal.Signals, Any]:
    """Give each signal the handler that it had before Lightning set its own, and return Lightning's."""
    before, taken = need(trainer, "_signal_connector._original_handlers"), {}
    for number in signal.Signals:
        if before.get(number) is not None and type(signal.getsignal(number)).__name__ == "_HandlersCompose":
            taken[number] = signal.signal(number, before[number])
    return taken


def prepare_exit(trainer: pl.Trainer) -> None:
    """Keep our signal handlers to the end, and keep Lightning from killing the ranks that exit last."""
    need(trainer, "_signal_connector._original_handlers").clear()
    getattr(trainer.strategy.launcher, "procs", []).clear()


# Hooks


def calling_hook(stop: FrameType | None) -> tuple[str, object]:
    """The outermost hook that is running below this frame, and its listener."""
    found: tuple[str, object] = "", None
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not stop:
        name = {"_call_callback_hooks": "callback", "_call_lightning_module_hook": "pl_module"}.get(
            frame.f_code.co_name
        )
        if name:
            found = frame.f_locals["hook_name"], frame.f_locals[name]
        frame = frame.f_back
    return found


def call_hook(trainer: pl.Trainer, hook: str, *arguments: object) -> None:
    """On all callbacks, and then on the module."""
    call = sys.modules[type(trainer.fit_loop).__module__].call
    need(call, "_call_callback_hooks")(trainer, hook, *arguments)
    need(call, "_call_lightning_module_hook")(trainer, hook, *arguments)


def wrap_callback_hooks(trainer: pl.Trainer, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return wrapped(sys.modules[type(trainer.fit_loop).__module__].call, _call_callback_hooks=wrapper)


def withhold_sanity_check(trainer: pl.Trainer) -> tuple[Callable[[], None], AbstractContextManager[None]]:
    return need(trainer, "_run_sanity_check"), wrapped(trainer, _run_sanity_check=nothing)


# The loops


def forget_restart(trainer: pl.Trainer) -> None:
    """Make the loops take their loaded counters as they are. Their own ways to restart skip or repeat hooks."""
    epoch = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
        loop.on_iteration_done()


def has_all_batches(trainer: pl.Trainer) -> bool:
    return bool(need(trainer, "fit_loop.epoch_loop._num_ready_batches_reached")())


def is_accumulating(trainer: pl.Trainer) -> bool:
    return bool(need(trainer, "fit_loop._should_accumulate")())


def finish_batch(trainer: pl.Trainer) -> None:
    """What follows `on_train_batch_end`."""
    trainer._logger_connector.on_batch_end()
    trainer.fit_loop.epoch_loop.batch_progress.increment_completed()
    trainer._logger_connector.update_train_step_metrics()


def finish_validation(trainer: pl.Trainer, *, from_epoch_end: bool) -> None:
    """Run a validation's last hooks, and what follows them before the next batch."""
    epoch, validation = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop

    @torch.no_grad()
    def last_hooks(stock: object) -> None:
        trainer._logger_connector.epoch_end_reached()
        validation.setup_data()
        validation._on_evaluation_model_eval()
        validation._has_run = True
        if from_epoch_end:
            validation.on_run_end()
        else:
            validation._on_evaluation_end()
            validation._on_evaluation_model_train()

    go_on_in_epoch(trainer)
    with wrapped(validation, run=last_hooks), wrapped(epoch, _should_check_val_fx=lambda *_: True):
        epoch.on_advance_end(fetcher(trainer))


def is_finishing_validation(trainer: pl.Trainer) -> bool:
    return "_should_check_val_fx" in vars(trainer.fit_loop.epoch_loop)


def go_on_in_epoch(trainer: pl.Trainer) -> None:
    """Tell the logger's connector that the epoch's sums so far are to be kept."""
    trainer._logger_connector._first_loop_iter = False


def finish_epoch(trainer: pl.Trainer) -> None:
    """Take the epoch's remaining batches, and end it."""
    with skipped_once(trainer.fit_loop.epoch_loop, "reset"):
        trainer.fit_loop.advance()
    trainer.fit_loop.on_advance_end()


@contextmanager
def in_training_modes(trainer: pl.Trainer) -> Iterator[None]:
    """During a validation, give each layer the mode that it has in training."""
    modes = need(trainer, "fit_loop.epoch_loop.val_loop._module_mode.mode") if trainer.validating else {}
    with ExitStack() as stack:
        for name, module in trainer.lightning_module.named_modules():
            if name in modes:
                stack.enter_context(shadowed(module, training=modes[name]))
        yield


# Logged values


class Logged(TypedDict):
    """What `self.log` has collected. Schedulers, early stopping and the best model's choice read it."""

    #: For training and for validation, by key: the arguments of `log`, and the sums so far.
    results: list[dict[str, Any]]
    metrics: dict[str, object]
    hook: str | None
    is_first: bool | None


def _results(trainer: pl.Trainer) -> list[Any]:
    return [need(trainer, f"fit_loop.epoch_loop.{loop}_results") for loop in ("", "val_loop.")]


def _detached(values: Mapping[str, object]) -> dict[str, object]:
    return {name: one.detach() if isinstance(one, torch.Tensor) else one for name, one in values.items()}


def logged(trainer: pl.Trainer) -> Logged:
    def described(item: Any) -> dict[str, object]:
        meta, sync = (
            {field.name: getattr(item.meta, field.name) for field in dataclasses.fields(item.meta)},
            item.meta.sync,
        )
        meta.update(reduce_fx=item.meta.reduce_fx.__name__, _sync=None)
        names = ["_forward_cache", *(("value", "cumulated_batch_size") if item.is_tensor else ())]
        sums = _detached({name: vars(item)[name] for name in names if name in vars(item)})
        return {"meta": meta, "sums": sums, "sync": [sync.should, sync.rank_zero_only]}

    connector = need(trainer, "_logger_connector")
    return Logged(
        results=[
            {key: described(item) for key, item in one.items() if not item.has_reset} for one in _results(trainer)
        ],
        metrics=_detached(connector._callback_metrics),
        hook=connector._current_fx,
        is_first=connector._first_loop_iter,
    )


def restore_logged(trainer: pl.Trainer, saved: Logged) -> None:
    connector = trainer._logger_connector
    for results, items in zip(_results(trainer), saved["results"]):
        names = sys.modules[type(results).__module__]
        # Lightning refuses a key that comes again with other arguments, but the script may have been edited.
        lenient = type("_Metadata", (need(names, "_Metadata"),), {"__ne__": lambda *_: False})
        for key, item in items.items():
            meta, (syncs, on_rank_zero) = lenient(**item["meta"]), item["sync"]
            meta.sync = need(names, "_Sync")(_should=syncs, fn=trainer.strategy.reduce, rank_zero_only=on_rank_zero)
            results[key] = made = need(names, "_ResultMetric")(meta, "value" in item["sums"])
            vars(made).update(item["sums"], _update_count=1)
            if not made.is_tensor:
                made.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
    connector._callback_metrics.update(saved["metrics"])
    connector._current_fx, connector._first_loop_iter = saved["hook"], saved["is_first"]


# Virtual ranks


def results_in_use(trainer: pl.Trainer) -> Any:
    return need(trainer, "_results")


def batch_size_of(trainer: pl.Trainer, batch: object) -> int:
    return int(sys.modules[type(results_in_use(trainer)).__module__].extract_batch_size(batch))


def log_again(trainer: pl.Trainer, hook: str, name: str, value: object, options: Mapping[str, object]) -> None:
    """Make a call of `log` that was recorded in a turn."""
    results_in_use(trainer).log(hook, name, value, sync_dist_fn=trainer.strategy.reduce, **options)
    trainer._logger_connector._current_fx = hook


def wrap_closures(trainer: pl.Trainer, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return wrapped(trainer.fit_loop.epoch_loop.automatic_optimization, _make_closure=wrapper)


def take_zero_grad(closure: Any) -> Callable[[], None]:
    """Take out the call with which a closure clears the gradients, between its forward and its backward pass."""
    zero_grad, closure._zero_grad_fn = need(closure, "_zero_grad_fn"), None
    return zero_grad or nothing


def before_transfer(module: pl.LightningModule) -> Callable[..., object]:
    return cast("Callable[..., object]", functools.partial(type(module)._on_before_batch_transfer, module))


def wrap_before_transfer(module: pl.LightningModule, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return wrapped(module, _on_before_batch_transfer=wrapper)


def not_copying_weights(strategy: type) -> AbstractContextManager[None]:
    """Outside `fit`, DDP's strategy copies rank 0's weights, which it cannot do with shards."""
    return wrapped(sys.modules[strategy.__module__], _sync_module_states=nothing)


def set_device_mesh(module: pl.LightningModule, mesh: object) -> None:
    module._device_mesh = mesh
