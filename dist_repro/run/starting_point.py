"""Chooses the checkpoint that `resume` goes on from, and explains the choice where it is not simply the newest."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import NamedTuple, TypeVar

from dist_repro.checkpoint import finding
from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.blobs import checksum
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.store import MAIN, Saved, Store
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError, warn
from dist_repro.storage import paths
from dist_repro.storage.folders import Location, PathLike

T = TypeVar("T")
logger = logging.getLogger("dist_repro")

_DOUBTS = {
    manifests.SWAPPED: "was saved with other weights than its last step had left, such as an average",
    manifests.INSIDE_STEP: "was saved inside a step that never finished",
    manifests.BETWEEN_STEPS: "was saved before the code that follows its last step had finished",
    manifests.CUT_SHORT: "was saved after half a step or half an update (to end a job early, call run.stop())",
    manifests.LEFT_EPOCH: "was saved after the script had left its epoch early (to end a job early, call run.stop())",
    manifests.WENT_BACK: "was saved by run.close() in a launch that had gone back, and had made no save of its own",
    manifests.REFUSED: "was saved as an error stopped the run",
}


class Request(NamedTuple):
    """The arguments of `resume` that name a checkpoint."""

    source: PathLike | None = None
    step: int | None = None
    tag: str | None = None


class Start(NamedTuple):
    found: finding.Found
    #: See `Manifest.origin`.
    origin: list[str]
    #: Whether the request has chosen it. If not, it is the run's own newest.
    chosen: bool


def is_in(folder: Location, where: Location) -> bool:
    """Whether a checkpoint's folder is the one at `where`."""
    return Path(where).resolve() == folder.resolve() if isinstance(folder, Path) else where == folder


def _first(by_rank: list[T]) -> T | None:
    return next(filter(None, by_rank), None)


class StartingPoint:
    """Every method is collective."""

    def __init__(self, cluster: Cluster, call: str, store: Store) -> None:
        self._cluster, self._call, self._store = cluster, call, store
        self._looks = store.is_listed_by(cluster.rank)

    def choose(self, request: Request, *, first_resume: bool) -> Start | None:
        """None if the run has no checkpoint yet."""
        if request == Request():
            return self._own()
        wanted = self._cluster.together(self._call, lambda: self._wanted(request))
        if request.source is None:
            found = self._find(wanted, must_exist=True)
            return found and Start(found, found.checkpoint.manifest.origin, chosen=True)
        # A requeued job passes its source again. By now that may have gone, or be mounted elsewhere.
        began = self._cluster.agree(self._call, self._own_origin, _first) if first_resume else None
        asked = checksum(repr([str(wanted.store.path), wanted.step, wanted.tag]).encode())
        if began and asked in began:
            return self._own()
        found = self._find(wanted, must_exist=True)
        assert found is not None
        origin = [asked, found.checkpoint.manifest.state_file.checksum]
        return self._own() if began and origin[1] in began else Start(found, origin, chosen=True)

    def _wanted(self, request: Request) -> finding.Wanted:
        store = self._store if request.source is None else store_in(paths.to_read(request.source))
        return finding.Wanted(store, request.step, request.tag, to_train=True)

    def _own(self) -> Start | None:
        found = self._find(self._cluster.together(self._call, lambda: self._wanted(Request())), must_exist=False)
        return found and Start(found, found.checkpoint.manifest.origin, chosen=False)

    def _own_origin(self) -> list[str]:
        for saved in reversed(self._store.listing() if self._looks else []):
            if saved.kind == MAIN and (manifest := self._store.manifest(saved)) and not manifest.doubt:
                return manifest.origin
        return []

    def _find(self, wanted: finding.Wanted, *, must_exist: bool) -> finding.Found | None:
        found = finding.find(self._cluster, self._call, wanted)
        if wanted.tag is None:
            self._explain_doubt(wanted, found)
        if found is None and must_exist:
            raise wanted.absent()
        if found is not None and found.checkpoint.manifest.non_finite:
            self._explain_non_finite(wanted.store, found.checkpoint.manifest)
        return found

    def _explain_doubt(self, wanted: finding.Wanted, found: finding.Found | None) -> None:
        """Say so if a newer checkpoint has been passed over. Stop if the user may have meant that one."""
        store, reached = wanted.store, found.saved.step if found else -1

        def newest_in_doubt() -> list[str] | None:
            for saved in reversed(store.listing() if self._looks else []):
                passed_over = saved.step > reached and wanted.step in (None, saved.step)
                if passed_over and (manifest := store.manifest(saved)) and manifest.doubt:
                    return [str(store.folder(saved).location), manifest.doubt]
            return None

        if not (newest := self._cluster.agree(self._call, newest_in_doubt, _first)):
            return
        where, doubt = newest
        cause = f"{where} {_DOUBTS.get(doubt, 'is in doubt')}, so training cannot go on from it exactly."
        remedy = f"To go on from it anyway, call run.resume(source={where!r})."
        if found is not None and store.path != self._store.path:
            raise ReproError(f"{cause} {remedy} For the checkpoint before it, pass step={reached}.")
        # A sound job that was killed just after its first save starts again. One that cut itself short would never end.
        starts_again = doubt not in (manifests.CUT_SHORT, manifests.REFUSED) and store is self._store
        if found is None and not (starts_again and wanted.step is None):
            raise ReproError(f"{cause} {remedy} To start again, use a new directory.")
        if self._cluster.rank == 0:
            logger.warning("dist_repro: %s The steps from %d on are repeated. %s", cause, max(0, reached), remedy)

    def _explain_non_finite(self, store: Store, loaded: Manifest) -> None:
        def last_finite() -> Saved | None:
            saved, manifest = (store.last_finite(loaded.step) if self._looks else None) or (None, loaded)
            return saved if manifest.non_finite < loaded.non_finite else None

        if fields := self._cluster.agree(self._call, last_finite, _first):
            saved = Saved(*fields)
            warn(
                f"The weights of step {loaded.step}, which this run goes on from, hold NaN or infinite values. The "
                f"newest checkpoint from before that is {store.folder(saved).location}. Remove the cause, and go back "
                f"to it with run.resume(step={saved.step})."
            )
