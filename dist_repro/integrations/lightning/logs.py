"""Records a turn's calls of `self.log`, and makes them again on every process for all virtual ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from dist_repro.integrations.lightning import private
from dist_repro.integrations.shadows import wrapped
from dist_repro.integrations.virtual.collectives import reduced

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Log(NamedTuple):
    hook: str
    name: str
    #: None for a torchmetrics object, which `options` names.
    value: torch.Tensor | None
    options: dict[str, Any]

    @property
    def reduction(self) -> str:
        given = self.options["reduce_fx"]
        return str(getattr(given, "__name__", given)).upper().replace("MEAN", "AVG")


@contextmanager
def recording(trainer: Trainer, batch: object) -> Iterator[list[Log]]:
    logs: list[Log] = []

    def record(stock: object, hook: str, name: str, value: object, **options: Any) -> None:
        del options["sync_dist_fn"], options["sync_dist_group"]
        log = Log(hook, name, value.detach().clone() if isinstance(value, torch.Tensor) else None, options)
        if options["batch_size"] is None:
            is_weighted = log.value is not None and options["on_epoch"] and log.reduction == "AVG"
            options["batch_size"] = private.batch_size_of(trainer, batch) if is_weighted else 1
        logs.append(log)

    with wrapped(private.results_in_use(trainer), log=record):
        yield logs


def combined(by_rank: Sequence[list[Log]]) -> list[Log]:
    """Rank 0's calls, as its logger would see them. With `sync_dist`, the value is that of all ranks."""
    found, waiting = [], [list(logs) for logs in by_rank]
    for log in by_rank[0]:
        if log.value is not None and log.options["sync_dist"] and not log.options["rank_zero_only"]:
            places = [next((i for i, one in enumerate(logs) if one[:2] == log[:2]), None) for logs in waiting]
            log = _of_all([logs.pop(place) for logs, place in zip(waiting, places) if place is not None])
        found.append(log)
    return found


def _of_all(logs: Sequence[Log]) -> Log:
    first, sizes = logs[0], [log.options["batch_size"] for log in logs]
    values = [
        log.value.to(torch.promote_types(log.value.dtype, torch.float32)) for log in logs if log.value is not None
    ]
    if first.reduction == "AVG" and len(set(sizes)) > 1:
        value = reduced([value * size for value, size in zip(values, sizes)], "SUM") / sum(sizes)
    else:
        value = reduced(values, first.reduction)
    return first._replace(value=value, options={**first.options, "batch_size": sum(sizes)})


def replay(trainer: Trainer, logs: Sequence[Log]) -> None:
    for hook, name, value, options in logs:
        logged = trainer.lightning_module.get_submodule(options["metric_attribute"]) if value is None else value
        private.log_again(trainer, hook, name, logged, options)
