"""A run's checkpoints over its life: where it starts from, and each save."""

from __future__ import annotations

from pathlib import Path

from dist_repro.checkpoint import exchange
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.store import PathLike, Store
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError, warn
from dist_repro.job import current
from dist_repro.state import agreement, restoring
from dist_repro.state.registry import Registry, path


class Checkpoints:
    """Every method is collective."""

    def __init__(self, cluster: Cluster, store: Store, registry: Registry, keep: int | None) -> None:
        self._cluster = cluster
        self._store = store
        self._registry = registry
        self._keep = keep
        self._reported: set[str] = set()
        #: After going back or elsewhere, the run's own checkpoints from this step on are of another history.
        self._superseded_from: int | None = None

    def start_fresh(self, call: str) -> None:
        """For a run that never called `resume`."""

        def check() -> None:
            if steps := self._store.steps():
                raise ReproError(
                    f"{self._store.path} already holds checkpoints, up to step {steps[-1]}. Call run.resume() "
                    "before training to continue that run, or use a new directory."
                )

        self._cluster.together(call, check)
        self._check_agreement(call, weights=True)

    def resume(self, source: PathLike | None, step: int | None, tag: str | None, *, exact: bool) -> int | None:
        """The steps done, or None if there is no checkpoint yet."""
        call = "run.resume()"
        cluster = self._cluster
        wanted = cluster.together(
            call, lambda: exchange.Wanted(self._store if source is None else Store(source), step, tag)
        )
        found = exchange.find(cluster, call, wanted)
        chosen = (source, step, tag) != (None, None, None)
        if found is None and chosen:
            raise wanted.absent()
        self._check_agreement(call, weights=found is None)
        if found is None:
            return None

        restoring.restore(cluster, call, self._registry, found.checkpoint, exact=exact)
        done = found.checkpoint.manifest.step
        own = Path(found.checkpoint.where).resolve() == self._store.folder(done).resolve()

        def set_aside() -> None:
            for damaged in found.damaged if own else ():
                self._store.set_aside(damaged, "damaged")

        cluster.together(call, set_aside)
        self._superseded_from = (done + 1 if own else done) if chosen else None
        return done

    def _check_agreement(self, call: str, *, weights: bool) -> None:
        if self._cluster.world_size > 1:
            registry = self._registry
            agreement.require(
                self._cluster,
                call,
                lambda: agreement.about_data(registry) + (agreement.about_weights(registry) if weights else []),
            )

    def save(self, step: int, tags: list[str], *, inside_step: bool = False) -> Path:
        call = f"run.save() at step {step}" + (f" with tags {tags}" if tags else "")
        cluster = self._cluster
        tree, held = cluster.together(call, self._registry.capture)
        if self._superseded_from is not None:
            self._supersede(call, self._superseded_from)
        virtual_ranks = self._registry.virtual_ranks
        manifest = Manifest(
            step, current().seed, cluster.world_size, virtual_ranks, tree["environment"], tags, inside_step
        )
        differing = set(exchange.write(cluster, call, self._store, manifest, tree, held))
        for name in sorted(differing - self._reported) if virtual_ranks else ():
            self._reported.add(name)
            warn(
                f"{path(name)} differs between processes, so this run cannot resume on another number of them. Pass "
                "every trained model to VirtualRanks, and change other state only outside ranks.each()."
            )
        if cluster.rank == 0 and self._keep is not None and not inside_step:
            try:
                self._store.prune(self._keep)
            except OSError as error:
                warn(f"Cannot remove old checkpoints from {self._store.path} ({error}). Remove them by hand.")
        return self._store.folder(step)

    def _supersede(self, call: str, first: int) -> None:
        """Or the next resume would jump to them, and pruning would remove the new ones in their favour."""

        def move() -> list[int]:
            steps = [step for step in self._store.steps() if step >= first]
            for step in steps:
                self._store.set_aside(step, "superseded")
            return steps

        moved = self._cluster.agree(call, move, lambda by_rank: sorted(set().union(*by_rank)))
        self._superseded_from = None
        if moved:
            warn(
                f"This run went on from another checkpoint than its newest, so those of steps {moved} in "
                f"{self._store.path} were renamed to superseded-*. Delete them when you no longer need them."
            )
