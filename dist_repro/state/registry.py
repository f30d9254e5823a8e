"""A run's whole state on one rank: its entries, the global generators and the environment."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from dist_repro import errors
from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.blobs import Blob
from dist_repro.checkpoint.encoding import Devices, Encoder, Mesh, Trial, chunked_nodes
from dist_repro.checkpoint.records import Additions, RankState, SavedEntries, SavedEntry
from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import keras_seeds
from dist_repro.rng.portable import get_rng_state
from dist_repro.rng.set_up_draws import set_up_draws
from dist_repro.startup import fusion
from dist_repro.startup.environments import Environment, environment
from dist_repro.startup.provenance import Provenance
from dist_repro.state import aliases, entries
from dist_repro.state.attributes import Boundary
from dist_repro.state.entries import Entry, GeneratorEntry, LoaderEntry
from dist_repro.state.inspection import INSPECTORS, synchronize
from dist_repro.state.watchers import Watcher
from dist_repro.trace import fingerprints


def path(name: str) -> str:
    return f"state[{name!r}]"


class Digests(NamedTuple):
    entries: dict[str, str]
    #: See `Registry.weights`.
    weights: dict[str, dict[str, str]]


class Capture(NamedTuple):
    tree: RankState
    #: The array bytes that the tree refers to, and the names of those that are shards.
    blobs: dict[str, Blob]
    sharded: set[str]
    digests: Digests


class Registry:
    def __init__(self, state: Mapping[str, object], per_rank: Collection[str], exempt: Collection[str] = ()) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise ReproError("`state` must map names to objects, as in dict(model=model, optimizer=optimizer).")
        if isinstance(per_rank, str) or not set(per_rank) <= state.keys():
            raise ReproError(f"per_rank={per_rank!r} is not valid. Pass a list of names from {list(state)}.")
        self._mapping, self._as_given = state, dict(state)
        self.per_rank = frozenset(per_rank)
        #: Whether a trainer has put the state together, so that the user has no `Run` to pass options to.
        self.of_trainer = False
        # None stands for an optional part that this run does without, such as a scheduler.
        self.entries = {name: entries.adapt(name, item) for name, item in state.items() if item is not None}
        self.loaders = {name: entry for name, entry in self.entries.items() if isinstance(entry, LoaderEntry)}
        #: What sharded state was laid out on at the last capture.
        self.meshes: list[Mesh] = []
        #: With virtual ranks, the entries that hold shards. Their digests would depend on the number of processes.
        self.resharding: set[str] = set()
        self._devices: dict[str, Devices] = {}
        #: Optimizers and the like that were found inside an entry, by that entry's name and their path.
        self.nested: dict[str, Entry] = {}
        boundary = Boundary(
            {id(item) for entry in self.entries.values() for item in (entry.target, entry.given)},
            {id(item) for entry in self.entries.values() for item in entry.covered()},
            dict(self._names()),
            exempt,
        )
        for name, entry in self.entries.items():
            entry.per_rank = name in self.per_rank
            self._follow(name, entry, boundary)
        heaps = {path(name): one.attributes.heap for name, one in self.all_entries().items() if one.attributes}
        self._heaps = weakref.WeakValueDictionary(heaps)
        for heap in heaps.values():
            heap.others = self._heaps
        #: Each entry's hyperparameters as the script gave them to the run's first launch.
        self.settings = {name: entry.settings() for name, entry in self.all_entries().items()}
        self.provenance: Provenance = {}
        self.watchers: Sequence[Watcher] = ()
        #: What may have been lost at the last resume, and the bytes of the last capture.
        self.lost: list[str] = []
        self.size = 0
        #: Of those, the bytes that are not a model's or an optimizer's own, as a replay buffer's are.
        self.other_size = 0
        #: By entry, what the last resume's checkpoint expects the script to make by itself.
        self.replaced: dict[str, dict[str, list[str]]] = {}
        #: Why the run must stop, if the last capture has found a change that it could not hold.
        self.refusal: str | None = None
        self._check_loader_names()
        self.virtual_ranks = self._count_virtual_ranks()

    def _names(self) -> Iterator[tuple[str, object]]:
        """Name the entries and their weights, so that an attribute can refer to one."""
        inspectors = INSPECTORS.active()
        for name, entry in self.entries.items():
            yield from ((f"{path(name)} itself", entry.given), (f"{path(name)} inside", entry.target))
            for index, part in enumerate(entry.covered()):
                for key, weight in (pair for inspector in inspectors for pair in inspector.weights(part)):
                    yield f"{path(name)} part {index} {key}", weight

    def _follow(self, name: str, entry: Entry, boundary: Boundary) -> None:
        entry.follow_attributes(boundary)
        inner = entry.attributes.heap.nested if entry.attributes else {}
        for place, item in inner.items():
            nested = entries.adapt(name + place, item)
            if id(nested.target) not in boundary.entries:
                self.nested[name + place] = nested
                boundary.entries.add(id(nested.target))
                self._follow(name + place, nested, boundary)

    def replacing(self, others: Mapping[str, Entry]) -> Registry:
        """A copy with other entries under some names. It compares no hyperparameters."""
        view = copy.copy(self)
        view.entries = {**self.entries, **others}
        view.settings, view._devices = {name: {} for name in self.settings}, dict(self._devices)  # noqa: SLF001
        return view

    def all_entries(self) -> dict[str, Entry]:
        return {**self.entries, **self.nested}

    def refuse_foreign_objects(self) -> None:
        """A resume builds such objects anew, so the script's other references to them would go stale."""
        for name, entry in self.entries.items():
            if entry.kind in ("dict", "list"):
                Trial().encode(aliases.as_built_in(entry.state()), path(name))

    def try_to_encode(self) -> None:
        """Raise, or set `refusal`, if a save would. No weights are read."""
        kept = self.size, self.other_size, self.meshes, self.resharding
        self.encode(Trial())
        self.size, self.other_size, self.meshes, self.resharding = kept

    def settle(self) -> None:
        """Finish a resume, once the script has run what it runs a second time."""
        for entry in self.all_entries().values():
            if entry.attributes:
                entry.attributes.settle()

    def has_shards(self) -> bool:
        return bool(self.meshes) or any(entry.sharded for entry in self.entries.values())

    def ranks_keep_step(self) -> bool:
        """Whether all ranks are known to take the same number of steps. Under DDP's `join` they need not."""
        readers = [loader.reader for loader in self.loaders.values()]
        return bool(readers) and all(reader.shares_dataset() and reader.layout().get("pad") for reader in readers)

    def pinned(self) -> list[str]:
        """The entries whose replicas must be equal after every step."""
        return [name for name, entry in self.entries.items() if entry.is_pinned()]

    def contents(self) -> dict[str, str]:
        """A fingerprint of each loader's data, where one can be had."""
        return {name: content for name, loader in self.loaders.items() if (content := loader.reader.content())}

    def generators(self) -> list[object]:
        """The generator objects that are entries, or attributes of entries."""
        entries = self.all_entries().values()
        held = [generator for entry in entries if entry.attributes for generator in entry.attributes.generators]
        return held + [entry.target for entry in entries if isinstance(entry, GeneratorEntry)]

    def keras_generators(self) -> dict[str, list[object]]:
        """The seed generators of Keras layers on torch, which must be keyed so that ranks draw different numbers.

        A job of one rank needs none keyed: there they count on, and are saved with the weights.
        """
        if current().world_size == 1 and not self.virtual_ranks:
            return {}
        return {name: keras_seeds.of_layers(entry.covered()) for name, entry in self.entries.items()}

    def holds(self, value: object) -> bool:
        return any(entry.given is value or entry.target is value for entry in self.entries.values())

    def suspects(self) -> list[str]:
        """What may explain a resume that has been seen to differ."""
        return [*self.lost, *(message.partition(". ")[0] for message in errors.suspicions.values())]

    def _count_virtual_ranks(self) -> int | None:
        counts: dict[str, int | None] = {n: e.virtual_ranks for n, e in self.entries.items() if e.virtual_ranks}
        of_models = next(iter(counts.values()), None)
        for name, loader in self.loaders.items():
            if (sharding := loader.reader.sharding).spans_job:
                counts[name] = sharding.world_size if sharding.virtual else None
        if set(counts.values()) - {of_models}:
            found = ", ".join(f"{path(name)} has {count or 'none'}" for name, count in counts.items())
            raise ReproError(
                f"The numbers of virtual ranks do not match: {found}. Make VirtualRanks(count, model) before the Run, "
                "and give each loader virtual_ranks=count, or shard=False."
            )
        return of_models

    def _check_loader_names(self) -> None:
        first: dict[str, str] = {}
        for name, loader in self.loaders.items():
            if loader.reader.shuffled:
                other = first.setdefault(loader.reader.name, name)
                if self.loaders[other].target is not loader.target:
                    raise ReproError(
                        f"{path(other)} and {path(name)} are both named {loader.reader.name!r}, so they "
                        "would shuffle in step with each other. Give each loader its own name=."
                    )

    def set_since(self) -> str | None:
        """The error for a name that the user's mapping has gained, or has given another object, since the start."""
        for name, item in self._mapping.items():
            if item is not self._as_given.get(name):
                return (
                    f"{path(name)} was set after the Run was made, so a resume would not restore it. Put it into "
                    "`state` first, and keep values that you replace in a dict of their own, as in "
                    "counters={'best': 0.0}."
                )
        return None

    def _models(self) -> list[Entry]:
        """The entries that hold the weights. In a program without models, those are its plain arrays."""
        models = [entry for entry in self.entries.values() if entry.is_model()]
        return models or [entry for entry in self.entries.values() if entry.kind in ("array", "dict", "list")]

    def trained(self) -> list[Entry]:
        """The models that steps change. An average of the weights may well change between steps."""
        models = self._models()
        return [entry for entry in models if entry.optimized] or models

    def count_non_finite(self) -> int:
        return sum(entry.count_non_finite() for entry in self._models())

    def environment(self) -> Environment:
        found = environment()
        for name, entry in self.entries.items():
            facts = {**entry.facts(), **fusion.facts(entry.target)}
            found.update({f"{path(name)} {fact}": value for fact, value in facts.items()})
        return found

    def weights(self, earlier: Encoder | None = None, only: Collection[str] | None = None) -> dict[str, dict[str, str]]:
        """For each model that all ranks should have alike, a digest of each shard that this rank has."""
        synchronize()
        encoder = Encoder(earlier)
        return {
            name: {shard: tree_diff.digest(encoder.encode(part, path(name))) for shard, part in entry.weights().items()}
            for name, entry in self.entries.items()
            if entry.replicated and name not in self.per_rank and (only is None or name in only)
        }

    def fingerprints(self, only: Collection[str] | None = None) -> dict[str, fingerprints.Fingerprint]:
        """Quick hashes of the entries' weights and the like. A device computes its own, and nothing waits for them."""
        names = [name for name in (self.entries if only is None else only) if name not in self.resharding]
        found = {name: self.entries[name].fingerprinted() for name in names}
        return {name: fingerprints.of(value) for name, value in found.items() if value}

    def holders_of_weights(self) -> list[str]:
        """The entries that training fills with tensors or arrays."""
        return [
            name
            for name, entry in self.entries.items()
            if entry.fingerprinted() or entry.replicated or entry.is_optimizer()
        ]

    def comparable_states(self, encoder: Encoder) -> dict[str, object]:
        synchronize()
        return {name: encoder.encode_state(e.state(), path(name)) for name, e in self.entries.items() if e.comparable}

    def digests(self, *, gather: bool = False) -> Digests:
        """The entries' digests. With `gather` it is collective, and covers the entries in `resharding` too."""
        encoder = Encoder()
        encoder.gathers = gather and bool(self.resharding)
        return self._digests(self.comparable_states(encoder), encoder)

    def _digests(self, states: Mapping[str, object], encoder: Encoder) -> Digests:
        known = [name for name in states if encoder.gathers or name not in self.resharding]
        comparable = {name: tree_diff.digest(states[name]) for name in known if self.entries[name].comparable}
        return Digests(comparable, self.weights(encoder) if current().world_size > 1 and not self.resharding else {})

    def encode(
        self, encoder: Encoder, *, by_hand: bool = False, variables: Mapping[str, object] | None = None
    ) -> SavedEntries:
        """Every entry, and these changes to the script's variables, as a checkpoint holds them."""
        synchronize()
        trained: set[str] = set()

        def encode(name: str, entry: Entry) -> SavedEntry:
            where, encoder.devices, known = path(name), {}, len(encoder.blobs)
            state, notes = encoder.encode_state(entry.state(), where), encoder.encode(entry.notes(), where)
            settings = encoder.encode(self.settings[name], where)
            if entry.sharded:
                encoder.sharded.update(list(encoder.blobs)[known:])
            trained.update(list(encoder.blobs)[known:] if entry.is_saved_by_user() else ())
            changes = entry.changed_attributes(by_hand=by_hand)
            self._devices[name] = encoder.devices
            saved = SavedEntry(
                kind=entry.kind,
                state=state,
                notes=notes,
                settings=settings,
                expected=dict(itertools.islice(changes.expected.items(), 64)),
                attributes=encoder.encode(changes.values, where),
                suspects=changes.suspects[:16],
            )
            if not changes.expected:
                del saved["expected"]
            if changes.refusal and not self.refusal:
                self.refusal = (
                    f"Training changes what a checkpoint cannot store: {where}{changes.refusal}. Keep plain values "
                    "there. If it belongs to the launch, name it in its class, as in dist_repro_exempt = ('name',)."
                )
            return saved

        self.refusal = None
        tree = SavedEntries(
            entries={name: encode(name, entry) for name, entry in self.entries.items()},
            nested={name: encode(name, entry) for name, entry in self.nested.items()},
            variables={
                label: encoder.encode(change, label, name=label.rpartition(":")[2])
                for label, change in (variables or {}).items()
            },
        )
        encoder.devices = {}
        if self.virtual_ranks and encoder.meshes:
            # An optimizer has no shards before its first step.
            holders = {name for name, saved in tree["entries"].items() if next(chunked_nodes(saved), None)}
            self.resharding = holders | {name for name, e in self.entries.items() if e.is_optimizer()}
        self.meshes, self.size = encoder.meshes, sum(blob.size for blob in encoder.blobs.values())
        self.other_size = self.size - sum(encoder.blobs[name].size for name in trained)
        return tree

    def devices(self, name: str) -> Devices:
        """By type, where an entry's tensors were at the last capture, or else another entry's."""
        return dict(ChainMap(self._devices.get(name, {}), *self._devices.values()))

    def complete(self, tree: SavedEntries, encoder: Encoder, more: Additions | None = None) -> Capture:
        """Add the generators, the environment, the digests and the keys in `more` to what `encode` returned."""
        digests = self._digests({name: saved["state"] for name, saved in tree["entries"].items()}, encoder)
        rng, facts = get_rng_state(), self.environment()
        whole: RankState = {"rng": rng, "environment": facts, "provenance": self.provenance, **tree, **(more or {})}
        if draws := set_up_draws.all():
            whole["set-up draws"] = [list(draw) for draw in draws]
        if watched := {watcher.name: seen for watcher in self.watchers if (seen := watcher.capture())}:
            whole["watched"] = watched
        return Capture(whole, encoder.blobs, encoder.sharded, digests)
