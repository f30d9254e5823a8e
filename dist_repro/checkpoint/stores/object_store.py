"""A run's checkpoints in an object store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dist_repro.checkpoint.format import manifest as manifests
from dist_repro.checkpoint.format.manifest import Manifest
from dist_repro.checkpoint.stores.base import UNFINISHED, Store, is_ours, step_name
from dist_repro.storage.folders import Folder

if TYPE_CHECKING:  # it imports fsspec, which a local run does without
    from dist_repro.storage.remote import RemoteFolder


class ObjectStore(Store):
    """Commits by writing the manifest last."""

    root: RemoteFolder

    def __init__(self, home: Folder) -> None:
        super().__init__(home)
        #: So that a save's requests do not grow with the number of checkpoints.
        self._seen_committed: set[int] = set()

    def _create(self, folder: Folder) -> None:
        """Does nothing, since folders exist only as the names of objects."""

    def _committed(self, step: int) -> bool:
        if step not in self._seen_committed:
            names = self.folder(step).names()
            if manifests.NAME in names:
                self._seen_committed.add(step)
            return manifests.NAME in names or (UNFINISHED not in names and any(map(is_ours, names)))
        return True

    def steps(self) -> list[int]:
        return list(filter(self._committed, super().steps()))

    def _stage(self, step: int) -> str:
        for other in super().steps():
            if not self._committed(other):
                self._clear(self.folder(other))
        self.folder(step).write(UNFINISHED, lambda: [b"\n"])
        return step_name(step)

    def abandon(self, staging: str) -> None:
        """Does nothing. The store has just failed, and asking it again would double the wait."""

    def _publish(self, staging: str, manifest: Manifest) -> None:
        """Does nothing, since the files were written in place."""

    def _clear(self, folder: Folder) -> None:
        for name in sorted(filter(is_ours, folder.names()), key=lambda n: (n != manifests.NAME, n == UNFINISHED)):
            folder.remove(name)

    def _remove(self, step: int) -> None:
        self._seen_committed.discard(step)
        self.folder(step).write(UNFINISHED, lambda: [b"\n"])
        self._clear(self.folder(step))

    def _rename(self, step: int, name: str) -> None:
        source, target = self.root / step_name(step), self.root / name
        for file in filter(is_ours, source.names()):
            source.copy(file, target)
        self._remove(step)

    def _copy(self, manifest: Manifest, name: str) -> None:
        source, target = self.root / step_name(manifest.step), self.root / name
        for record in manifest.files:
            source.copy(record.name, target)
        target.write(manifests.NAME, lambda: [manifest.serialize()])
