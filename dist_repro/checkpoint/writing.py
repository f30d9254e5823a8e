"""One save on its way to storage, in the foreground or on a thread."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable, NamedTuple

from dist_repro.checkpoint import blobs
from dist_repro.checkpoint.gathering import Share
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.store import EXTRA, Saved, Store
from dist_repro.checkpoint.verified_read import MAX_HEADER
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError, warn
from dist_repro.process.deadlines import polls
from dist_repro.process.shutdown import before_exit, set_exit_status

#: Seconds that a shared file system gets to show rank 0 the files that others have finished.
_VISIBLE_WITHIN = 60.0

#: This process's saves that are on a thread, or whose outcome nobody has heard yet.
_unheard: list[Writing] = []


@contextmanager
def reporting(store: Store, saved: Saved) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReproError(
            f"Cannot write {store.folder(saved).location} ({error}). Earlier checkpoints are unharmed. Free some "
            "space, or fix the permissions or the connection, then save or resume again."
        ) from error


class Staged(NamedTuple):
    saved: Saved
    #: The name of the folder that its files are written in.
    staging: str


def stage(cluster: Cluster, call: str, store: Store, step: int, *, extra: bool = False) -> Staged:
    """Collective: have rank 0 choose a checkpoint's place, and make the folder to write it in."""

    def begin() -> Staged | None:
        if cluster.rank != 0:
            return None
        saved = store.unused(step, EXTRA) if extra else Saved(step)
        with reporting(store, saved):
            return Staged(saved, store.begin(saved))

    fields, staging = cluster.agree(call, begin, lambda by_rank: by_rank[0])
    return Staged(Saved(*fields), staging)


class Writing:
    """Each rank writes its share. Rank 0 commits once it sees all files, and then prunes."""

    def __init__(
        self,
        cluster: Cluster,
        store: Store,
        staged: Staged,
        manifest: Manifest,
        share: Share,
        tidy: Callable[[], None],
    ) -> None:
        """`tidy` removes the checkpoints that this one makes needless."""
        self._cluster, self._store, (self._saved, self._staging) = cluster, store, staged
        self.manifest, self._share, self._tidy = manifest, share, tidy
        manifest.files = share.files
        self._thread: threading.Thread | None = None
        self._written = threading.Event()
        self._cancelled = False
        self._patience = cluster.transport.timeout
        self._error: Exception | None = None
        self._warning: str | None = None

    def start(self, on_failure: Callable[[], None]) -> None:
        """Write on a thread, which uses no collective. `finish` must follow on all ranks or on none."""

        def work() -> None:
            try:
                self._write()
                self._written.set()
                self._commit()
            except Exception as error:
                self._error = error
                self._written.set()
                on_failure()

        before_exit("saves", _settle_at_exit)
        _unheard.append(self)
        self._thread = threading.Thread(target=work, name="dist_repro save", daemon=True)
        self._thread.start()

    def finish(self, call: str) -> None:
        """Collective: return when the checkpoint is committed, or raise any rank's error on all."""

        def written() -> None:
            if self._thread is None:
                self._write()
            else:
                self._written.wait()
            self._raise()

        def committed() -> None:
            self._patience = min(self._patience, _VISIBLE_WITHIN)
            if self._thread is None:
                self._commit()
            else:
                self._thread.join()
            self._raise()

        try:
            self._cluster.together(call, written)
            self._cluster.together(call, committed)
        except BaseException:
            self._cancelled = True
            self._join()
            if self._cluster.rank == 0:
                self._store.abandon(self._staging)
            raise
        finally:
            if self in _unheard:
                _unheard.remove(self)
        if self._warning:
            warn(self._warning)

    def settle(self) -> None:
        """Wait for this rank's thread, with no collective call, and raise its error."""
        if self._cluster.pid == os.getpid():
            self._join()
            self._raise()

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _raise(self) -> None:
        if self._error is not None:
            raise self._error

    def _write(self) -> None:
        folder, share = self._store.root / self._staging, self._share
        with reporting(self._store, self._saved):
            if (state := share.state) is not None:
                folder.write(self.manifest.state_file.name, lambda: [state])
            for name, held in share.tensors.items():
                # Each array takes under 1,000 bytes of the header, so few saves need it built a second time.
                if len(held) > MAX_HEADER // 1000 and len(blobs.header(held)) > MAX_HEADER:
                    raise ReproError(
                        f"The state holds {len(held):,} separate arrays or bytes values, more than a checkpoint can "
                        "list. Earlier checkpoints are unharmed. Join small values into a few large arrays."
                    )
                folder.write(name, functools.partial(blobs.serialize, held), sum(b.size for b in held.values()))

    def _commit(self) -> None:
        if self._cluster.rank != 0:
            return
        with reporting(self._store, self._saved):
            if not self._shards_arrive():
                return
            self._store.commit(self._staging, self._saved, self.manifest)
        try:
            self._tidy()
        except (OSError, ReproError) as error:
            self._warning = f"Cannot remove old checkpoints from {self._store.path} ({error}). Remove them by hand."

    def _shards_arrive(self) -> bool:
        """Wait until the other ranks' files can be seen. False if the save is cancelled first."""
        missing = {record.name for record in self.manifest.shard_files}
        while missing:
            patience = self._patience
            for _ in polls(patience, 0.5):
                missing -= set((self._store.root / self._staging).names())
                if self._cancelled or not missing or patience != self._patience:
                    break
            else:
                raise OSError(f"{len(missing)} files of other ranks did not appear within {patience:g} s")
            if self._cancelled:
                return False
        return True


def settle() -> None:
    """Wait for this process's background saves, and raise the first failure that nobody has heard of."""
    while _unheard:
        _unheard.pop(0).settle()


def _settle_at_exit() -> None:
    try:
        settle()
    except Exception as error:
        print(f"dist_repro: the last background save failed. {error}", file=sys.stderr, flush=True)
        set_exit_status(1)  # an exception here would leave it at 0
