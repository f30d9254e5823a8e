"""Reads, from a stock loader, the arguments that make one of ours take its place."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from torch.utils import data

from dist_repro.data.reader import ResumableLoader
from dist_repro.errors import ReproError
from dist_repro.frameworks import is_instance
from dist_repro.job import current
from dist_repro.torch import private
from dist_repro.torch.data.reader import TRANSPORT

_ACCELERATE, _TORCHDATA = "accelerate.data_loader", "torchdata.stateful_dataloader"

#: Keyword arguments of our `DataLoader`.
Arguments = dict[str, Any]


def unwrap(loader: Any) -> tuple[object, Callable[[object], object] | None]:
    """Return the loader without Fabric's wrapper, and the function by which a wrapper moved batches to the device.

    Accelerate's wrapper stays, since it says how the data was to be divided.
    """
    if (inner := private.in_fabric_loader(loader)) is not None:
        package = sys.modules[type(loader).__module__.rpartition(".")[0]]
        move = functools.partial(package.utilities.move_data_to_device, device=loader.device)
        return inner, None if loader.device is None else move
    if is_instance(loader, _ACCELERATE, "DataLoaderAdapter"):
        device = loader.state.device if _dispatches(loader) else loader.device
        send, (_, non_blocking) = sys.modules[_ACCELERATE].send_to_device, private.accelerate_options(loader)
        move = functools.partial(send, device=device, non_blocking=non_blocking)
        return loader, None if device is None else move
    return loader, None


def _dispatches(loader: object) -> bool:
    return is_instance(loader, _ACCELERATE, "DataLoaderDispatcher")


def _check(loader: object) -> None:
    name = type(loader).__name__
    if not isinstance(loader, data.DataLoader):
        raise ReproError(
            f"from_loader() got a {name}. Pass a torch DataLoader, or pass a dataset to dist_repro.torch.DataLoader."
        )
    stateful = is_instance(loader, _TORCHDATA, "StatefulDataLoader") and name == "StatefulDataLoader"
    if private.iterates_for_itself(loader) and not stateful and not isinstance(loader, ResumableLoader):
        raise ReproError(
            f"{name} iterates in its own way, which our loader would leave out. Move that code into the dataset, the "
            "sampler or collate_fn, or into your loop, and pass a plain DataLoader."
        )


def _order(given: object, dataset: object) -> Arguments:
    """The stock samplers give way to our own order, which needs no memory and resumes at once."""
    sampler: Any = private.without_fabric_sampler(given)
    if is_instance(sampler, _ACCELERATE, "SeedableRandomSampler"):  # its seed would differ between ranks
        sampler = data.RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples)
    shuffles = type(sampler) is data.RandomSampler or is_instance(sampler, f"{_TORCHDATA}.sampler", "RandomSampler")
    if (shuffles and not sampler.replacement) or type(sampler) is data.SequentialSampler:
        whole = hasattr(dataset, "__len__") and len(sampler) == len(sampler.data_source) == len(dataset)
        if whole:
            return {"shuffle": shuffles}
    return {"sampler": sampler}


def _batching(batches: Any, dataset: object) -> Arguments:
    if type(batches) is data.BatchSampler or is_instance(batches, f"{_TORCHDATA}.sampler", "BatchSampler"):
        return {"batch_size": batches.batch_size, "drop_last": batches.drop_last, **_order(batches.sampler, dataset)}
    return {"batch_sampler": batches}


def _split(options: Arguments, ranks: int) -> Arguments:
    if not options.get("batch_size"):
        raise ReproError(
            "from_loader() cannot cut a batch sampler's batches up among the ranks. Turn Accelerate's split_batches "
            "off, and have the sampler make batches for one rank."
        )
    return {**options, "batch_size": options["batch_size"] // ranks}


def _of_accelerate(wrapper: Any) -> Arguments:
    loader, job = wrapper.base_dataloader, current()
    dataset, (drop_last, _) = loader.dataset, private.accelerate_options(wrapper)
    parts = dataset, loader.sampler, loader.batch_sampler
    names = "IterableDatasetShard", "BatchSamplerShard"
    shard = next((part for part in parts if any(is_instance(part, _ACCELERATE, name) for name in names)), None)
    found: Arguments
    if isinstance(dataset, data.IterableDataset):
        found = {"batch_size": loader.batch_size, "drop_last": drop_last}
        # Accelerate deals one stream out to the ranks, unless it has given each some files of the dataset.
        dealt = shard is not None or _dispatches(wrapper)
        found.update({"shards": 1} if dealt else {"presharded": job.world_size > 1})
        found.update({"dataset": shard.dataset} if shard is not None else {})
    elif shard is None:
        found = _of_stock(loader)
    elif shard is loader.sampler:
        found = {"batch_size": loader.batch_size, "sampler": shard.batch_sampler}
    else:
        found = {**_batching(shard.batch_sampler, dataset), "pad": shard.even_batches}
    if _dispatches(wrapper) and wrapper.split_batches:
        return _split(found, job.world_size)
    if shard is None:
        return found
    if shard.num_processes != job.world_size:  # some ranks share their batches
        found.update(rank=shard.process_index, world_size=shard.num_processes)
    return _split(found, shard.num_processes) if shard is not dataset and shard.split_batches else found


def _of_stock(loader: data.DataLoader[object]) -> Arguments:
    if isinstance(loader.dataset, data.IterableDataset):
        return {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_sampler is None:
        return {"batch_size": None, **_order(loader.sampler, loader.dataset)}
    return _batching(loader.batch_sampler, loader.dataset)


def arguments(loader: Any) -> Arguments:
    prepared = is_instance(loader, _ACCELERATE, "DataLoaderAdapter")
    stock = loader.base_dataloader if prepared else loader
    _check(stock)
    found = {name: getattr(stock, name) for name in ("dataset", "collate_fn", "worker_init_fn", *TRANSPORT)}
    found.update({} if getattr(stock, "in_order", True) else {"in_order": False})
    return {**found, **(_of_accelerate(loader) if prepared else _of_stock(stock))}
