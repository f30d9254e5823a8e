"""Compares JSON trees: as encoded values, where the order of a mapping does not count, and exactly, for a patch."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, Union

from dist_repro.checkpoint.blobs import checksum
from dist_repro.checkpoint.encoding import MAPPING_TAGS

T = TypeVar("T")
#: A key path in a JSON tree, and the value to put there.
Replacement = tuple[list[Union[str, int]], object]


def _mapping(node: object) -> dict[str, object] | None:
    """If the node is an encoded mapping, return its values by the `repr` of their keys."""
    if isinstance(node, dict) and node.get("$") in MAPPING_TAGS:
        return {repr(name): item for name, item in node["items"]}
    return None


def _without_layouts(node: object) -> object:
    if isinstance(node, list):
        return [_without_layouts(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {name: _without_layouts(item) for name, item in node.items() if name != "layout" or "$" not in node}


def on_host(node: object) -> object:
    """The same values, with every tensor on the CPU."""
    if isinstance(node, list):
        return [on_host(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {name: "cpu" if name == "device" and "$" in node else on_host(item) for name, item in node.items()}


def differences(left: object, right: object, path: str) -> Iterator[tuple[str, object, object]]:
    """The key path and both nodes of each value that differs in more than its device or layout. `...` is missing."""
    if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        for index, pair in enumerate(zip(left, right)):
            yield from differences(*pair, f"{path}[{index}]")
    elif (ours := _mapping(left)) is not None and (theirs := _mapping(right)) is not None:
        for name in {**ours, **theirs}:
            yield from differences(ours.get(name, ...), theirs.get(name, ...), f"{path}[{name}]")
    elif repr(left) != repr(right) and repr(_without_layouts(on_host(left))) != repr(_without_layouts(on_host(right))):
        yield path, left, right


def _canonical(node: object) -> object:
    if isinstance(node, list):
        return [_canonical(item) for item in node]
    if (items := _mapping(node)) is not None:
        return {name: _canonical(item) for name, item in items.items()}
    return node


def digest(tree: object) -> str:
    return checksum(json.dumps(_canonical(_without_layouts(tree)), sort_keys=True).encode())[:12]


def diff(base: object, tree: object, path: tuple[str | int, ...] = ()) -> Iterator[Replacement]:
    """The patch that turns `base` into `tree`. With it, what the ranks share is stored once."""
    if isinstance(base, dict) and isinstance(tree, dict) and base.keys() == tree.keys():
        for name in tree:
            yield from diff(base[name], tree[name], (*path, name))
    elif isinstance(base, list) and isinstance(tree, list) and len(base) == len(tree):
        for index, item in enumerate(tree):
            yield from diff(base[index], item, (*path, index))
    elif repr(base) != repr(tree):  # == would take 1 for 1.0 or True, and 0.0 for -0.0
        yield list(path), tree


def apply(base: T, patch: Iterable[Replacement]) -> T:
    root = [copy.deepcopy(base) if patch else base]
    for path, value in patch:
        holder: Any = root
        last: str | int = 0
        for step in path:
            holder, last = holder[last], step
        holder[last] = value
    return root[0]
