"""The key of every random stream. Frozen: any change here changes users' results."""

from __future__ import annotations

from dist_repro.rng.keys import Part, branch, key

#: In the place of an index that does not apply.
NONE = -1


def set_up(seed: int, rank: int) -> bytes:
    return key(seed, "init", rank)


def step(seed: int, number: int, rank: int | None) -> bytes:
    """With virtual ranks, None is for the part of a step outside their turns, which is the same everywhere."""
    return key(seed, "step", number, "all" if rank is None else rank)


def after_step(seed: int, steps_done: int, rank: int | None) -> bytes:
    """Only for a run with no directory, whose ranks must find their streams again without having saved them."""
    return key(seed, "after", steps_done, "all" if rank is None else rank)


def turn_between_steps(seed: int, last_step: int, loop: int, virtual_rank: int) -> bytes:
    return key(seed, "each", last_step, loop, virtual_rank)


def shared(seed: int, name: str, last_step: int, entry: int, group: int | None) -> bytes:
    return key(seed, "shared", name, last_step, entry, NONE if group is None else group)


def split(seed: int, last_step: int, count: int) -> bytes:
    """For a `random_split` between steps, on several ranks."""
    return key(seed, "split", last_step, count)


def derived(seed: int, *path: Part) -> bytes:
    return key(seed, "derive", *path)


def first_weights(seed: int, name: str) -> bytes:
    return key(seed, "weights", name)


def stock_worker(seed: int, rank: int, worker: int, base_seed: int) -> bytes:
    return key(seed, "worker", rank, worker, base_seed)


# Our loaders


def order(seed: int, loader: str, epoch: int) -> bytes:
    return key(seed, "order", loader, epoch)


def batches(seed: int, loader: str, epoch: int, rank: int) -> bytes:
    return key(seed, "batches", loader, epoch, rank)


def batch(of_batches: bytes, position: int) -> bytes:
    return key(of_batches, position)


def worker_base_seeds(seed: int, loader: str, rank: int) -> bytes:
    return key(seed, "workers", loader, rank)


# Iterable datasets


def iterable_epoch(seed: int, loader: str, epoch: int, rank: int | None) -> bytes:
    """The rank counts only for a dataset that takes its own share."""
    return key(seed, "stream", loader, epoch, NONE if rank is None else rank)


def shard_batch(of_epoch: bytes, shard: int, position: int) -> bytes:
    return key(of_epoch, shard, position)


def first_item(of_batch: bytes) -> bytes:
    return key(of_batch, "first")


def recut_batch(of_epoch: bytes, loader: str, index: int) -> bytes:
    """For the batches that an epoch's last items are cut into."""
    return key(loader, of_epoch, "last", index)


def pipeline_stage(of_epoch: bytes, stage: int, shard: int | None) -> bytes:
    return key(of_epoch, stage, NONE if shard is None else shard)


# A user's own tf.data pipeline or PyDataset


def tf_data_epoch(epoch: int, segment: int) -> bytes:
    """A pipeline that ends in `repeat()` is read in segments. Any other has one for each epoch."""
    return key("pipeline", epoch, segment)


def tf_data_op(of_epoch: bytes, seeds: tuple[int, ...], rank: int) -> bytes:
    """The op's own two seeds come from the stream that the pipeline was built in."""
    return key(of_epoch, "own", rank, *seeds)


def tf_data_op_before_shard(of_epoch: bytes, seed: int, number: int) -> bytes:
    return key(of_epoch, "shared", seed, number)


def tf_data_layer(of_epoch: bytes, seed: int, rank: int, number: int) -> bytes:
    return key(of_epoch, "layer", seed, rank, number)


def py_dataset(stream: bytes, purpose: str) -> bytes:
    return key(stream, purpose)


# The generators on one stream


def library(stream: bytes, name: str) -> bytes:
    return branch(stream, name)


def held_generator(stream: bytes, path: str) -> bytes:
    return branch(stream, "owned", path)


def eager_op(of_library: bytes, count: int) -> bytes:
    return key(of_library, count)
