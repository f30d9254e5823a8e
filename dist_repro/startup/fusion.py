"""Horovod's tensor fusion.

By default Horovod packs whichever tensors are ready into one buffer, so timing decides the order of their sums. We have
it pack only the groups that the script names with `groups=`, which are the same in every step.
"""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import os
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from dist_repro.cluster.backends import horovod
from dist_repro.errors import ReproError
from dist_repro.frameworks import PrivateNames, Slot, packages_of
from dist_repro.job import Scalar

THRESHOLD, GROUPS_ONLY = "HOROVOD_FUSION_THRESHOLD", "HOROVOD_DISABLE_GROUP_FUSION"
#: Horovod's own default. Setting it keeps the autotuner from changing it.
_BUFFER_BYTES = 128 << 20
#: Has a framework's Horovod reduce each tensor of a group by itself, and returns whether it could.
TAKE_APART = Slot[Callable[[], bool]]()

need = PrivateNames(lambda name: ReproError(f"dist_repro needs Horovod's {name}. Use Horovod 0.28.1.")).need


def replace(module: object, name: str, function: object) -> None:
    need(module, name)
    setattr(module, name, function)


@functools.cache
def _can_fuse_groups_only() -> bool:
    """Older releases also pack the tensors that are in no group, whatever `GROUPS_ONLY` says."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("horovod"))[:3])) >= (0, 28, 1)
    except importlib.metadata.PackageNotFoundError:
        return False


def variables() -> dict[str, str]:
    """What `hvd.init()` must read. The user may choose the buffer's size."""
    if not _can_fuse_groups_only():
        return {THRESHOLD: "0"}
    return {THRESHOLD: os.environ.get(THRESHOLD) or str(_BUFFER_BYTES), GROUPS_ONLY: "1"}


def follows_timing(environ: Mapping[str, str]) -> bool:
    groups_only = THRESHOLD in environ and environ.get(GROUPS_ONLY) == "1" and _can_fuse_groups_only()
    return environ.get(THRESHOLD) != "0" and not groups_only


def environment() -> dict[str, Scalar]:
    return {name: os.environ.get(name) for name in (THRESHOLD, GROUPS_ONLY)} if "horovod" in sys.modules else {}


def facts(optimizer: object) -> dict[str, Scalar]:
    """The groups of a `DistributedOptimizer`: their number, or a digest of the shapes in them."""
    if "horovod" not in sys.modules or "horovod" not in packages_of(optimizer):
        return {}
    held = getattr(optimizer, "__dict__", {})
    if reduce := held.get("_allreduce_grads"):
        groups = inspect.getclosurevars(getattr(reduce, "python_function", reduce)).nonlocals.get("groups")
    else:
        groups = held.get("_groups")
    if isinstance(groups, list):
        shapes = [[tuple(tensor.shape) for tensor in group] for group in groups]
        groups = f"{len(groups)} lists ({zlib.crc32(repr(shapes).encode()):08x})"
    return {"groups": None if os.environ.get(THRESHOLD) == "0" else groups}


def keep_off(saved: Mapping[str, Scalar]) -> None:
    """Go on without fusion if the saved run had none, since a group's sums have other bits in one buffer.

    Horovod has read its threshold by now, so groups are handed to it one tensor at a time.
    """
    if saved.get(THRESHOLD) != "0" or environment().get(THRESHOLD, "0") == "0" or follows_timing(os.environ):
        return
    if horovod.live() is not None:
        if "horovod.tensorflow" in sys.modules and not TAKE_APART.of("tensorflow")():
            return
        if operations := sys.modules.get("horovod.torch.mpi_ops"):
            _take_torchs_groups_apart(operations)
    os.environ[THRESHOLD] = "0"


def _take_torchs_groups_apart(operations: Any) -> None:
    """The last tensor's handle stands for the group."""
    reduce, wait = need(operations, "_allreduce_async"), need(operations, "mpi_lib.horovod_torch_wait_and_clear")
    results, others = need(operations, "_handle_map"), dict[int, list[int]]()

    def reduce_each(tensors: Sequence[object], outputs: Sequence[object], name: str | None, *options: object) -> int:
        pairs = enumerate(zip(tensors, outputs))
        handles: list[int] = [reduce(*pair, name and f"{name}.{index}", *options) for index, pair in pairs]
        results[handles[-1]], others[handles[-1]] = (tuple(tensors), tuple(outputs)), handles[:-1]
        return handles[-1]

    def wait_for_all(handle: int) -> None:
        for other in others.pop(handle, ()):
            operations.synchronize(other)
        wait(handle)

    replace(operations, "_grouped_allreduce_async", reduce_each)
    replace(operations.mpi_lib, "horovod_torch_wait_and_clear", wait_for_all)
