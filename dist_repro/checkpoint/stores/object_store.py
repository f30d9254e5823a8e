"""A run's checkpoints in an object store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dist_repro.checkpoint.format import manifest as manifests
from dist_repro.checkpoint.format.manifest import Manifest
from dist_repro.checkpoint.stores.base import UNFINISHED, Saved, Store, is_ours
from dist_repro.storage.folders import Folder

if TYPE_CHECKING:  # it imports fsspec, which a local run does without
    from dist_repro.storage.remote import RemoteFolder


class ObjectStore(Store):
    """Commits by writing the manifest last."""

    root: RemoteFolder

    def __init__(self, home: Folder) -> None:
        super().__init__(home)
        #: So that a save's requests do not grow with the number of checkpoints.
        self._seen_committed: set[Saved] = set()

    def _create(self, folder: Folder) -> None:
        """Does nothing, since folders exist only as the names of objects."""

    def _committed(self, saved: Saved) -> bool:
        if saved not in self._seen_committed:
            names = self.folder(saved).names()
            if manifests.NAME in names:
                self._seen_committed.add(saved)
            return manifests.NAME in names or (UNFINISHED not in names and any(map(is_ours, names)))
        return True

    def listing(self) -> list[Saved]:
        return list(filter(self._committed, super().listing()))

    def _clear_leftovers(self) -> None:
        for saved in super().listing():
            if not self._committed(saved):
                self._clear(self.folder(saved))

    def _stage(self, saved: Saved) -> str:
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

    def _rename(self, saved: Saved, name: str) -> None:
        for file in filter(is_ours, self.folder(saved).names()):
            self._copy_file(saved, file, name)
        self._remove(saved)
