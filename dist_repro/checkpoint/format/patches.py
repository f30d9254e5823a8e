"""A rank's JSON tree as its differences from rank 0's, so that what ranks share is stored once."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any


def diff(base: Any, tree: Any, path: tuple[Any, ...] = ()) -> Iterator[list[Any]]:
    """The `[path, value]` replacements that turn `base` into `tree`."""
    if isinstance(base, dict) and isinstance(tree, dict) and base.keys() == tree.keys():
        for name in tree:
            yield from diff(base[name], tree[name], (*path, name))
    elif isinstance(base, list) and isinstance(tree, list) and len(base) == len(tree):
        for index, item in enumerate(tree):
            yield from diff(base[index], item, (*path, index))
    elif repr(base) != repr(tree):  # == would take 1 for 1.0 or True, and 0.0 for -0.0
        yield [list(path), tree]


def apply(base: Any, patch: list[Any]) -> Any:
    root = [copy.deepcopy(base) if patch else base]
    for path, value in patch:
        holder, last = root, 0
        for step in path:
            holder, last = holder[last], step
        holder[last] = value
    return root[0]
