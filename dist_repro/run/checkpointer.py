"""A run's checkpoints over its life: where it starts from, and each save."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, NamedTuple

from dist_repro.checkpoint import finding, gathering, offloading, writing
from dist_repro.checkpoint.format.encoding import Encoder
from dist_repro.checkpoint.format.manifest import Manifest
from dist_repro.checkpoint.snapshot import Snapshot
from dist_repro.checkpoint.stores.base import Store
from dist_repro.checkpoint.stores.selection import store_in
from dist_repro.cluster.group import Cluster
from dist_repro.errors import Once, ReproError, name_ranks, warn
from dist_repro.job import current
from dist_repro.process.polling import polls
from dist_repro.state import agreement, restoring
from dist_repro.state.registry import Capture, Digests, Registry, path
from dist_repro.storage import paths
from dist_repro.storage.folders import Location, PathLike

_VISIBLE_WITHIN = 5.0


class Resumed(NamedTuple):
    steps_done: int
    #: Whether the coming steps should equal the trace's record of them: the checkpoint is this run's own, and no
    #: hyperparameter has been changed on purpose.
    repeats: bool
    #: See `LoopPlace.record`.
    place: dict[str, Any]


def _same_place(left: Location, right: Location) -> bool:
    return Path(left).resolve() == right.resolve() if isinstance(right, Path) else left == right


class Checkpointer:
    """Every method is collective."""

    def __init__(
        self,
        cluster: Cluster,
        store: Store,
        registry: Registry,
        keep: int | None,
        last_traced_save: Callable[[], int | None],
    ) -> None:
        self._last_traced_save = last_traced_save
        #: Whether this run is known to have a checkpoint.
        self.has_committed = False
        self._cluster = cluster
        self.store = store
        self._registry = registry
        self._keep = keep
        self._seed = current().seed
        self._once = Once()
        #: After going back or elsewhere, the run's own checkpoints from this step on are of another history.
        self._superseded_from: int | None = None
        self._snapshot, self._offloaded = Snapshot(), Snapshot()
        self._in_flight: tuple[str, writing.Writing] | None = None
        #: Whether this rank changes the directory's listing. Each host may have its own, but not in an object store.
        self._tidies = cluster.rank == 0 or not store.home.remote

    def start_fresh(self, call: str) -> None:
        """For a run that never called `resume`."""

        def check() -> None:
            if self._tidies and (steps := self.store.steps()):
                raise ReproError(
                    f"{self.store.path} already holds checkpoints, up to step {steps[-1]}. Call run.resume() "
                    "before training to continue that run, or use a new directory."
                )

        self._cluster.together(call, check)
        self._refuse_lost_checkpoints(call)
        agreement.require_same_run(self._cluster, call, self._registry, weights=True)

    def _refuse_lost_checkpoints(self, call: str) -> None:
        def check() -> None:
            if (step := self._last_traced_save()) is not None:
                raise ReproError(
                    f"The trace in {self.store.path} shows that step {step} was saved, but no checkpoint is there now. "
                    "Mount or restore its `checkpoints` folder. To start again, delete the whole directory."
                )

        self._cluster.together(call, check)

    def resume(
        self, source: PathLike | None, step: int | None, tag: str | None, *, exact: bool, keep_new: bool
    ) -> Resumed | None:
        """None if there is no checkpoint yet."""
        call = "run.resume()"
        cluster = self._cluster
        self.finish()
        wanted = cluster.together(
            call,
            lambda: finding.Wanted(self.store if source is None else store_in(paths.to_read(source)), step, tag),
        )
        found = finding.find(cluster, call, wanted)
        chosen = (source, step, tag) != (None, None, None)
        if found is None and chosen:
            raise wanted.absent()
        if found is None:
            self._refuse_lost_checkpoints(call)
        agreement.require_same_run(cluster, call, self._registry, weights=found is None)
        if found is None:
            return None

        restored = restoring.restore(cluster, call, self._registry, found.checkpoint, exact=exact, keep_new=keep_new)
        done = found.checkpoint.manifest.step
        own = _same_place(found.checkpoint.where, self.store.folder(done).location)

        def set_aside() -> None:
            if own and self._tidies:
                for damaged in found.damaged:
                    self.store.set_aside(damaged, "damaged")

        cluster.together(call, set_aside)
        self._superseded_from = (done + 1 if own else done) if chosen else None
        return Resumed(done, own and not restored.changed_on_purpose, restored.place)

    def require_shared_storage(self, call: str) -> None:
        """Each rank writes its own shards, so find out now, and not at the first save, whether rank 0 sees them."""
        if self.store.home.remote or self._cluster.world_size == 1:
            return
        staging = self._stage(call, 0)

        def look() -> None:
            # An NFS client may remember for a while that the directory was not there.
            if not any(staging in self.store.root.names() for _ in polls(_VISIBLE_WITHIN, 0.2)):
                raise ReproError(
                    f"The state is sharded, but {self.store.path} is not the directory that rank 0 sees. Put the "
                    "run on a file system that all hosts share, or in an object store."
                )

        try:
            self._cluster.together(call, look)
        finally:
            if self._cluster.rank == 0:
                self.store.abandon(staging)

    def _stage(self, call: str, step: int) -> str:
        def begin() -> str | None:
            with writing.reporting(self.store, step):
                return self.store.begin(step) if self._cluster.rank == 0 else None

        return str(self._cluster.agree(call, begin, lambda names: names[0]))

    def finish(self) -> None:
        """Wait for the save that is in the background, if there is one, and raise its error."""
        if self._in_flight is not None:
            (call, save), self._in_flight = self._in_flight, None
            save.finish(call)
            self.has_committed = True

    def settle(self) -> None:
        """As `finish`, but not collective."""
        self._in_flight = None
        writing.settle()

    def save(
        self,
        step: int,
        tags: list[str],
        place: dict[str, Any],
        *,
        by_hand: bool,
        inside_step: bool = False,
        in_background: Callable[[], None] | None = None,
    ) -> Digests:
        """With `in_background`, the files are written on a thread, which calls that function if it fails."""
        call = f"run.save() at step {step}" + (f" with tags {tags}" if tags else "")
        cluster = self._cluster
        self.finish()
        capture = self._capture(call, step, by_hand=by_hand)
        if self._superseded_from is not None:
            self._supersede(call, self._superseded_from)
        share = gathering.gather(cluster, call, {**capture.tree, "loop": place}, capture.blobs, capture.sharded)
        if in_background is not None:
            share = share._replace(tensors=cluster.together(call, lambda: self._snapshot.take_files(share.tensors)))
        virtual_ranks, environment = self._registry.virtual_ranks, capture.tree["environment"]
        manifest = Manifest(step, self._seed, cluster.world_size, virtual_ranks, environment, tags, inside_step)
        keep = None if inside_step else self._keep
        save = writing.Writing(cluster, self.store, self._stage(call, step), manifest, share, keep)
        if in_background is None:
            save.finish(call)
            self.has_committed = True
        else:
            self._in_flight = f"the end of {call}", save
            save.start(in_background)
        self._warn_of_gaps(share.differing if virtual_ranks else [])
        return capture.digests

    def _warn_of_gaps(self, differing_between_processes: list[str]) -> None:
        for name in differing_between_processes:
            self._once.warn(
                f"{path(name)} differs between processes, so this run cannot resume on another number of them. Pass "
                "every trained model to VirtualRanks, and change other state only outside ranks.each().",
                about=name,
            )
        for message in self._registry.set_since():
            self._once.warn(message)

    def _capture(self, call: str, step: int, *, by_hand: bool) -> Capture:
        encoder = Encoder(leave_on_device=True)
        draft = self._cluster.together(call, lambda: self._registry.encode(encoder, by_hand=by_hand))
        tree = offloading.offload(self._cluster, call, encoder, draft, self._offloaded)
        captures: list[Capture] = []

        def weights() -> object:
            captures.append(self._registry.complete(tree, encoder))
            return {} if self._registry.virtual_ranks else captures[0].digests.weights

        for name, ranks in self._cluster.agree(call, weights, agreement.drifted).items():
            self._once.warn(
                f"The replicas of {path(name)} have drifted apart: after {step} steps its weights on "
                f"{name_ranks(ranks)} differ from the others'. Reduce every gradient, and make any other change to the "
                f"weights on all ranks alike. If they differ on purpose, pass Run(..., per_rank=[{name!r}]).",
                about=name,
            )
        return captures[0]

    def _supersede(self, call: str, first: int) -> None:
        """Rename the checkpoints from a step on, or the next resume would jump to them."""

        def move() -> list[int]:
            steps = [step for step in self.store.steps() if step >= first] if self._tidies else []
            for step in steps:
                self.store.set_aside(step, "superseded")
            return steps

        moved = self._cluster.agree(call, move, lambda by_rank: sorted(set().union(*by_rank)))
        self._superseded_from = None
        if moved:
            warn(
                f"This run went on from another checkpoint than its newest, so those of steps {moved} in "
                f"{self.store.path} were renamed to superseded-*. Delete them when you no longer need them."
            )
