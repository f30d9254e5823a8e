"""Checks that the ranks are set up for one and the same run."""

from __future__ import annotations

import json
from typing import Any

from dist_repro.checkpoint.blobs import checksum
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.cluster.group import Cluster, ranks_by_value
from dist_repro.errors import ReproError, name_ranks
from dist_repro.state.registry import Registry, path

_USE_SHARED = (
    "Each rank draws its own random numbers, so {} inside `with dist_repro.shared('setup'):`, where "
    "shared() gives all ranks the same draws. If the ranks differ on purpose, pass Run(..., per_rank=[{!r}])."
)


def require(cluster: Cluster, call: str, claims: Any) -> None:
    """Collective: `claims()` lists `[subject, value, remedy]`, and each value must be equal on all ranks."""

    def compare(by_rank: list[list[Any]]) -> None:
        values = [{subject: value for subject, value, _ in theirs} for theirs in by_rank]
        remedies = {subject: remedy for theirs in by_rank for subject, _, remedy in theirs}
        for subject, remedy in remedies.items():
            groups = list(ranks_by_value([str(theirs.get(subject)) for theirs in values]).items())
            if len(groups) > 1:
                sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in groups[:4])
                raise ReproError(f"The ranks disagree on {subject}: {sides}. {remedy}")

    cluster.agree(call, claims, compare)


def digest(tree: Any) -> str:
    return checksum(json.dumps(tree).encode())[:12]


def about_data(registry: Registry) -> list[Any]:
    return [
        [
            f"the {aspect} of {path(name)}",
            value,
            _USE_SHARED.format("split the data (random_split too)", name),
        ]
        for name, source in registry.sources.items()
        if source._spans_job and name not in registry.per_rank
        for aspect, value in source._layout().items()
    ]


def about_weights(registry: Registry) -> list[Any]:
    return [
        [
            f"the initial weights of {path(name)}",
            digest(Encoder().encode(entry.weights(), path(name))),
            _USE_SHARED.format("build the model", name),
        ]
        for name, entry in registry.entries.items()
        if entry.replicated and name not in registry.per_rank
    ]
