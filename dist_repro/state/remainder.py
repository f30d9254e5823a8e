"""What a checkpoint of the user's own, or of a trainer, leaves out: all but the models and the optimizers."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from dist_repro.checkpoint import embedded, gathering, offloading, tree_diff
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.records import Additions, RankState, SavedRemainder
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError
from dist_repro.job import Scalar, current
from dist_repro.state import agreement, restoring
from dist_repro.state.attributes import Changes
from dist_repro.state.entries import Entry
from dist_repro.state.registry import Capture, Registry, path
from dist_repro.trace import fingerprints

#: Stands, among an entry's buffers, for all else that we store of it.
_REST = ""


def digest(state: object) -> str:
    """The digest of an encoded state, whatever its tensors' devices. Lightning moves them when `fit` ends."""
    return tree_diff.digest(tree_diff.on_host(state))


def digest_of(value: object, name: str) -> str:
    """The digest of a value of entry `name`."""
    return digest(Encoder().encode_state(value, path(name)))


class _Theirs(Entry):
    """Our part of an entry whose state is saved by someone else."""

    stable = False

    def __init__(self, entry: Entry, buffers: Collection[str]) -> None:
        super().__init__(entry.target)
        self._entry, self._buffers = entry, buffers
        self.kind, self.virtual_ranks = entry.kind, entry.virtual_ranks
        self.attributes = entry.attributes

    def state(self) -> object:
        return {name: value for name, value in self._entry.buffers().items() if name in self._buffers}

    def notes(self) -> object:
        return self._entry.notes()

    def changed_attributes(self, *, by_hand: bool) -> Changes:
        return self._entry.changed_attributes(by_hand=by_hand)

    def facts(self) -> Mapping[str, Scalar]:
        return self._entry.facts()

    def check_notes(self, notes: object) -> None:
        self._entry.check_notes(notes)

    def load(self, state: Mapping[str, object], notes: object, *, exact: bool) -> None:
        self._entry.load_remainder(state, notes)


class Remainder:
    def __init__(self, cluster: Cluster, registry: Registry, theirs: Collection[str]) -> None:
        """`theirs` names the entries that are saved elsewhere."""
        self._cluster, self._registry = cluster, registry
        self._theirs = [name for name in registry.entries if name in theirs]
        #: By entry, the parts that have been seen to differ between ranks.
        self._differing: dict[str, list[str]] = {}

    def compare_ranks(self, call: str) -> None:
        """Collective: learn which parts of each entry differ between ranks."""
        if self._cluster.world_size == 1:
            return

        def digests() -> dict[str, dict[str, str]]:
            return {name: self._digests_by_part(name, entry) for name, entry in self._registry.entries.items()}

        def differing(by_rank: list[dict[str, dict[str, str]]]) -> dict[str, list[str]]:
            return {
                name: [key for key, value in first.items() if any(one[name].get(key) != value for one in by_rank)]
                for name, first in by_rank[0].items()
            }

        for name, keys in self._cluster.agree(call, digests, differing).items():
            self._differing[name] = sorted({*keys, *self._differing.get(name, ())})

    def _digests_by_part(self, name: str, entry: Entry) -> dict[str, str]:
        """A digest of each buffer, and one of the rest. A buffer that is known to differ is not hashed again."""
        known = self._differing.get(name, ())
        buffers = entry.buffers() if name in self._theirs else {}
        pending = {key: fingerprints.of(value) for key, value in buffers.items() if key not in known}
        rest = []
        if name not in self._theirs and name not in self._registry.loaders:
            rest.append(entry.state())
        rest.append(entry.changed_attributes(by_hand=True).values)
        return {**{key: value.result() for key, value in pending.items()}, _REST: digest_of(rest, name)}

    def needs_gathering(self) -> str | None:
        """Why one rank's remainder would not do for the others."""
        if self._cluster.world_size == 1:
            return None
        for name, entry in self._registry.entries.items():
            differing = self._differing.get(name, ())
            if entry.per_rank or _REST in differing:
                return f"{path(name)} differs between ranks"
            if what := entry.held_per_rank(differing):
                return f"{path(name)} holds {what} on each rank"
        return None

    def _view(self, theirs: Collection[str], differing: Mapping[str, list[str]]) -> Registry:
        entries = {name: entry for name, entry in self._registry.entries.items() if name in theirs}
        return self._registry.replacing({name: _Theirs(one, differing.get(name, ())) for name, one in entries.items()})

    def _states(self, encoder: Encoder, differing: Mapping[str, list[str]]) -> dict[str, object]:
        """The encoded states that we check but do not store. Shards that may come back on another mesh are left out."""

        def state(name: str) -> object:
            whole, stored = self._registry.entries[name].state(), set(differing.get(name, ())) - {_REST}
            return {key: value for key, value in whole.items() if key not in stored} if stored else whole

        checked = [name for name in self._theirs if name not in self._registry.resharding]
        return {name: encoder.encode_state(state(name), path(name)) for name in checked}

    def _shared_digests(self, call: str, differing: Mapping[str, list[str]]) -> dict[str, str]:
        """Collective: the digests of `_states`. Only one of the ranks that have a tensor reads it from its device."""
        encoder = Encoder(leave_on_device=True)
        states = self._cluster.together(call, lambda: self._states(encoder, differing))
        states = offloading.offload(self._cluster, call, encoder, states, None)
        return {name: digest(state) for name, state in states.items()}

    def _capture(
        self, digests: Mapping[str, str], extra: Additions, rank: int | None, variables: Mapping[str, object]
    ) -> Capture:
        view, encoder = self._view(self._theirs, self._differing), Encoder()
        tree = view.encode(encoder, by_hand=True, variables=variables)
        if view.refusal:
            raise ReproError(view.refusal)
        stands_for_others = rank is not None and self._cluster.world_size > 1
        for name, loader in view.loaders.items():
            if stands_for_others and loader.reader.presharded:  # the digest of its order holds only for this rank
                tree["entries"][name]["state"] = encoder.encode({**loader.state(), "order": None}, path(name))
        covered = {name: digests.get(name) for name in self._theirs}
        about = SavedRemainder(digests=covered, differing=self._differing, rank=rank)
        return view.complete(tree, encoder, {**extra, "remainder": about})

    def _pack(self, step: int, capture: Capture, share: gathering.Share, *, inside_step: bool = False) -> bytes:
        size, virtual_ranks = self._cluster.world_size, self._registry.virtual_ranks
        manifest = Manifest(step, current().seed, size, virtual_ranks, capture.tree["environment"], [], inside_step)
        return embedded.pack(manifest, share)

    def of_this_rank(self, step: int, extra: Additions, variables: Mapping[str, object]) -> bytes:
        """Pack this rank's remainder to stand for every rank's. Nothing is sent. `extra` is added to the tree."""
        digests = {name: digest(state) for name, state in self._states(Encoder(), self._differing).items()}
        own = self._capture(digests, extra, self._cluster.rank, variables)
        if own.sharded:
            raise ReproError(
                "`state` holds shards that no model or optimizer saves, such as gradients. Call "
                "run.state_dict(gather=True) on all ranks."
            )
        return self._pack(step, own, gathering.for_all_ranks(own.tree, own.blobs, self._cluster.world_size))

    def of_all_ranks(
        self, call: str, step: int, extra: Additions, variables: Mapping[str, object], *, inside_step: bool = False
    ) -> bytes:
        """Collective: pack all ranks' remainders, and return the same bytes on each.

        With `inside_step`, loading them warns that the step had not finished.
        """
        ranks = self._cluster
        agreement.require_no_drift(ranks, call, self._registry, step, list(self._registry.entries))
        self.compare_ranks(call)
        digests = self._shared_digests(call, self._differing)
        own = ranks.together(call, lambda: self._capture(digests, extra, None, variables))
        share = gathering.gather(ranks, call, own.tree, own.blobs, ())
        packed = self._pack(step, own, share, inside_step=inside_step) if ranks.rank == 0 else b""
        return bytes(ranks.transport.broadcast(packed, 0))

    def tree_of(self, checkpoint: Checkpoint) -> RankState:
        return checkpoint.tree(self._cluster.rank % checkpoint.manifest.world_size)

    def restore(self, call: str, checkpoint: Checkpoint, *, exact: bool, cause: str) -> restoring.Restored:
        """Collective: check the entries that the user or the trainer has loaded, and then load the rest.

        `cause` ends the error for an entry that is not what was saved.
        """

        def read() -> tuple[dict[str, str | None], dict[str, list[str]], int | None]:
            with well_formed(checkpoint.where):
                about = self.tree_of(checkpoint)["remainder"]
                return dict(about["digests"]), dict(about["differing"]), about["rank"]

        def compare() -> None:
            if self._registry.meshes and rank not in (None, self._cluster.rank):
                return  # they are digests of another rank's shards
            if changed := [path(name) for name, value in saved.items() if value and now.get(name, value) != value]:
                raise ReproError(f"After loading, {', '.join(changed)} is not what was saved: {cause}")

        saved, differing, rank = self._cluster.together(call, read)
        if exact:
            now = self._shared_digests(call, differing)
            self._cluster.together(call, compare)
        view = self._view(saved, differing)
        try:
            restored = restoring.restore(self._cluster, call, view, checkpoint, exact=exact)
        except ReproError as error:
            raise ReproError(str(error).replace("run.resume(exact=False)", "exact=False")) from error.__cause__
        self._registry.lost, self._registry.replaced, self._differing = view.lost, view.replaced, differing
        agreement.require_same_run(self._cluster, call, self._registry, weights=True)
        return restored
