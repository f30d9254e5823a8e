"""Finds the newest whole checkpoint and brings it to all ranks, which may share no file system."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from dist_repro.checkpoint.format import blobs, verified_read
from dist_repro.checkpoint.format import manifest as manifests
from dist_repro.checkpoint.format.blobs import Blob
from dist_repro.checkpoint.format.contents import Checkpoint
from dist_repro.checkpoint.format.manifest import Damaged, Manifest
from dist_repro.checkpoint.stores.base import EXTRA, MAIN, Saved, Store
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError, check_integer, warn
from dist_repro.storage.folders import Folder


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


def find(cluster: Cluster, call: str, wanted: Wanted) -> Found | None:
    """The newest whole checkpoint that any rank can see, on all ranks. Nothing on disk changes.

    None means that there never was one. If there was and none is whole, that is an error.
    """

    def look() -> list[Any]:
        if wanted.store.home.remote and cluster.rank != 0:
            return [[], []]
        return [wanted.candidates(), wanted.store.set_aside_names()]

    holders, set_aside = cluster.agree(call, look, _holders)
    problems: dict[Saved, str] = {}
    for fields, holder in holders:
        saved = Saved(*fields)
        try:
            checkpoint = _Delivery(cluster, call, wanted, saved, holder).complete()
        except Damaged as damage:
            problems[saved] = str(damage)
            continue
        if checkpoint is None:
            continue
        for problem in problems.values():
            warn(f"A checkpoint is damaged: {problem}. The one of step {saved.step} is used instead.")
        return Found(checkpoint, saved, list(problems))
    if problems or (set_aside and wanted.step is None and wanted.tag is None):
        causes = "; ".join(problems.values()) or f"only {', '.join(set_aside)} is left"
        raise ReproError(
            f"No whole checkpoint was found in {wanted.store.path}: {causes}. Restore one from a backup, "
            "or use a new directory to start again."
        )
    return None


def _holders(listings: list[Any]) -> list[Any]:
    """Each candidate, best first, with the lowest rank that sees it."""
    holders: dict[Saved, int] = {}
    order: dict[Saved, tuple[int, int, int]] = {}
    for rank, (candidates, _) in enumerate(listings):
        for fields, precedence in candidates:
            saved = Saved(*fields)
            holders.setdefault(saved, rank)
            order[saved] = saved.step, precedence, saved.number
    best_first = [(saved, holders[saved]) for saved in sorted(order, key=order.__getitem__, reverse=True)]
    return [best_first, sorted({name for _, names in listings for name in names})]


class _Delivery:
    """One rank reads what rank 0 wrote, and sends it on. The shard files are read by all, a share each."""

    def __init__(self, cluster: Cluster, call: str, wanted: Wanted, saved: Saved, holder: int) -> None:
        self._cluster, self._call, self._wanted, self._saved, self._holder = cluster, call, wanted, saved, holder
        self._folder = wanted.folder(saved)
        self._manifest: Any = None
        self._state: Any = b""
        self._held: dict[str, Blob] = {}

    def complete(self) -> Checkpoint | None:
        """None if it is not what was wanted. Raises `Damaged` on all ranks or on none."""
        cluster, holder = self._cluster, self._holder
        if not cluster.agree(self._call, lambda: cluster.rank == holder and self._wanted.fits(self._saved), any):
            return None
        self._check(self._read if cluster.rank == holder else lambda: None)
        if cluster.world_size > 1:
            header = self._manifest.serialize() if cluster.rank == holder else b""
            self._manifest = manifests.parse(bytes(cluster.transport.broadcast(header, holder)), "The manifest")
            self._state = cluster.transport.broadcast(self._state, holder)
            self._send_tensors()
        if self._manifest.shard_files:
            self._check(self._read_shards)
        return cluster.together(self._call, lambda: Checkpoint(self._folder, self._manifest, self._state, self._held))

    def _check(self, read: Callable[[], None]) -> None:
        def attempt() -> str | None:
            try:
                read()
            except Damaged as damage:
                return str(damage)
            return None

        if problem := self._cluster.agree(self._call, attempt, lambda found: next(filter(None, found), None)):
            raise Damaged(problem)

    def _read(self) -> None:
        self._manifest = self._wanted.manifest(self._saved)
        self._state = verified_read.state(self._folder, self._manifest.state_file)
        self._held = verified_read.tensors(self._folder, self._manifest.tensor_file)

    def _send_tensors(self) -> None:
        broadcast, holding = self._cluster.transport.broadcast, self._cluster.rank == self._holder
        spans = blobs.spans(broadcast(blobs.header(self._held) if holding else b"", self._holder))
        for batch in blobs.batches(spans, 16 * blobs.PIECE):
            if holding:
                parts = [self._held[span.name].read() for span in batch]
                broadcast(parts[0] if len(parts) == 1 else b"".join(parts), self._holder)
            else:
                self._held.update(blobs.split(batch, broadcast(b"", self._holder)))

    def _read_shards(self) -> None:
        rank, size = self._cluster.rank, self._cluster.world_size
        if manifests.NAME not in self._folder.names():
            raise ReproError(
                f"{self._folder.location} is sharded, but cannot be seen from here. Put the run on a file system "
                "that all hosts share, or in an object store."
            )
        # With as many ranks as before, a rank's share is the file that it wrote.
        for record in self._manifest.shard_files[rank::size]:
            self._held.update(verified_read.tensors(self._folder, record, keep=size in (1, self._manifest.world_size)))
