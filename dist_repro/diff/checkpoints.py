"""Compares two checkpoints value by value, without any framework."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.encoding import MAPPING_TAGS, Node, chunked_nodes
from dist_repro.checkpoint.layouts import inverse
from dist_repro.checkpoint.records import RankState
from dist_repro.diff import arrays, causes
from dist_repro.diff.report import Difference, Report, Value
from dist_repro.errors import ReproError
from dist_repro.startup import environments, provenance
from dist_repro.state.registry import path

#: Tags of the changes that a checkpoint holds for the script's variables.
_PLAIN_CHANGES, _OF_THE_LAUNCH = ("value", "contents", "parameter", "result"), ("clock", "file")
_VARIABLE, _CACHED = "the variable ", "a cached result of "


def _elements(checkpoint: Checkpoint, node: Node) -> NDArray[Any]:
    """An array of the values' raw bytes."""
    data = np.frombuffer(checkpoint.blobs[node["data"]].read(), np.uint8)
    flat = data.view(f"V{len(data) // math.prod(node['shape'])}") if len(data) else np.empty(0, "V1")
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
    detail = arrays.difference(_elements(a, ours), _elements(b, theirs), names[0])
    return f"{forms[0]}, {detail or 'equal values in another memory layout or on another kind of device'}"


def _plain(node: object) -> object:
    """A change to a variable, without the tags of plain values and without what is the launch's."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, dict) or "items" not in node:
        return node
    items = node["items"]
    if node["$"] == "tuple" and len(items) == 2 and items[0] in (*_PLAIN_CHANGES, *_OF_THE_LAUNCH):
        return items[1] if items[0] in _PLAIN_CHANGES else None
    if node["$"] == "tuple" and len(items) == 2 and items[0] == "view" and isinstance(inner := _plain(items[1]), list):
        return inner[0] if inner and _is_array(inner[0]) else inner
    if node["$"] in MAPPING_TAGS:
        return {**node, "items": [[key, _plain(item)] for key, item in items]}
    return _plain(items) if node["$"] == "tuple" else node


def _of_variables(tree: RankState) -> Iterator[tuple[str, object]]:
    changes: Any = tree["variables"]
    for label, change in changes.items():
        if change.get("items", [None])[0] != "memoized":
            yield f"{_VARIABLE}{label}", _plain(change)
            continue
        for call, states in (node["items"] for node in change["items"][1]):
            yield f"{_CACHED}{label}[{tree_diff.digest(call)}]", states


def _beyond_state(tree: RankState) -> dict[str, object]:
    """By path, what training has changed besides the entries' own state."""
    found = dict(_of_variables(tree))
    for name, entry in tree["nested"].items():
        found[f"the nested {name}"] = entry["state"]
    for name, entry in {**tree["entries"], **tree["nested"]}.items():
        attributes: Any = entry["attributes"]
        for where, change in attributes["items"]:
            if where in ("deleted", "packed"):
                found[f"the {where} attributes of {path(name)}"] = change
            else:
                found[f"{path(name)}{where}"] = change["items"][0]
    return found


def _differences_beyond_state(ours: RankState, theirs: RankState) -> Iterator[tuple[str, object, object]]:
    left, right = _beyond_state(ours), _beyond_state(theirs)
    for where in {**left, **right}:
        # Which calls a cache has kept depends on the loader's workers.
        if not where.startswith(_CACHED) or (where in left and where in right):
            yield from tree_diff.differences(left.get(where, ...), right.get(where, ...), where)


def listed(paths: Iterable[str]) -> str:
    """The first few of the variables and attributes that these paths lead into."""
    names = list(dict.fromkeys(re.sub(r"(\[[^]]*\])+$", "", where) for where in paths))
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def hold_alike(a: Checkpoint, b: Checkpoint) -> bool:
    """Whether both have the same processes and the same parts. Older formats lack the loop and the variables."""

    def form(checkpoint: Checkpoint) -> tuple[object, ...]:
        manifest, tree = checkpoint.manifest, checkpoint.tree(0)
        return manifest.world_size, manifest.virtual_ranks, bool(tree["loop"]), bool(tree["variables"])

    return form(a) == form(b)


def _sort(ours: object, theirs: object) -> Literal["array", "packed", "plain"]:
    if _is_array(ours) and _is_array(theirs):
        return "array"
    return "packed" if all('"data":' in json.dumps(node, default=str) for node in (ours, theirs)) else "plain"


def differing_beyond_state(a: Checkpoint, b: Checkpoint) -> dict[str, str]:
    """The variables and attributes that differ. Each is an "array", is "packed" with arrays, or is "plain"."""
    with well_formed(f"{a.where} or {b.where}"):
        return {
            where: _sort(ours, theirs)
            for rank in range(a.manifest.world_size)
            for where, ours, theirs in _differences_beyond_state(a.tree(rank), b.tree(rank))
        }


def _differences(
    ours: RankState, theirs: RankState, *, generators: bool, variables: bool
) -> Iterator[tuple[str, str, object, object]]:
    for name in {**ours["entries"], **theirs["entries"]}:
        states = (side["entries"][name]["state"] if name in side["entries"] else ... for side in (ours, theirs))
        yield from ((name, *found) for found in tree_diff.differences(next(states), next(states), path(name)))
    if variables:
        yield from ((found[0], *found) for found in _differences_beyond_state(ours, theirs))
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
        report.notes.append("They were saved by different sets of processes, so only rank 0's `state` is compared.")
    if not (variables := hold_alike(a, b)) and same_layout:
        report.notes.append("Only one holds the script's loop and variables, so only `state` is compared.")
    values: dict[str, Value] = {}
    names: dict[str, None] = {}
    timings = []
    with well_formed(f"{a.where} or {b.where}"):
        report.provenance = provenance.changes(*(side.tree(0)["provenance"] for side in (a, b)))
        for rank in report.ranks:
            found = _differences(a.tree(rank), b.tree(rank), generators=same_layout, variables=variables)
            for name, where, ours, theirs in found:
                if where.startswith(_VARIABLE) and type(ours) is type(theirs) is float:
                    timings.append(where)
                    continue
                names[name] = None
                if where not in values:
                    values[where] = Value(where, [], _detail(a, ours, b, theirs))
                values[where].ranks.append(rank)
    report.values = list(values.values())
    if timings:
        report.notes.append(
            f"Floats outside `state` may be timings, so the verdict leaves out that these differ: {listed(timings)}."
        )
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
