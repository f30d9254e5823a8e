"""Every private name of Lightning and of the Hugging Face Trainer that we rely on. A missing one is a clear error."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

from dist_repro.errors import ReproError


def need(owner: Any, path: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        name = getattr(owner, "__name__", type(owner).__name__)
        raise ReproError(
            f"dist_repro needs {name}.{path}, which this release of the trainer does not have. Upgrade dist_repro, or "
            "use a version that docs/guarantees.md lists as tested."
        ) from None


# Lightning


def wrap_loader_preparation(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper(stock, loader, ...)` is called in place of the function that rebuilds loaders for distribution."""
    connector = need(trainer, "_data_connector")
    if not isinstance(stock := need(connector, "_prepare_dataloader"), functools.partial):
        connector._prepare_dataloader = functools.partial(wrapper, stock)


def choose_checkpoint(trainer: Any, choose: Callable[[], Any]) -> None:
    """`fit` resumes from what `choose` returns, whatever it was given."""
    connector = need(trainer, "_checkpoint_connector")
    restore = need(connector, "_restore_modules_and_callbacks")
    connector._restore_modules_and_callbacks = lambda _, *args: restore(choose(), *args)


def cluster_environment(trainer: Any) -> Any:
    return need(trainer, "_accelerator_connector.cluster_environment")


def is_accumulating(trainer: Any) -> bool:
    return bool(need(trainer, "fit_loop._should_accumulate")())


def knows_length(trainer: Any) -> bool:
    return need(trainer, "fit_loop._data_fetcher.length") is not None


def fetches_batch_by_batch(trainer: Any) -> bool:
    return type(need(trainer, "fit_loop._data_fetcher")).__name__ == "_PrefetchDataFetcher"


# Hugging Face


class RngStateHooks:
    """Turns the Trainer's private hooks for its RNG files into one of ours. It comes before the Trainer as a base."""

    def _save_repro_state(self, output_dir: str) -> None:
        raise NotImplementedError

    def _save_rng_state(self, output_dir: str) -> None:
        self._save_repro_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """All generators were restored as training began."""


def check_rng_state_hooks(trainer_class: type) -> None:
    """If the Trainer no longer called them, its checkpoints would silently lack our part."""
    need(trainer_class, "_save_rng_state")
    need(trainer_class, "_load_rng_state")


def without_unused_columns(trainer: Any, dataset: Any) -> Any:
    return need(trainer, "_remove_unused_columns")(dataset, description="Training")


def collator_without_unused_columns(trainer: Any) -> Any:
    return need(trainer, "_get_collator_with_removed_columns")(trainer.data_collator, description="Training")


def train_sampler(trainer: Any, dataset: Any) -> Any:
    return need(trainer, "_get_train_sampler")(dataset)


def train_batch_size(trainer: Any) -> int:
    return int(need(trainer, "_train_batch_size"))
