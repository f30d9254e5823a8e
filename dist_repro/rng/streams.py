"""The streams that users open themselves: by name, for a block, or for a stock loader's worker."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dist_repro.errors import ReproError, check_integer
from dist_repro.job import current
from dist_repro.rng import dataset_generators, derivations, global_generators, keys, split_check
from dist_repro.rng.global_generators import counters
from dist_repro.rng.set_up_draws import SHARED, set_up_draws

#: Among the counters of `shared`, that of `random_split`. No block has a negative group.
SPLITS = ("random_split", -1)

#: The group of each `shared` block that is open, innermost last.
_blocks: list[int | None] = []


def in_shared_block(*, per_group: bool = False) -> bool:
    """With `per_group`, only a block whose draws differ between groups counts."""
    return bool(_blocks) and not (per_group and _blocks[-1] is None)


def derive_seed(*path: int | str | bytes, bits: int = 63) -> int:
    """A non-negative integer that depends only on the global seed and the path.

    It is the same on all ranks: add `current().rank` to the path for one that is not. Pass `bits=32`
    for libraries that take no more, such as scikit-learn and `numpy.random.seed`.
    """
    bits = check_integer("bits", bits, 1)
    if bits > 256:
        raise ReproError(f"bits={bits} is more than a key holds. Pass at most 256.")
    return keys.integer(derivations.derived(current().seed, *map(keys.check_part, path)), bits)


@contextmanager
def shared(name: str, *, group: int | None = None) -> Iterator[None]:
    """Draw the same numbers on all ranks, or on all that pass the same `group`. Nothing is sent.

    The stream depends on the name, the step and how often the name was entered since the step began.
    The outer stream is back on exit.
    """
    if not isinstance(name, str):
        raise ReproError(f"shared() got {name!r} as its name. Pass a string, as in shared('setup').")
    if group is not None:
        group = check_integer("group", group, 0)
    if worker_info() is not None:
        raise ReproError(
            "shared() was entered while a loader was fetching. Workers know no steps, so its draws would depend on "
            "their number and on resumes. Draw in the training loop, or seed a generator with "
            "derive_seed(name, index)."
        )
    stream = _stream_of(name, group)
    outer = global_generators.capture()
    _blocks.append(group)
    try:
        global_generators.rekey(stream)
        yield
    finally:
        _blocks.pop()
        global_generators.restore(outer)


def _stream_of(name: str, group: int | None) -> bytes:
    subject = repr([name, group])
    if (source := set_up_draws.again(SHARED, subject)) is not None:
        return bytes.fromhex(source)
    stream = derivations.shared(current().seed, name, counters.step, counters.entries[name, group], group)
    counters.entries[name, group] += 1
    set_up_draws.note(SHARED, subject, stream.hex()[:12], stream.hex())
    return stream


@contextmanager
def isolate_rng(*, enabled: bool = True, devices: Sequence[object] | None = None) -> Iterator[None]:
    """Undo a block's or a function's draws from the global generators. It never starts CUDA.

    `devices` limits the accelerators covered to the given indices or devices; `[]` covers none.
    """
    if not enabled:
        yield
        return
    if devices is not None and not isinstance(devices, (list, tuple, range)):
        raise ReproError(f"devices={devices!r} is not a list. Pass one such as [0], or [] for the CPU alone.")
    outer, entries = global_generators.capture(None if devices is None else list(devices)), counters.entries.copy()
    try:
        yield
    finally:
        global_generators.restore(outer)
        counters.entries = entries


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
