"""Reads a run directory from one process, without `init`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from dist_repro.checkpoint import finding, writing
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.manifest import Damaged
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.cluster.group import Cluster
from dist_repro.cluster.transport import Alone
from dist_repro.errors import ReproError, check_integer, warn
from dist_repro.process import secrets
from dist_repro.storage import paths
from dist_repro.storage.folders import PathLike


def open_checkpoint(path: PathLike, step: int | None = None, tag: str | None = None) -> Checkpoint:
    writing.settle()
    wanted = finding.Wanted(store_in(paths.to_read(path)), step, tag)
    found = finding.find(Cluster("single", Alone(), 0), "load()", wanted)
    if found is None:
        raise wanted.absent()
    return found.checkpoint


def load(path: PathLike, *, step: int | None = None, tag: str | None = None, rank: int = 0) -> dict[str, Any]:
    """One rank's saved state by name, with whole tensors on the CPU: `net.load_state_dict(load(path)["model"])`.

    `path` is a run directory or one checkpoint in it. The newest whole checkpoint that fits is read.
    """
    rank = check_integer("rank", rank, 0)
    checkpoint = open_checkpoint(path, step, tag)
    if rank >= checkpoint.manifest.world_size:
        raise ReproError(f"{checkpoint.where} has no rank {rank}. Pass one below {checkpoint.manifest.world_size}.")
    decoder = checkpoint.decoder()
    decoder.secret = secrets.MASK
    with well_formed(checkpoint.where):
        return {name: decoder.decode(entry["state"]) for name, entry in checkpoint.tree(rank)["entries"].items()}


def stored_seed(path: PathLike) -> int | None:
    """The seed of the checkpoints at a path, or None if there are none: `init(stored_seed(path))`."""
    wanted = finding.Wanted(store_in(paths.to_read(path)))
    candidates = wanted.candidates()
    for saved, _ in reversed(candidates):
        with suppress(Damaged):
            return wanted.manifest(saved).seed
    if candidates:
        # Not an error: this may be one rank of many, and `resume` is about to refuse on all of them.
        warn(f"Every manifest in {wanted.store.path} is damaged, so its seed is unknown. Restore a backup.")
    return None
