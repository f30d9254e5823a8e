"""Compares two checkpoints value by value, without any framework."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.encoding import Node, chunked_nodes, inverse
from dist_repro.checkpoint.records import RankState
from dist_repro.diff import arrays, causes
from dist_repro.diff.report import Difference, Report, Value
from dist_repro.errors import ReproError
from dist_repro.startup import environments, provenance
from dist_repro.state.registry import path


def _elements(checkpoint: Checkpoint, node: Node) -> NDArray[np.generic] | None:
    """An array of the values, or None for a type that NumPy lacks."""
    if (flat := arrays.elements(checkpoint.blobs[node["data"]].read(), node["dtype"])) is None:
        return None
    order = node.get("order", range(len(node["shape"])))
    return flat.reshape([node["shape"][axis] for axis in order]).transpose(inverse(order))


def _is_array(node: object) -> bool:
    return isinstance(node, dict) and {"data", "dtype", "shape"} <= node.keys()


def _detail(a: Checkpoint, ours: Any, b: Checkpoint, theirs: Any) -> str:
    if ours is ... or theirs is ...:
        return f"only in {'B' if ours is ... else 'A'}"
    ours, theirs = (n["chunk"]["tensor"] if isinstance(n, dict) and "chunk" in n else n for n in (ours, theirs))
    if not (_is_array(ours) and _is_array(theirs)):
        return f"{ours!r:.60} against {theirs!r:.60}"
    names = [np.dtype(node["dtype"]).name if node["$"] == "ndarray" else node["dtype"] for node in (ours, theirs)]
    forms = [f"{name} {tuple(node['shape'])}" for name, node in zip(names, (ours, theirs))]
    if forms[0] != forms[1]:
        return " against ".join(forms)
    return f"{forms[0]}, {arrays.difference(_elements(a, ours), _elements(b, theirs))}"


def _differences(ours: RankState, theirs: RankState, *, generators: bool) -> Iterator[tuple[str, str, object, object]]:
    for name in {**ours["entries"], **theirs["entries"]}:
        states = (side["entries"][name]["state"] if name in side["entries"] else ... for side in (ours, theirs))
        yield from ((name, *found) for found in tree_diff.differences(next(states), next(states), path(name)))
    if not generators:
        return
    left, right = ours["rng"]["libraries"], theirs["rng"]["libraries"]
    for library in left:
        if library in right and left[library] != right[library]:
            yield (
                "",
                f"the global generator of {library}",
                tree_diff.digest(left[library]),
                tree_diff.digest(right[library]),
            )


def compare_checkpoints(a: Checkpoint, b: Checkpoint) -> Report:
    then, now = a.manifest, b.manifest
    same_layout = (then.world_size, then.virtual_ranks) == (now.world_size, now.virtual_ranks)
    if not same_layout and any(next(chunked_nodes(side.tree(0)["entries"]), None) for side in (a, b)):
        raise ReproError(
            "The checkpoints are sharded over different numbers of ranks. Compare the whole tensors that "
            "dist_repro.load(path) returns."
        )
    report = Report(a.where, b.where, "checkpoints", list(range(then.world_size if same_layout else 1)))
    report.seeds = str(then.seed), str(now.seed)
    report.environment = environments.changes(then.environment, now.environment)
    if not same_layout:
        report.notes.append("They were saved by different sets of processes, so only rank 0's state is compared.")
    values: dict[str, Value] = {}
    names: dict[str, None] = {}
    with well_formed(f"{a.where} or {b.where}"):
        report.provenance = provenance.changes(*(side.tree(0)["provenance"] for side in (a, b)))
        for rank in report.ranks:
            for name, where, ours, theirs in _differences(a.tree(rank), b.tree(rank), generators=same_layout):
                names[name] = None
                if where not in values:
                    values[where] = Value(where, [], _detail(a, ours, b, theirs))
                values[where].ranks.append(rank)
    report.values = list(values.values())
    if values or then.step != now.step or then.seed != now.seed:
        counts = then.logical_ranks, now.logical_ranks
        evidence = causes.Evidence("after", then.step, report.seeds, counts, report.environment)
        cause = causes.of_the_setting(evidence._replace(provenance=report.provenance))
        if then.step != now.step:
            cause = causes.Cause("step", f"One was saved after {then.step} steps, and the other after {now.step}.")
        unknown = ("earlier step", "They parted at or before this step. Compare the run directories to see where.")
        report.first_difference = Difference(
            max(min(then.step, now.step) - 1, 0),
            sorted({rank for value in report.values for rank in value.ranks}) or report.ranks,
            "generators" if list(names) == [""] else "state",
            [name for name in names if name],
            report.values[0].path if values else "the manifest",
            *(cause or unknown),
        )
    return report
