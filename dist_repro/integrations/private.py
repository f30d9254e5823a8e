"""Every private name of Lightning and of the Hugging Face Trainer that we rely on. A missing one is a clear error."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, TypeVar, cast

from dist_repro.errors import ReproError, warn
from dist_repro.frameworks import PrivateNames

if TYPE_CHECKING:
    import lightning.pytorch as pl
    import transformers

Wrapper = TypeVar("Wrapper", bound=Callable[..., object])


def require_version(library: str, version: str, oldest: tuple[int, int], newest_major: int) -> None:
    """Refuse a release that is too old, and warn of one so new that its private parts may have changed."""
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if found < oldest:
        raise ReproError(f"dist_repro cannot make {library} {version} exact. Install {oldest[0]}.{oldest[1]} or later.")
    if found[0] > newest_major:
        warn(f"dist_repro has not been tested with {library} {version}. Check your job with `dist-repro verify`.")


def _unsupported(name: str) -> ReproError:
    return ReproError(
        f"dist_repro needs {name}, which this release of the trainer does not have. Upgrade dist_repro, or use a "
        "version that docs/support.md lists as tested."
    )


need = PrivateNames(_unsupported).need


# Lightning


def wrap_loader_preparation(trainer: pl.Trainer, make_wrapper: Callable[[], Wrapper]) -> Wrapper:
    """`wrapper(stock, loader, ...)` takes the place of what rebuilds loaders. A trainer keeps its first wrapper."""
    connector = need(trainer, "_data_connector")
    if not isinstance(stock := need(connector, "_prepare_dataloader"), functools.partial):
        connector._prepare_dataloader = functools.partial(make_wrapper(), stock)
    return cast(Wrapper, connector._prepare_dataloader.func)


def choose_checkpoint(trainer: pl.Trainer, choose: Callable[[], object]) -> None:
    """`fit` resumes from what `choose` returns, whatever it was given."""
    connector = need(trainer, "_checkpoint_connector")
    restore = need(connector, "_restore_modules_and_callbacks")
    connector._restore_modules_and_callbacks = lambda _, *args: restore(choose(), *args)


def cluster_environment(trainer: pl.Trainer) -> pl.plugins.environments.ClusterEnvironment:
    return need(trainer, "_accelerator_connector.cluster_environment")


def training_loaders(trainer: pl.Trainer) -> tuple[list[Any], str]:
    """The training loaders, and the mode in which they are combined."""
    return list(need(trainer, "fit_loop._combined_loader.flattened")), need(trainer, "fit_loop._combined_loader._mode")


def shards_loaders(trainer: pl.Trainer) -> bool:
    return bool(need(trainer, "_accelerator_connector.use_distributed_sampler"))


def knows_length(trainer: pl.Trainer) -> bool:
    return need(trainer, "fit_loop._data_fetcher.length") is not None


def fetches_batch_by_batch(trainer: pl.Trainer) -> bool:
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


#: Those that we override. If the Trainer no longer called them, its checkpoints would silently lack our part.
RNG_STATE_HOOKS = ("_save_rng_state", "_load_rng_state")
#: What builds the training loader.
LOADER_HOOKS = ("get_train_dataloader", "_get_dataloader")


@contextmanager
def not_skipping_batches(module: ModuleType) -> Iterator[None]:
    """Keep the Trainer from skipping batches at a resume, since our loader is in place already.

    Before 5.26 the Trainer has no method to override for this. It calls Accelerate's function, which rebuilds the
    loader.
    """
    if hasattr(module.Trainer, "get_resumed_dataloader"):
        yield
        return
    stock = need(module, "skip_first_batches")
    vars(module)["skip_first_batches"] = lambda loader, *_, **__: loader
    try:
        yield
    finally:
        vars(module)["skip_first_batches"] = stock


def generation_buffers(trainer: transformers.Trainer) -> list[str]:
    """The attributes in which TRL's online trainers keep completions that later steps go on using."""
    return ["_step", "_buffered_inputs"] if {"_step", "_buffered_inputs"} <= vars(trainer).keys() else []


def without_unused_columns(trainer: transformers.Trainer, dataset: object) -> Any:
    return need(trainer, "_remove_unused_columns")(dataset, description="Training")


def collator_without_unused_columns(trainer: transformers.Trainer) -> Any:
    return need(trainer, "_get_collator_with_removed_columns")(trainer.data_collator, description="Training")


def train_sampler(trainer: transformers.Trainer, dataset: object) -> Any:
    return need(trainer, "_get_train_sampler")(dataset)


def train_batch_size(trainer: transformers.Trainer) -> int:
    return int(need(trainer, "_train_batch_size"))
