"""Collective saving and finding of checkpoints, for ranks that may share no file system."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dist_repro.checkpoint import blobs, patches
from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.blobs import Blob
from dist_repro.checkpoint.contents import Checkpoint, differing_entries, serialize_state
from dist_repro.checkpoint.manifest import Damaged, Manifest
from dist_repro.checkpoint.store import Store, read_files, read_manifest
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError, check_integer, warn


def write(
    cluster: Cluster, call: str, store: Store, manifest: Manifest, tree: Any, held: Mapping[str, Blob]
) -> list[str]:
    """Send rank 0 what it lacks of each rank's tree, and have it write. The ranks must have just met.

    Returns the names of the entries that differ between ranks.
    """
    transport = cluster.transport
    offer = json.dumps([tree, list(held)]).encode() if cluster.rank == 0 else b""
    base, known = json.loads(bytes(transport.broadcast(offer, 0)))
    unknown = held.keys() - set(known)
    by_rank = transport.gather(json.dumps(list(patches.diff(base, tree))).encode())
    extras = transport.gather(b"".join(blobs.serialize({name: held[name] for name in sorted(unknown)})))

    def commit() -> list[str] | None:
        if cluster.rank != 0:
            return None
        everything = dict(held)
        for extra in extras:
            everything.update(blobs.parse(extra))
        parsed = [json.loads(bytes(patch)) for patch in by_rank]
        store.write(manifest, serialize_state(base, parsed), blobs.serialize(everything))
        return differing_entries(parsed)

    differing: list[str] = cluster.agree(call, commit, lambda results: results[0])
    return differing


class Wanted:
    """Which checkpoint to read: the newest in a run directory, one step or tag of it, or one by its path."""

    def __init__(self, store: Store, step: int | None = None, tag: str | None = None) -> None:
        self.store = store
        self.step = None if step is None else check_integer("step", step, 0)
        self.tag = tag
        path = store.path
        self._direct = (path / manifests.NAME).exists() or any(path.glob("tensors-*.safetensors"))
        self._direct &= not store.steps()

    def folder(self, step: int) -> Path:
        return self.store.path if self._direct else self.store.folder(step)

    def steps(self) -> list[int]:
        """The candidates that this process can see."""
        steps = [read_manifest(self.store.path).step] if self._direct else self.store.steps()
        return [step for step in steps if self.step in (None, step) and self._tagged(step)]

    def _tagged(self, step: int) -> bool:
        try:
            return self.tag is None or self.tag in read_manifest(self.folder(step)).tags
        except Damaged:
            return True  # it may have been the one, so it gets its warning

    def absent(self) -> ReproError:
        which = (f" of step {self.step}" if self.step is not None else "") + (
            f" tagged {self.tag!r}" if self.tag is not None else ""
        )
        steps = self.store.steps()
        return ReproError(
            f"There is no checkpoint{which} in {self.store.path}. "
            + (f"Choose from steps {', '.join(map(str, steps))}." if steps else "Check the path.")
        )


class Found(NamedTuple):
    checkpoint: Checkpoint
    #: The newer steps that were passed over.
    damaged: list[int]


def find(cluster: Cluster, call: str, wanted: Wanted) -> Found | None:
    """The newest whole checkpoint that any rank can see, on all ranks. Nothing on disk changes.

    None means that there never was one. If there was and none is whole, that is an error.
    """
    holders, set_aside = cluster.agree(call, lambda: [wanted.steps(), wanted.store.set_aside_names()], _holders)
    problems: dict[int, str] = {}
    for step, holder in holders:
        outcome = _share(cluster, call, wanted.folder(step), holder)
        if isinstance(outcome, Checkpoint):
            for problem in problems.values():
                warn(f"A checkpoint is damaged: {problem}. The one of step {step} is used instead.")
            return Found(outcome, list(problems))
        problems[step] = outcome
    if problems or (set_aside and wanted.step is None and wanted.tag is None):
        causes = "; ".join(problems.values()) or f"only {', '.join(set_aside)} is left"
        raise ReproError(
            f"No whole checkpoint was found in {wanted.store.path}: {causes}. Restore one from a backup, "
            "or use a new directory to start again."
        )
    return None


def _holders(listings: list[Any]) -> list[Any]:
    """Each step, newest first, with the lowest rank that sees it."""
    holders: dict[int, int] = {}
    for rank, (steps, _) in enumerate(listings):
        for step in steps:
            holders.setdefault(step, rank)
    return [sorted(holders.items(), reverse=True), sorted({name for _, names in listings for name in names})]


def _share(cluster: Cluster, call: str, folder: Path, holder: int) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it."""
    files = [b"", b"", b""]

    def read() -> str | None:
        if cluster.rank == holder:
            try:
                manifest, state, tensors = read_files(folder)
            except Damaged as damage:
                return str(damage)
            files[:] = manifest.serialize(), state, tensors
        return None

    problem: str | None = cluster.agree(call, read, lambda problems: problems[holder])
    if problem is not None:
        return problem
    header, state, tensors = (cluster.transport.broadcast(data, holder) for data in files)
    where = str(folder)
    return cluster.together(call, lambda: Checkpoint(where, manifests.parse(bytes(header), where), state, tensors))
