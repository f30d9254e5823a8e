"""Checks that the ranks are set up for one and the same run."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Callable, NamedTuple

from dist_repro.checkpoint.encoding import Encoder
from dist_repro.cluster.group import Cluster, ranks_by_value
from dist_repro.errors import ReproError, name_ranks
from dist_repro.process import overrides
from dist_repro.rng import split_check
from dist_repro.rng.set_up_draws import set_up_draws, splits_in
from dist_repro.state.registry import Registry, path

#: Begins a subject that concerns only the ranks which mention it.
_SHARD = "shard"

OWN_SHARE = (
    "If the dataset takes its rank's share by itself, pass DataLoader(..., presharded=True). Otherwise build it "
    "inside `with dist_repro.shared('setup'):`, and give any shuffle in it a seed."
)


def _use_shared(action: str, name: str, *, of_trainer: bool) -> str:
    otherwise = (
        "Or keep all set-up code on one stream, as seed_everything does, with dist_repro.init(seed, per_rank=False)."
        if of_trainer
        else f"If the ranks differ on purpose, pass Run(..., per_rank=[{name!r}])."
    )
    return (
        f"Each rank draws its own random numbers, so {action} inside `with dist_repro.shared('setup'):`, where "
        f"shared() gives all ranks the same draws. {otherwise}"
    )


class Claim(NamedTuple):
    """A value that must be equal on all ranks."""

    subject: str
    value: object
    remedy: str = "Pass the same on every rank."


def require(cluster: Cluster, call: str, claims: Callable[[], list[Claim]]) -> None:
    """Collective: raise on all ranks unless their claims agree."""

    def compare(by_rank: list[list[Claim]]) -> None:
        values = [{subject: value for subject, value, _ in theirs} for theirs in by_rank]
        remedies = {subject: remedy for theirs in by_rank for subject, _, remedy in theirs}
        for subject, remedy in remedies.items():
            groups = list(ranks_by_value([str(theirs.get(subject)) for theirs in values]).items())
            if subject.startswith(_SHARD):
                groups = [group for group in groups if group[0] != "None"]
            if len(groups) > 1:
                sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in groups[:4])
                raise ReproError(f"The ranks disagree on {subject}: {sides}. {remedy}")

    cluster.agree(call, claims, compare)


def require_same_run(cluster: Cluster, call: str, registry: Registry, *, weights: bool) -> None:
    """Collective: the ranks must have the same data and, with `weights`, the same initial weights."""
    if cluster.world_size > 1:
        require(cluster, call, lambda: _about_data(registry) + (_about_weights(registry) if weights else []))
        _compare_contents(cluster, call, registry)
        cluster.agree(call, lambda: splits_in(set_up_draws.all()), _compare_splits)


def _compare_splits(by_rank: list[dict[str, list[str]]]) -> None:
    """The last split of a size is the one in use."""
    for rows in {rows for theirs in by_rank for rows in theirs}:
        if len({theirs[rows][-1] for theirs in by_rank if rows in theirs}) > 1:
            raise ReproError(split_check.differs_between_ranks(rows))


def _compare_contents(cluster: Cluster, call: str, registry: Registry) -> None:
    """Raise if the ranks' datasets differ, since each would then train on rows that another holds out."""

    def shared_contents() -> dict[str, str]:
        names = [name for name, loader in registry.loaders.items() if loader.reader.shares_dataset()]
        contents = registry.provenance.get("data", {})
        return {name: str(contents.get(name, "")) for name in names if name not in registry.per_rank}

    def differing(by_rank: list[dict[str, str]]) -> dict[str, list[int]]:
        groups = {name: list(ranks_by_value([theirs.get(name) for theirs in by_rank]).values()) for name in by_rank[0]}
        return {name: sorted(itertools.chain(*others)) for name, (_, *others) in groups.items() if others}

    for name, ranks in cluster.agree(call, shared_contents, differing).items():
        raise ReproError(
            f"The dataset of {path(name)} has other values, or another order of files, on {name_ranks(ranks)} than on "
            "rank 0, so the ranks' shares would overlap and leave samples out. Sort any listing of files. "
            + _use_shared("build it", name, of_trainer=registry.of_trainer)
            + " If the dataset holds a cache, name that in its class, as in dist_repro_exempt = ('cache',)."
        )


def _about_data(registry: Registry) -> list[Claim]:
    return [
        Claim(
            f"the {aspect} of {path(name)}",
            value,
            OWN_SHARE
            if aspect == "first items"
            else _use_shared("split the data", name, of_trainer=registry.of_trainer),
        )
        for name, loader in registry.loaders.items()
        if loader.reader.sharding.spans_job and name not in registry.per_rank
        for aspect, value in loader.reader.layout().items()
    ]


def about_weights(name: str, digests: Mapping[str, str], *, of_trainer: bool = False) -> list[Claim]:
    """The claims that a model's initial weights are equal on all ranks. `digests` are by shard."""
    subject, remedy = (
        f"the initial weights of {path(name)}",
        _use_shared("build the model", name, of_trainer=of_trainer),
    )
    return [
        Claim(f"{_SHARD} {shard} of {subject}" if shard else subject, one, remedy) for shard, one in digests.items()
    ]


def _about_weights(registry: Registry) -> list[Claim]:
    now = {name: digests for name, digests in registry.weights().items() if not registry.entries[name].broadcast_later}
    return [
        claim for name, digests in now.items() for claim in about_weights(name, digests, of_trainer=registry.of_trainer)
    ]


def drifted(by_rank: Sequence[Mapping[str, Mapping[str, str]]]) -> dict[str, list[int]]:
    """From each rank's `Registry.weights`, the ranks that do not have what most of their replicas have."""
    holders: dict[tuple[str, str], dict[str, list[int]]] = {}
    for rank, weights in enumerate(by_rank):
        for name, shards in weights.items():
            for shard, digest in shards.items():
                holders.setdefault((name, shard), {}).setdefault(digest, []).append(rank)
    found: dict[str, set[int]] = {}
    for (name, _), groups in holders.items():
        for ranks in sorted(groups.values(), key=len, reverse=True)[1:]:
            found.setdefault(name, set()).update(ranks)
    return {name: sorted(ranks) for name, ranks in found.items()}


def drift_error(by_rank: Sequence[Mapping[str, Mapping[str, str]]], steps_done: int) -> str | None:
    if overrides.current():  # it reports drift itself, with the first step
        return None
    for name, ranks in drifted(by_rank).items():
        return (
            f"The replicas of {path(name)} have drifted apart: after {steps_done} steps its weights on "
            f"{name_ranks(ranks)} differ from the others'. Reduce every gradient, and make any other change to the "
            f"weights on all ranks alike. If they differ on purpose, pass Run(..., per_rank=[{name!r}])."
        )
    return None


def require_no_drift(cluster: Cluster, call: str, registry: Registry, steps_done: int, names: Collection[str]) -> None:
    """Collective: raise on all ranks if the replicas of these entries differ. Devices hash their own weights."""
    if cluster.world_size == 1 or registry.virtual_ranks or not names:
        return

    def weights() -> object:
        return registry.weights(Encoder(leave_on_device=True), only=names)

    if problem := cluster.agree(call, weights, lambda by_rank: drift_error(by_rank, steps_done)):
        raise ReproError(problem)
