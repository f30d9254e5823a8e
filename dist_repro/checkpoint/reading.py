"""Reads a run directory from one process, without `init`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from dist_repro.checkpoint import exchange
from dist_repro.checkpoint.encoding import Decoder
from dist_repro.checkpoint.manifest import Damaged
from dist_repro.checkpoint.store import PathLike, Store, read_manifest
from dist_repro.cluster.group import Cluster
from dist_repro.cluster.transport import Alone
from dist_repro.errors import ReproError, check_integer, warn


def load(path: PathLike, *, step: int | None = None, tag: str | None = None, rank: int = 0) -> dict[str, Any]:
    """One rank's saved state by name, with tensors on the CPU: `net.load_state_dict(load(path)["model"])`.

    `path` is a run directory or one checkpoint in it. The newest whole checkpoint that fits is read.
    """
    rank = check_integer("rank", rank, 0)
    wanted = exchange.Wanted(Store(path), step, tag)
    found = exchange.find(Cluster("single", Alone(), 0), "load()", wanted)
    if found is None:
        raise wanted.absent()
    checkpoint = found.checkpoint
    if rank >= checkpoint.manifest.world_size:
        raise ReproError(f"{checkpoint.where} has no rank {rank}. Pass one below {checkpoint.manifest.world_size}.")
    decoder = Decoder(checkpoint.blobs)
    return {name: decoder.decode(entry["state"]) for name, entry in checkpoint.tree(rank)["entries"].items()}


def stored_seed(path: PathLike) -> int | None:
    """The seed of the checkpoints at a path, or None if there are none: `init(stored_seed(path))`."""
    wanted = exchange.Wanted(Store(path))
    steps = wanted.steps()
    for step in reversed(steps):
        with suppress(Damaged):
            return read_manifest(wanted.folder(step)).seed
    if steps:
        # Not an error: this may be one rank of many, and `resume` is about to refuse on all of them.
        warn(f"Every manifest in {wanted.store.path} is damaged, so its seed is unknown. Restore a backup.")
    return None
