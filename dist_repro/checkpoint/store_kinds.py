"""The two kinds of store, which commit in different ways: a file system and an object store.

On a disk, a save writes and syncs its files in `checkpoints/.writing-*`, and then renames that folder. If the step has
a checkpoint already, the new data files are moved in beside the old ones, and renaming the manifest switches over.
Pruning renames a checkpoint to `.removing-*` before it deletes the files.

In an object store, a save writes the marker `.unfinished` into the step's folder, then the data files, and then the
manifest. Last, it removes the marker. Pruning does the same in reverse. So a folder without a manifest is a leftover
if it has the marker, and is damaged if it does not.

The next save removes any leftovers. Links and special files are never opened.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.store import UNFINISHED, Saved, Store, is_ours
from dist_repro.errors import ReproError
from dist_repro.storage.folders import Folder
from dist_repro.storage.local import LocalFolder

if TYPE_CHECKING:  # it imports fsspec, which a local run does without
    from dist_repro.storage.remote import RemoteFolder

_LEFTOVER = re.compile(r"\.(writing|removing)-[0-9a-f]{16}")


def store_in(home: Folder) -> Store:
    return ObjectStore(home) if home.remote else DiskStore(home)


class DiskStore(Store):
    """Commits by one rename: of the directory or, if the step has one already, of its manifest."""

    root: LocalFolder

    def _create(self, folder: Folder) -> None:
        path = Path(folder.location)
        missing = [one for one in (path, *path.parents) if not one.is_dir()]
        path.mkdir(parents=True, exist_ok=True)
        for made in missing:
            with suppress(OSError):  # a parent may be writable but not readable
                LocalFolder(made.parent).sync()

    def claim(self) -> None:
        """Claim the directory, and try what a save does there. A mounted bucket may allow writing but not renaming."""
        super().claim()
        first, second = (Path(self.path) / self._scratch("trying") for _ in range(2))
        try:
            first.mkdir()
            (first / "new").write_bytes(b"\n")
            os.replace(first / "new", first / "file")
            os.rename(first, second)
        except OSError as error:
            self.release()
            raise self._unwritable(error) from error
        finally:
            for folder in (first, second):
                shutil.rmtree(folder, ignore_errors=True)

    def _unwritable(self, error: OSError) -> ReproError:
        return ReproError(
            f"Cannot write and rename in {self.path} ({error}), as every save must. Choose a writable directory. "
            "If it is a mounted bucket, pass its URL instead, as in gs://bucket/run or s3://bucket/run."
        )

    def _scratch(self, purpose: str) -> str:
        return f".{purpose}-{os.urandom(8).hex()}"

    def _clear_leftovers(self) -> None:
        for leftover in self._matches(_LEFTOVER):
            self.abandon(leftover[0])

    def _stage(self, saved: Saved) -> str:
        self._create(self.root)
        staging = self._scratch("writing")
        (self.root.location / staging).mkdir()
        return staging

    def abandon(self, staging: str) -> None:
        shutil.rmtree(self.root.location / staging, ignore_errors=True)

    def _copy_file(self, source: Saved, name: str, staging: str) -> None:
        original, copy = self.root.location / source.name / name, self.root.location / staging / name
        try:
            os.link(original, copy)
        except OSError:  # a file system without hard links
            shutil.copyfile(original, copy)

    def _publish(self, staging: str, saved: Saved, manifest: Manifest) -> None:
        source, target = self.root / staging, self.root / saved.name
        if target.location.exists():
            for names in ([record.name for record in manifest.files], [manifests.NAME]):
                for name in names:
                    os.replace(source.location / name, target.location / name)
                target.sync()
            self.abandon(staging)
        else:
            source.sync()
            os.rename(source.location, target.location)
            self.root.sync()

    def _remove(self, saved: Saved) -> None:
        doomed = self._scratch("removing")
        self._rename(saved, doomed)  # so that a kill never leaves half a checkpoint in view
        self.abandon(doomed)

    def _rename(self, saved: Saved, name: str) -> None:
        with suppress(FileNotFoundError):  # ranks that share a file system may race to set one aside
            os.rename(self.folder(saved).location, self.root.location / name)


class ObjectStore(Store):
    """Commits by writing the manifest last."""

    root: RemoteFolder

    def __init__(self, home: Folder) -> None:
        super().__init__(home)
        #: So that a save's requests do not grow with the number of checkpoints.
        self._seen_committed: set[Saved] = set()
        #: Some stores go on listing a folder that has been emptied.
        self._removed: set[Saved] = set()

    def _create(self, folder: Folder) -> None:
        """Does nothing, since folders exist only as the names of objects."""

    def _committed(self, saved: Saved) -> bool:
        if saved not in self._seen_committed:
            names = self.folder(saved).names()
            if manifests.NAME in names:
                self._seen_committed.add(saved)
            return manifests.NAME in names or (UNFINISHED not in names and any(map(is_ours, names)))
        return True

    def _folders(self) -> list[Saved]:
        return [saved for saved in super().listing() if saved not in self._removed]

    def listing(self) -> list[Saved]:
        return list(filter(self._committed, self._folders()))

    def _clear_leftovers(self) -> None:
        for saved in self._folders():
            if not self._committed(saved):
                self._clear(self.folder(saved))

    def _stage(self, saved: Saved) -> str:
        self._removed.discard(saved)
        self.folder(saved).write(UNFINISHED, lambda: [b"\n"])
        return saved.name

    def _copy_file(self, source: Saved, name: str, staging: str) -> None:
        (self.root / source.name).copy(name, self.root / staging)

    def abandon(self, staging: str) -> None:
        """Does nothing. The store has just failed, and asking it again would double the wait."""

    def _publish(self, staging: str, saved: Saved, manifest: Manifest) -> None:
        """Does nothing, since the files were written in place."""

    def _clear(self, folder: Folder) -> None:
        for name in sorted(filter(is_ours, folder.names()), key=lambda n: (n != manifests.NAME, n == UNFINISHED)):
            folder.remove(name)

    def _remove(self, saved: Saved) -> None:
        self._seen_committed.discard(saved)
        self.folder(saved).write(UNFINISHED, lambda: [b"\n"])
        self._clear(self.folder(saved))
        self._removed.add(saved)

    def _rename(self, saved: Saved, name: str) -> None:
        for file in filter(is_ours, self.folder(saved).names()):
            self._copy_file(saved, file, name)
        self._remove(saved)
