"""Seeding for the workers of a stock PyTorch DataLoader."""

from __future__ import annotations

import sys
from typing import Any

from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import dataset_generators, derivations, split_check


def worker_info() -> Any:
    """None outside a loader worker."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def worker_init(worker_id: int) -> None:
    """Give a loader worker a stream of its own: `DataLoader(..., worker_init_fn=dist_repro.worker_init)`.

    It covers the global generators and those that the dataset or its transforms hold.
    """
    job = current()
    info = worker_info()
    if info is None:
        raise ReproError(
            "worker_init was called outside a loader worker. Pass it without calling it: "
            "DataLoader(..., worker_init_fn=dist_repro.worker_init)."
        )
    if info.id == 0:
        split_check.compare(info.dataset, "worker")
    epoch_seed = info.seed - info.id  # the loader draws this anew for each epoch
    dataset_generators.rekey(
        dataset_generators.find(dataset=info.dataset),
        derivations.stock_worker(job.seed, job.rank, worker_id, epoch_seed),
    )
