"""Finds the newest whole checkpoint and brings it to all ranks, which may share no file system."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, TypeVar

from dist_repro.checkpoint import blobs, verified_read
from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.blobs import Blob
from dist_repro.checkpoint.contents import Checkpoint
from dist_repro.checkpoint.manifest import Damaged, Manifest
from dist_repro.checkpoint.store import EXTRA, MAIN, Saved, Store
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError, check_integer, warn
from dist_repro.process.memory import Data
from dist_repro.storage.folders import Folder

T = TypeVar("T")
#: What one rank sees: each candidate with its precedence, and the names of the checkpoints that are set aside.
_Listing = tuple[list[tuple[Saved, int]], list[str]]


def is_checkpoint(folder: Folder) -> bool:
    """Whether a folder is one checkpoint, rather than a run's directory."""
    try:
        names = folder.names()
    except OSError as error:
        raise ReproError(f"Cannot list {folder.location} ({error}). Make it readable and try again.") from error
    return "checkpoints" not in names and any(n == manifests.NAME or manifests.DATA_FILE.fullmatch(n) for n in names)


class Wanted:
    """Which checkpoint to read: the newest in a run directory, one step or tag of it, or one by its path."""

    def __init__(
        self, store: Store, step: int | None = None, tag: str | None = None, *, to_train: bool = False
    ) -> None:
        """`to_train` leaves out the checkpoints that are in doubt, unless a tag or a path has named one."""
        self.store = store
        self.step = None if step is None else check_integer("step", step, 0)
        self.tag = tag
        self._direct, self._to_train = is_checkpoint(store.home), to_train and tag is None

    def folder(self, saved: Saved) -> Folder:
        return self.store.home if self._direct else self.store.folder(saved)

    def manifest(self, saved: Saved) -> Manifest:
        return verified_read.manifest(self.folder(saved), saved.step)

    def candidates(self) -> list[tuple[Saved, int]]:
        """Those that this process can see, each with its precedence among the checkpoints of its step."""
        listed = [Saved(verified_read.manifest(self.store.home).step)] if self._direct else self.store.listing()
        return [(saved, self._precedence(saved)) for saved in listed if self.step in (None, saved.step)]

    def _precedence(self, saved: Saved) -> int:
        """An extra checkpoint is what the script asked for, where the main one may have been added after it."""
        if saved.kind != EXTRA:
            return 1 if saved.kind == MAIN else -1
        manifest = self.store.manifest(saved)
        return 0 if self.tag is None and (manifest is None or manifest.tags) else 2

    def fits(self, saved: Saved) -> bool:
        if self._to_train and saved.kind != MAIN:
            return False
        try:
            manifest = self.manifest(saved)
        except Damaged:
            return True  # it may have been the one, so it gets its warning
        if self._to_train and manifest.doubt and not self._direct:
            return False
        return self.tag is None or self.tag in manifest.tags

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
    saved: Saved
    #: The newer ones that were passed over.
    damaged: list[Saved]
    #: Collective: reads it again.
    again: Callable[[], Checkpoint | None]


def find(cluster: Cluster, call: str, wanted: Wanted) -> Found | None:
    """The newest whole checkpoint that any rank can see, on all ranks. Nothing on disk changes.

    None means that there never was one. If there was and none is whole, that is an error.
    """

    def look() -> _Listing:
        if not wanted.store.is_listed_by(cluster.rank):
            return [], []
        return wanted.candidates(), wanted.store.set_aside_names()

    holders, set_aside = cluster.agree(call, look, _holders)
    problems: dict[Saved, str] = {}
    for fields, holder in holders:
        saved = Saved(*fields)
        try:
            checkpoint = _deliver(cluster, call, wanted, saved, holder)
        except Damaged as damage:
            problems[saved] = str(damage)
            continue
        if checkpoint is None:
            continue
        for problem in problems.values():
            warn(f"A checkpoint is damaged: {problem}. The one of step {saved.step} is used instead.")
        return Found(
            checkpoint, saved, list(problems), functools.partial(_deliver, cluster, call, wanted, saved, holder)
        )
    if problems or (set_aside and wanted.step is None and wanted.tag is None):
        causes = "; ".join(problems.values()) or f"only {', '.join(set_aside)} is left"
        raise ReproError(
            f"No whole checkpoint was found in {wanted.store.path}: {causes}. Restore one from a backup, "
            "or use a new directory to start again."
        )
    return None


def _holders(listings: list[_Listing]) -> _Listing:
    """Each candidate, best first, with the lowest rank that sees it."""
    holders: dict[Saved, int] = {}
    order: dict[Saved, tuple[int, int, int]] = {}
    for rank, (candidates, _) in enumerate(listings):
        for fields, precedence in candidates:
            saved = Saved(*fields)
            holders.setdefault(saved, rank)
            order[saved] = saved.step, precedence, saved.number
    best_first = [(saved, holders[saved]) for saved in sorted(order, key=order.__getitem__, reverse=True)]
    return best_first, sorted({name for _, names in listings for name in names})


class _Files(NamedTuple):
    """What rank 0 wrote."""

    manifest: Manifest
    state: Data
    held: dict[str, Blob]


def _deliver(cluster: Cluster, call: str, wanted: Wanted, saved: Saved, holder: int) -> Checkpoint | None:
    """Have one rank read what rank 0 wrote, and send it on. The shard files are read by all, a share each.

    None if the checkpoint is not what was wanted. Raises `Damaged` on all ranks or on none.
    """
    folder, holding = wanted.folder(saved), cluster.rank == holder
    if not cluster.agree(call, lambda: holding and wanted.fits(saved), any):
        return None
    read = _undamaged(cluster, call, lambda: _read(folder, saved.step) if holding else None)
    manifest, state, held = read if read and cluster.world_size == 1 else _send(cluster, read, holder)
    if manifest.shard_files:
        held.update(_undamaged(cluster, call, lambda: _read_shards(cluster, folder, manifest)))
    return cluster.together(call, lambda: Checkpoint(folder, manifest, state, held))


def _undamaged(cluster: Cluster, call: str, read: Callable[[], T]) -> T:
    """As `Cluster.together`, but damage that one rank finds is raised as `Damaged` on all."""
    results: list[T] = []

    def attempt() -> str | None:
        try:
            results.append(read())
        except Damaged as damage:
            return str(damage)
        return None

    if problem := cluster.agree(call, attempt, lambda found: next(filter(None, found), None)):
        raise Damaged(problem)
    return results[0]


def _read(folder: Folder, step: int) -> _Files:
    manifest = verified_read.manifest(folder, step)
    state = verified_read.state(folder, manifest.state_file)
    return _Files(manifest, state, verified_read.tensors(folder, manifest.tensor_file))


def _send(cluster: Cluster, read: _Files | None, holder: int) -> _Files:
    """Return on all ranks what the holder has read. The others pass None."""
    broadcast = cluster.transport.broadcast
    manifest = manifests.parse(bytes(broadcast(read.manifest.serialize() if read else b"", holder)), "The manifest")
    state, held = broadcast(read.state if read else b"", holder), read.held if read else {}
    spans = blobs.spans(broadcast(blobs.header(held) if read else b"", holder))
    for batch in blobs.batches(spans, 16 * blobs.PIECE):
        if read:
            parts = [held[span.name].read() for span in batch]
            broadcast(parts[0] if len(parts) == 1 else b"".join(parts), holder)
        else:
            held.update(blobs.split(batch, broadcast(b"", holder)))
    return _Files(manifest, state, held)


def _read_shards(cluster: Cluster, folder: Folder, manifest: Manifest) -> dict[str, Blob]:
    if manifests.NAME not in folder.names():
        raise ReproError(
            f"{folder.location} is sharded, but cannot be seen from here. Put the run on a file system "
            "that all hosts share, or in an object store."
        )
    held: dict[str, Blob] = {}
    # With as many ranks as before, a rank's share is the file that it wrote.
    for record in manifest.shard_files[cluster.rank :: cluster.world_size]:
        held.update(verified_read.tensors(folder, record, keep=cluster.world_size in (1, manifest.world_size)))
    return held
