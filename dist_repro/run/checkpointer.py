"""A run's checkpoints over its life: where it starts from, and each save."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Callable, NamedTuple, Optional

from dist_repro.checkpoint import finding, gathering, offloading, writing
from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.contents import Checkpoint
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.offloading import Snapshot
from dist_repro.checkpoint.store import EXTRA, MAIN, TAGGED, Saved, Store
from dist_repro.cluster.group import Cluster
from dist_repro.errors import Once, ReproError, warn
from dist_repro.job import current
from dist_repro.process.deadlines import polls
from dist_repro.run.loop_place import SavedPlace
from dist_repro.run.moments import ScriptState
from dist_repro.run.starting_point import Request, StartingPoint, is_in
from dist_repro.state import agreement, restoring
from dist_repro.state.registry import Capture, Digests, Registry, path
from dist_repro.state.undoing import ReadAgain

_VISIBLE_WITHIN = 5.0
#: What a rank says of its capture: how many weights are not finite, any cause to stop, and its `Registry.weights`.
_Report = tuple[int, Optional[str], dict[str, dict[str, str]]]


class Resumed(NamedTuple):
    steps_done: int
    #: Whether the coming steps should equal the trace's record of them: the checkpoint is this run's own, and no
    #: hyperparameter has been changed on purpose.
    repeats: bool
    exact: bool
    restored: restoring.Restored
    read_again: ReadAgain | None = None
    #: Whether it is a start from another run's checkpoint, with changes that the user has accepted.
    is_new_run: bool = False


class Order(NamedTuple):
    """What one save is to be."""

    step: int | None = None
    tags: Sequence[str] = ()
    #: See `Manifest.doubt`.
    doubt: str | None = None
    #: Whether the script has called `run.save()`, and whether the moment is of the script's choosing.
    asked: bool = False
    by_hand: bool = False


class Written(NamedTuple):
    saved: Saved
    digests: Digests
    #: The error with which the run must stop, now that its state is safe.
    refusal: ReproError | None


class Checkpointer:
    """Its methods are collective, unless they say otherwise."""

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
        #: See `Manifest.origin`. None until the first resume.
        self._origin: list[str] | None = None
        #: The step of this launch's last extra checkpoint.
        self._extra_at: int | None = None
        self._snapshot, self._offloaded = Snapshot(), Snapshot()
        self._in_flight: tuple[str, writing.Writing] | None = None
        self._tidies = store.is_listed_by(cluster.rank)

    def start_fresh(self, call: str) -> None:
        """For a run that never called `resume`."""

        def check() -> None:
            if self._tidies and (listed := self.store.listing()):
                raise ReproError(
                    f"{self.store.path} already holds checkpoints, up to step {listed[-1].step}. Call "
                    "run.resume() before training to continue that run, or use a new directory."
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

    def resume(self, request: Request, *, exact: bool, keep_new: bool) -> Resumed | None:
        """None if there is no checkpoint yet."""
        call, cluster = "run.resume()", self._cluster
        self.finish()
        start = StartingPoint(cluster, call, self.store).choose(request, first_resume=self._origin is None)
        if start is None:
            self._refuse_lost_checkpoints(call)
        agreement.require_same_run(cluster, call, self._registry, weights=start is None)
        if start is None:
            self._origin = []
            return None

        checkpoint = start.found.checkpoint
        if request.source is not None and not start.chosen:  # `exact=False` was for the source
            exact = exact or restoring.is_same_job(self._registry, checkpoint.manifest)
        restored = restoring.restore(cluster, call, self._registry, checkpoint, exact=exact, keep_new=keep_new)
        done = checkpoint.manifest.step
        own = is_in(self.store.folder(Saved(done)).location, checkpoint.where) and not checkpoint.manifest.doubt

        def set_aside() -> None:
            if own and self._tidies:
                for damaged in start.found.damaged:
                    self.store.set_aside(damaged, "damaged")

        cluster.together(call, set_aside)
        self._superseded_from = (done + 1 if own else done) if start.chosen else None
        self._origin, self._extra_at = start.origin, None
        repeats, read_again = (
            own and not restored.changed_on_purpose,
            self._reader(start.found.again, keep_new=keep_new),
        )
        return Resumed(done, repeats, exact, restored, read_again, is_new_run=not exact and start.chosen and not own)

    def _reader(self, find: Callable[[], Checkpoint | None], *, keep_new: bool = False) -> ReadAgain:
        cluster, registry = self._cluster, self._registry

        def read_again(names: Collection[str]) -> None:
            if (checkpoint := find()) is None:
                raise ReproError("The checkpoint that this run has resumed from is gone. Start the job again.")
            restoring.load_again(cluster, "the resume", registry, checkpoint, names, keep_new=keep_new)

        return read_again

    def reader_of(self, steps_done: int) -> ReadAgain:
        """For a checkpoint that this launch has written."""
        cluster, wanted = self._cluster, finding.Wanted(self.store, steps_done, to_train=True)
        return self._reader(lambda: (found := finding.find(cluster, "the resume", wanted)) and found.checkpoint)

    def require_shared_storage(self, call: str) -> None:
        """Each rank writes its own shards, so find out now, and not at the first save, whether rank 0 sees them."""
        if self.store.home.remote or self._cluster.world_size == 1:
            return
        staging = writing.stage(self._cluster, call, self.store, 0).staging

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

    def finish(self) -> None:
        """Wait for the save that is in the background, if there is one, and raise its error."""
        if self._in_flight is not None:
            (call, save), self._in_flight = self._in_flight, None
            save.finish(call)
            self.has_committed |= not save.manifest.doubt

    def settle(self) -> None:
        """As `finish`, but not collective."""
        self._in_flight = None
        writing.settle()

    def save(
        self, order: Order, place: SavedPlace, script: ScriptState, *, in_background: Callable[[], None] | None = None
    ) -> Written:
        """With `in_background`, the files are written on a thread, which calls that function if it fails."""
        assert order.step is not None
        call = f"run.save() at step {order.step}" + (f" with tags {list(order.tags)}" if order.tags else "")
        cluster, registry = self._cluster, self._registry
        self.finish()
        capture, non_finite, refusal = self._take(call, order, script)
        doubt = manifests.REFUSED if refusal else order.doubt
        if self._superseded_from is not None and order.doubt != manifests.WENT_BACK:
            self._supersede(call)
        capture.tree["loop"] = place
        share = gathering.gather(cluster, call, capture.tree, capture.blobs, capture.sharded)
        if in_background is not None:
            share = share._replace(tensors=cluster.together(call, lambda: self._snapshot.take_files(share.tensors)))
        manifest = Manifest(
            order.step,
            self._seed,
            cluster.world_size,
            registry.virtual_ranks,
            capture.tree["environment"],
            list(order.tags),
            inside_step=order.doubt == manifests.INSIDE_STEP,
            doubt=doubt,
            non_finite=non_finite,
            origin=self._origin or [],
        )
        staged = writing.stage(cluster, call, self.store, order.step, extra=doubt not in (None, manifests.INSIDE_STEP))
        save = writing.Writing(cluster, self.store, staged, manifest, share, self._tidying(staged.saved, order))
        self._in_flight = call if in_background is None else f"the end of {call}", save
        if in_background is None or refusal:
            self.finish()
        else:
            save.start(in_background)
        for name in share.differing if registry.virtual_ranks else []:
            self._once.warn(
                f"{path(name)} differs between processes, so this run cannot resume on another number of them. Pass "
                "every trained model to VirtualRanks, and change other state only outside ranks.each().",
                about=name,
            )
        kept = f"What the run holds now is in {self.store.folder(staged.saved).location}."
        return Written(staged.saved, capture.digests, ReproError(f"{refusal} {kept}") if refusal else None)

    def _tidying(self, saved: Saved, order: Order) -> Callable[[], None]:
        """What removes the checkpoints that a save makes needless."""
        store, keep = self.store, None if order.doubt in (manifests.INSIDE_STEP, manifests.WENT_BACK) else self._keep
        # What the script has just saved stays beside a save that we add.
        replaces = order.asked or self._extra_at != saved.step
        if saved.kind == EXTRA:
            self._extra_at = saved.step

        def tidy() -> None:
            if replaces:
                store.remove_replaced(saved, order.tags)
            if keep is not None:
                store.prune(keep, saved.step)

        return tidy

    def promote(self, saved: Saved) -> None:
        """Let training go on from a save that was in doubt. It sends nothing."""
        if self._cluster.rank == 0:
            with writing.reporting(self.store, saved):
                self.store.promote(saved)
                if self._keep is not None and saved.kind != MAIN:
                    self.store.prune(self._keep, saved.step)

    def keep_as_extra(self, saved: Saved) -> None:
        """Copy a checkpoint that the next save is about to replace. It sends nothing."""
        self._extra_at = saved.step
        if self._cluster.rank == 0:
            with writing.reporting(self.store, saved):
                self.store.keep_as_extra(saved)

    def _take(self, call: str, order: Order, script: ScriptState) -> tuple[Capture, int, str | None]:
        """Return the capture, how many weights are not finite, and any cause to stop once the state is safe."""
        cluster, registry, encoder = self._cluster, self._registry, Encoder(leave_on_device=True)
        draft = cluster.together(
            call, lambda: registry.encode(encoder, by_hand=order.by_hand, variables=script.variables)
        )
        tree = offloading.offload(cluster, call, encoder, draft, self._offloaded)
        captures: list[Capture] = []

        def look() -> _Report:
            captures.append(registry.complete(tree, encoder))
            # In a save that is in doubt anyway, one rank may well have other weights swapped in.
            weights = {} if registry.virtual_ranks or order.doubt else captures[0].digests.weights
            return registry.count_non_finite(), registry.set_since() or registry.refusal or script.refusal, weights

        def settle(by_rank: list[_Report]) -> tuple[int, str | None]:
            counts, problems, weights = zip(*by_rank)
            return max(counts), next(filter(None, problems), None) or agreement.drift_error(weights, order.step or 0)

        non_finite, refusal = cluster.agree(call, look, settle)
        return captures[0], non_finite, refusal

    def superseded(self) -> list[Saved]:
        """The checkpoints of another history, as far as this rank sees, that the next save will set aside."""
        first = self._superseded_from
        listed = self.store.listing() if self._tidies and first is not None else []
        return [saved for saved in listed if saved.step >= (first or 0) and saved.kind != TAGGED]

    def _supersede(self, call: str) -> None:
        """Rename them, or the next resume would jump to them."""

        def move() -> list[int]:
            later = self.superseded()
            for saved in later:
                self.store.set_aside(saved, "superseded")
            return [saved.step for saved in later]

        moved = self._cluster.agree(call, move, lambda by_rank: sorted(set().union(*by_rank)))
        self._superseded_from = None
        if moved:
            warn(
                f"This run went on from another checkpoint than its newest, so those of steps {moved} in "
                f"{self.store.path} were renamed to superseded-*. Delete them when you no longer need them."
            )
