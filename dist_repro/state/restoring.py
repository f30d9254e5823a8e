"""Puts a checkpoint back into a run's objects, on all ranks or on none."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.encoding import chunked_nodes, holds_set, is_packed, tree_of_state
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.records import SavedEntry
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError, warn
from dist_repro.job import current
from dist_repro.process import secrets
from dist_repro.rng.portable import set_rng_state
from dist_repro.rng.set_up_draws import set_up_draws, splits_in
from dist_repro.startup import environments, fusion, provenance
from dist_repro.state import hyperparameters, joining
from dist_repro.state.changes import Change
from dist_repro.state.entries import GeneratorEntry
from dist_repro.state.inspection import synchronized
from dist_repro.state.registry import Registry, path

_OPT_IN = "accept other results with an inexact resume, run.resume(exact=False)"
#: The name of a setting that only says how long to train.
_TOTAL = re.compile(r"(.*\.)?((max|num|n|total|train|training)_?)*(epoch|step|iter|iteration|update)s?", re.IGNORECASE)


class Restored(NamedTuple):
    #: Where the saved run's loop stood.
    place: Mapping[str, object]
    #: Whether new hyperparameters have been kept, so that the coming steps will differ from any record of them.
    changed_on_purpose: bool = False
    #: What training had changed in the script's variables.
    variables: dict[str, Change] = {}  # noqa: RUF012 (nothing changes it)
    #: What is not as it was in the saved run, and may change the bits.
    changes: Sequence[str] = ()


class _Decoded(NamedTuple):
    state: object
    notes: object
    attributes: dict[str, tuple[object, bool]]
    settings: hyperparameters.Settings


def restore(
    cluster: Cluster, call: str, registry: Registry, checkpoint: Checkpoint, *, exact: bool, keep_new: bool = False
) -> Restored:
    def check() -> _Restoring:
        with well_formed(checkpoint.where):
            return _Restoring(registry, checkpoint, exact, keep_new)

    restoring = cluster.together(call, check)
    for message in cluster.agree(call, restoring.load, _distinct):
        warn(message)
    changes = cluster.agree(call, lambda: restoring.changes, _distinct)
    return Restored(restoring.tree["loop"], restoring.changed_on_purpose, restoring.variables, changes)


def load_again(
    cluster: Cluster, call: str, registry: Registry, checkpoint: Checkpoint, names: Collection[str], *, keep_new: bool
) -> None:
    """Collective: load some entries of a checkpoint that has been restored already."""
    restoring = cluster.together(call, lambda: _Restoring(registry, checkpoint, False, keep_new, only=names))
    cluster.together(call, restoring.load_entries)


def is_same_job(registry: Registry, manifest: Manifest) -> bool:
    """Whether the seed and the number of ranks are those that a checkpoint was saved with."""
    job = current()
    return (manifest.seed, manifest.logical_ranks) == (job.seed, registry.virtual_ranks or job.world_size)


def _distinct(by_rank: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(message for messages in by_rank for message in messages))[:16]


class _Restoring:
    """Making one checks everything that can be checked without changing an object."""

    def __init__(
        self,
        registry: Registry,
        checkpoint: Checkpoint,
        exact: bool,
        keep_new: bool,
        only: Collection[str] | None = None,
    ) -> None:
        self._registry, self._checkpoint = registry, checkpoint
        self._exact, self._keep_new, self._is_again = exact, keep_new, only is not None
        self.changed_on_purpose = False
        self._warnings: list[str] = []
        self.changes: list[str] = []
        job, manifest = current(), checkpoint.manifest
        self._check_job()
        self.tree = checkpoint.tree(0)
        self._check_names()
        same_layout = (manifest.world_size, manifest.virtual_ranks) == (job.world_size, registry.virtual_ranks)
        self._regrouped = regrouped = not same_layout and bool(manifest.virtual_ranks or registry.virtual_ranks)
        if not regrouped:
            self.tree = checkpoint.tree(job.rank % manifest.world_size)
        elif exact:
            self._check_interchangeable()
        #: Whether the saved generators are this rank's. A newcomer must not draw what a peer draws.
        self._own_streams = (regrouped or job.rank < manifest.world_size) and job.seed == manifest.seed

        if exact:
            self._check_data()
        self._decoded: dict[str, _Decoded] = {}
        self._resharded: set[str] = set()
        self._with_secrets: set[str] = set()
        decoder = checkpoint.decoder()
        decoder.meshes, decoder.builds = registry.meshes, True
        self._saved = {**self.tree["nested"], **self.tree["entries"]}
        self._entries = {
            name: entry
            for name, entry in registry.all_entries().items()
            if name in self._saved and (only is None or name in only)
        }
        for name, entry in self._entries.items():
            saved = self._saved[name]
            with self._blaming(name):
                if saved["kind"] != entry.kind:
                    raise ReproError(f"it was a {saved['kind']} and is a {entry.kind}. Pass what the saved run passed.")
                self._check_meshes(name, saved)
                decoder.to_device, decoder.devices = entry.to_device, registry.devices(name)
                state, notes = decoder.decode(saved["state"]), decoder.decode(saved["notes"])
                if secrets.holds_withheld([state, notes] if decoder.withheld else None):
                    self._with_secrets.add(name)
                    state, notes = secrets.filled_in(state, entry.state()), secrets.filled_in(notes, entry.notes())
                decoder.to_device = True
                attributes, settings = decoder.decode(saved["attributes"]), decoder.decode(saved["settings"])
                self._decoded[name] = _Decoded(state, notes, attributes, settings)
                # A dataset's saved attributes may change its length, so such a loader is checked as it loads.
                entry.check(state, exact=exact and not (attributes and name in registry.loaders))
                entry.check_notes(notes)
        decoder.to_device = True
        trees = [checkpoint.tree(rank) for rank in range(manifest.world_size)] if regrouped else [self.tree]
        by_process = [
            {label: decoder.decode(one) for label, one in tree["variables"].items()} for tree in trees if only is None
        ]
        self.variables = joining.joined(by_process or [{}], manifest.logical_ranks)
        self.changes += [
            f"{label} differs between the processes that saved it. Keep it in a dict by virtual rank."
            for label in joining.differing_arrays(by_process or [{}])
        ]

    def _check_job(self) -> None:
        job, manifest, where = current(), self._checkpoint.manifest, self._checkpoint.where
        if self._exact and manifest.seed != job.seed:
            raise ReproError(
                f"Cannot resume from {where}: it used seed {manifest.seed}, and this run uses {job.seed}. Call "
                f"init({manifest.seed}) or init(stored_seed(path)), use a new directory, or {_OPT_IN}."
            )
        then, now = manifest.logical_ranks, self._registry.virtual_ranks or job.world_size
        if self._exact and then != now:
            kinds = [
                "virtual ranks" if count else "ranks"
                for count in (manifest.virtual_ranks, self._registry.virtual_ranks)
            ]
            raise ReproError(
                f"Cannot resume from {where}: it was saved on {then} {kinds[0]}, and this run has {now} {kinds[1]}. "
                f"The bits depend on that count. Use {then} virtual ranks, VirtualRanks({then}, model), which run on "
                f"up to {then} processes, or {_OPT_IN}."
            )
        if manifest.inside_step:
            self._warnings.append(
                f"{where} was saved inside a step that was not seen to finish. The resume is exact only if "
                "nothing in that step's body changed the state after run.save()."
            )

    def _check_data(self) -> None:
        """Other data may well be another split, whose training rows the saved run has held out."""
        where = self._checkpoint.where
        then, now = splits_in(self.tree["set-up draws"]), splits_in(set_up_draws.all())
        for rows in then.keys() & now.keys():
            if set(then[rows]).isdisjoint(now[rows]):
                raise ReproError(
                    f"Cannot resume from {where}: random_split has split {rows} rows otherwise than in the saved run, "
                    "so this one would train on rows that were held out. Make the same draws before the split in "
                    f"every launch, or {_OPT_IN}. In a new run, split inside `with dist_repro.shared('split'):`."
                )
        for name in provenance.changes(self.tree["provenance"], self._registry.provenance).get("data", ()):
            raise ReproError(
                f"Cannot resume from {where}: the data of {path(name)} is not what it was. Its values, its split or "
                f"the order of its files have changed. Restore it, sort any listing of files, or {_OPT_IN}. If the "
                "dataset holds a cache, name that in its class, as in dist_repro_exempt = ('cache',)."
            )

    def _check_interchangeable(self) -> None:
        """Every process takes rank 0's state, which is right only where the others' was the same."""
        was_virtual = self._checkpoint.manifest.virtual_ranks is not None
        in_notes = self._checkpoint.differing["notes"]
        for name in self._checkpoint.differing["state"] + in_notes:
            # Under DDP a model's buffers differ by rank, but only rank 0's count.
            if was_virtual or name in in_notes or not self._registry.entries[name].virtual_ranks:
                raise ReproError(
                    f"Cannot resume from {self._checkpoint.where}: {path(name)} differs between the "
                    f"{self._checkpoint.manifest.world_size} processes that saved it, so it cannot be given to others. "
                    f"Start the job as it was then, or {_OPT_IN}."
                )

    def _check_meshes(self, name: str, saved: SavedEntry) -> None:
        present = [described for _, described in self._registry.meshes]
        any_mesh = bool(self._checkpoint.manifest.virtual_ranks and self._registry.virtual_ranks)
        nodes = list(chunked_nodes(saved))
        if self._regrouped if nodes else name in self._registry.resharding:
            self._resharded.add(name)  # the tree is rank 0's, or has whole tensors that are cut as they load
        for node in nodes:
            if node["mesh"] not in present or self._checkpoint.manifest.world_size != current().world_size:
                self._resharded.add(name)
                if self._exact and not any_mesh:
                    raise ReproError(
                        f"it was sharded on another mesh, of shape {node['mesh']['shape']}, and the bits depend on "
                        f"that. Shard it as the saved run did, or {_OPT_IN}."
                    )

    def _check_names(self) -> None:
        saved, present = self.tree["entries"].keys(), self._registry.entries.keys()
        if saved != present:
            raise ReproError(
                f"Cannot resume from {self._checkpoint.where}: it holds {sorted(saved)}, and `state` holds "
                f"{sorted(present)}. Pass the same names, or take single entries with dist_repro.load(path)."
            )

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        prefix = f"{path(name)} does not match {self._checkpoint.where}:"
        try:
            yield
        except ReproError as error:
            raise ReproError(f"{prefix} {error}") from None
        except Exception as error:
            raise ReproError(
                f"{prefix} loading it raised {error!r}. Build it as the saved run did, or use a new directory."
            ) from error

    def load(self) -> list[str]:
        """Change the objects, and return the warnings for the user."""
        self._registry.lost, self._registry.replaced = [], {}
        self.load_entries()
        self._compare_provenance()
        if self._own_streams:
            set_rng_state(self.tree["rng"])
        set_up_draws.resume(self.tree["set-up draws"])
        for watcher in self._registry.watchers:
            watcher.load(self.tree["watched"].get(watcher.name))
        self._compare_environment()
        return self._warnings

    @synchronized()
    def load_entries(self) -> None:
        registry, entries = self._registry, self._entries
        loaded = [name for name, entry in entries.items() if self._own_streams or not isinstance(entry, GeneratorEntry)]
        overrides = {name: self._overrides(name) for name in loaded}
        loaders = [name for name in loaded if name in registry.loaders]
        others = [name for name in loaded if name not in registry.loaders]
        for names, load in [
            (loaders, self._load_attributes),
            (others if self._is_again else loaded, self._load_state),
            (others, self._load_attributes),
        ]:
            for name in names:
                with self._blaming(name):
                    load(name)
        for name in loaded:
            self._read_back(name)
        self._settle_hyperparameters(overrides)
        self._decoded.clear()

    def _compare_environment(self) -> None:
        if self._exact:
            fusion.keep_off(self.tree["environment"])
        changed = environments.changes(self.tree["environment"], self._registry.environment())
        if releases := changed.pop("dist_repro", None):  # a new release keeps the bits, so it is only a suspect
            self._registry.lost.append("dist_repro was {} and is {}".format(*releases))
        if changes := [f"{name}: {then} -> {now}" for name, (then, now) in changed.items()]:
            self.changes.append(f"The environment has changed since the save: {'; '.join(changes)}. Change it back.")

    def _load_state(self, name: str) -> None:
        self._entries[name].load(self._decoded[name].state, self._decoded[name].notes, exact=self._exact)

    def _load_attributes(self, name: str) -> None:
        attributes, saved = self._entries[name].attributes, self._saved[name]
        if attributes is not None and self._own_streams:
            missing = attributes.restore(self._decoded[name].attributes, uses_up=True)
            self.changes += [f"{path(name)}{one}. Build it as the saved run did." for one in missing]
        self._registry.lost += [f"{path(name)}{place} changed, and was not saved" for place in saved["suspects"]]
        self._registry.replaced[name] = dict(saved["expected"])
        if secrets.holds_withheld(self._decoded[name].attributes) or name in self._with_secrets:
            self._registry.lost.append(f"{path(name)} holds text that was taken for a secret, and not saved")
        if holds_set(self._saved[name]["state"]):
            self._registry.lost.append(f"{path(name)} holds a set, whose order no resume restores")

    def _overrides(self, name: str) -> list[hyperparameters.Override]:
        decoded = self._decoded[name]
        then = secrets.filled_in(decoded.settings, self._registry.settings[name])
        found = hyperparameters.overrides(then, self._registry.settings[name])
        return self._entries[name].overridden(found, decoded.state)

    def _settle_hyperparameters(self, overrides: dict[str, list[hyperparameters.Override]]) -> None:
        named = [one._replace(name=path(name) + one.name) for name, found in overrides.items() for one in found]
        self.changed_on_purpose = self._keep_new and bool(named)
        if named and not self._keep_new:
            self._warnings.append(hyperparameters.warning(named))
        for name, found in overrides.items():
            for one in found:
                if self._keep_new:
                    self._entries[name].apply(one)
                else:  # later checkpoints go on from the old value, so a later resume is told as well
                    self._registry.settings[name][one.name] = one.then

    def _compare_provenance(self) -> None:
        changes = provenance.changes(self.tree["provenance"], self._registry.provenance)
        self._registry.lost += provenance.describe(changes, "command", "git")
        if not self._exact:
            return
        settings = changes.get("config", {})
        settings = {name: pair for name, pair in settings.items() if not _is_larger_total(name, *pair)}
        if (config := provenance.describe({"config": settings}, "config")) and not self._keep_new:
            self.changes.append(
                f"The config has changed since the save: {'; '.join(config[:8])}. Change it back, or keep the new "
                "values with run.resume(new_hyperparameters=True)."
            )
        self.changed_on_purpose |= self._keep_new and bool(config)

    def _read_back(self, name: str) -> None:
        entry = self._entries[name]
        self.changes += [f"{path(name)} {one}" for one in entry.differences(self._decoded[name].notes)]
        if not entry.stable or name in self._resharded or name in self._with_secrets:
            return
        now = tree_of_state(entry.state(), path(name))
        if is_packed(now) != is_packed(self._saved[name]["state"]):  # format 2 has packed nothing
            return
        for where, _, _ in itertools.islice(tree_diff.differences(self._saved[name]["state"], now, path(name)), 1):
            self.changes.append(
                f"After loading, {where} is not what was saved. Make load_state_dict() put back all that state_dict() "
                "returns, with its types."
            )


def _is_larger_total(name: str, then: object, now: object) -> bool:
    return bool(_TOTAL.fullmatch(name)) and type(then) is int and type(now) is int and now > then
