"""A DataLoader whose batches are a pure function of the seed, the epoch, the position and the rank."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

from torch.utils import data

from dist_repro.data import sharding
from dist_repro.data.reader import ResumableLoader, reader_of
from dist_repro.errors import ReproError
from dist_repro.process import overrides
from dist_repro.rng import split_check
from dist_repro.startup.initialization import check_rank
from dist_repro.torch.data import conversion
from dist_repro.torch.data.indexed import IndexedReader, Order
from dist_repro.torch.data.iterable.reader import IterableReader
from dist_repro.torch.data.reader import TRANSPORT, Options, TorchReader

T_co = TypeVar("T_co", covariant=True)
_SHARDS_ITSELF = (
    "virtual_ranks= shards the data itself. Leave out shard=, rank=, and any sampler or dataset that takes a rank's "
    "share."
)
_WITHOUT_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}


class DataLoader(ResumableLoader, data.DataLoader[T_co]):  # type: ignore[misc]
    """The stock loader's arguments, with sharding built in and a position that a `Run` can restore.

    Batches do not depend on workers or prefetching, and iterating leaves the global generators alone.
    The order comes from the global seed, so `generator` is not used.

    Args:
        name: Keys the order and the augmentation. Two shuffled loaders of one run need different ones.
        shard: False gives every rank all the data.
        rank: With `world_size`, this process's share, in place of its place in the job.
        pad: Where the ranks cannot get as many batches without repeating samples, whether to repeat some.
        virtual_ranks: Shard for this many virtual ranks. Each item is then for `VirtualRanks.each`.
        shards: Into how many logical shards an iterable dataset is cut, over all ranks.
        presharded: The dataset or sampler gives only this rank's share already.
    """

    #: Accelerate's `prepare` hands back a loader that has this, and does not shard it a second time.
    _is_accelerate_prepared = True

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        name: str = "data",
        shard: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
        virtual_ranks: int | None = None,
        shards: int | None = None,
        presharded: bool = False,
        **kwargs: Any,
    ) -> None:
        check_rank()
        iterable = isinstance(dataset, data.IterableDataset)
        if not iterable and not hasattr(dataset, "__getitem__"):
            raise ReproError(
                f"{type(dataset).__name__} is no dataset. Give it __getitem__ and __len__, or derive it from "
                "torch.utils.data.IterableDataset."
            )
        if shards is not None and not iterable:
            raise ReproError("shards= is for iterable datasets. A map-style one needs none: leave it out.")
        try:
            given = inspect.signature(data.DataLoader).bind(dataset, *args, **kwargs).arguments
            data.DataLoader.__init__(self, dataset, *args, **kwargs)
        except (TypeError, ValueError) as error:
            raise ReproError(f"The loader's arguments are not valid: {error}. See torch's DataLoader.") from error
        if not given.get("in_order", True):
            raise ReproError("in_order=False makes the order of batches depend on timing. Leave it out.")

        if (asked := overrides.current()) and asked.workers is not None:
            self._set_workers(asked.workers)

        self._pad = bool(pad)
        share = sharding.choose(shard=shard, rank=rank, world_size=world_size, virtual_ranks=virtual_ranks)
        self._reader: TorchReader
        if iterable:
            self._reader = IterableReader(name, share, self._options(), shards, presharded=presharded)
        else:
            by_batch = given.get("batch_sampler") is not None
            order = Order(bool(given.get("shuffle")), given.get("batch_sampler" if by_batch else "sampler"), by_batch)
            self._reader = IndexedReader(name, share, self._options(), order, presharded=presharded)
        if share.virtual and (self._reader.presharded or not share.spans_job):
            raise ReproError(_SHARDS_ITSELF)

    @classmethod
    def from_loader(cls, loader: object, **ours: object) -> DataLoader[Any]:
        """Ours, with a stock loader's dataset, sampler, collator and options. `ours` adds or replaces arguments.

        Accelerate or Fabric may have wrapped the loader. The batches then still go to the device.
        """
        made = converted(loader, cls, **ours)
        if made is not loader and reader_of(made).shares_dataset():
            split_check.compare(made.dataset, "loader")
        return made

    def _options(self) -> Options:
        transport = {name: getattr(self, name) for name in TRANSPORT}
        drop_last = bool(self.drop_last)
        return Options(
            self.dataset, self.batch_size, drop_last, self._pad, self.collate_fn, self.worker_init_fn, transport
        )

    def _current_reader(self) -> TorchReader:
        self._reader.options = self._options()
        return self._reader

    def _set_workers(self, count: int) -> None:
        # The stock loader refuses to change these, and refuses most of them without workers.
        vars(self).update(
            {"prefetch_factor": self.prefetch_factor or 2} if count else _WITHOUT_WORKERS, num_workers=count
        )
        if not count:
            self.multiprocessing_context = None


def for_virtual_ranks(loader: object, count: int) -> DataLoader[Any]:
    """As `converted`, for a trainer with virtual ranks. One of our own loaders is divided anew."""
    if not isinstance(loader, DataLoader):
        return converted(loader, virtual_ranks=count)
    reader = reader_of(loader)
    if reader.presharded or not reader.sharding.spans_job:
        raise ReproError(_SHARDS_ITSELF)
    if reader.sharding != (share := sharding.choose(virtual_ranks=count)):
        reader.reshard(share)
    return loader


def converted(loader: object, cls: type[DataLoader[Any]] = DataLoader, /, **ours: object) -> DataLoader[Any]:
    """As `from_loader`, for a trainer. That compares the ranks' splits in a collective call, which stops them all."""
    loader, move = conversion.unwrap(loader)
    if not isinstance(loader, DataLoader):
        arguments = conversion.arguments(loader)
        if (
            ours.keys() & {"shard", "rank", "virtual_ranks"}
            and type(arguments.get("sampler")) is data.DistributedSampler
        ):
            sampler = arguments.pop("sampler")  # the data is to be divided in another way
            arguments.update(shuffle=sampler.shuffle)
        if ours.get("virtual_ranks") and arguments.get("presharded") is False:
            arguments.update(shards=1)  # on several processes, Accelerate would have dealt this stream out
        if ours.get("num_workers") == 0:
            arguments.update(_WITHOUT_WORKERS, multiprocessing_context=None)
        arguments.update(ours)
        loader = cls(**arguments)
    elif ours:
        raise ReproError(f"This is a dist_repro loader already. Pass {next(iter(ours))}= where it is made.")
    if move:
        reader_of(loader).move = move
    return loader
