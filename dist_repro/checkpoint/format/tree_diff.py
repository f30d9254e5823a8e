"""Compares encoded values. The order of a mapping does not count, and in `differences` nor does a tensor's device."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from dist_repro.checkpoint.format.blobs import checksum
from dist_repro.checkpoint.format.encoding import MAPPING_TAGS


def _is_mapping(node: Any) -> bool:
    return isinstance(node, dict) and node.get("$") in MAPPING_TAGS


def on_host(node: Any) -> Any:
    """The same values, with every tensor on the CPU."""
    if isinstance(node, list):
        return [on_host(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {name: "cpu" if name == "device" and "$" in node else on_host(item) for name, item in node.items()}


def differences(left: Any, right: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """The key path and both nodes of each value that differs. A missing one is `...`."""
    if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        for index, pair in enumerate(zip(left, right)):
            yield from differences(*pair, f"{path}[{index}]")
    elif _is_mapping(left) and _is_mapping(right):
        ours, theirs = ({repr(name): item for name, item in side["items"]} for side in (left, right))
        for name in {**ours, **theirs}:
            yield from differences(ours.get(name, ...), theirs.get(name, ...), f"{path}[{name}]")
    elif repr(left) != repr(right) and repr(on_host(left)) != repr(on_host(right)):
        yield path, left, right


def _canonical(node: Any) -> Any:
    if isinstance(node, list):
        return [_canonical(item) for item in node]
    if _is_mapping(node):
        return {repr(name): _canonical(item) for name, item in node["items"]}
    return node


def digest(tree: Any) -> str:
    return checksum(json.dumps(_canonical(tree), sort_keys=True).encode())[:12]


def holds_set(node: Any) -> bool:
    """Whether the tree holds a set of several items anywhere."""
    if isinstance(node, list):
        return any(map(holds_set, node))
    if not isinstance(node, dict) or "items" not in node:
        return False
    return (node["$"] == "set" and len(node["items"]) > 1) or holds_set(node["items"])
