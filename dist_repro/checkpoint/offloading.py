"""Brings a save's bytes from devices to the host: each once, and only on a rank that needs them.

A blob is named by a checksum that only the host can compute. Ranks whose devices hold the same bytes find that out
from signatures. One of them copies and hashes the bytes, and tells the others the name.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from dist_repro.checkpoint.format import blobs
from dist_repro.checkpoint.format.blobs import Blob
from dist_repro.checkpoint.format.encoding import Encoder
from dist_repro.checkpoint.snapshot import Snapshot
from dist_repro.cluster.group import Cluster


def offload(cluster: Cluster, call: str, encoder: Encoder, tree: Any, into: Snapshot | None) -> Any:
    """Collective: the tree with its final names. Without `into`, the bytes are only hashed, one blob at a time."""
    mine = {name: blob for name, blob in encoder.blobs.items() if blob.copy_to is not None}
    anywhere, of_first = cluster.agree(
        call, lambda: list(mine) if cluster.rank == 0 else bool(mine), lambda by_rank: [any(by_rank), by_rank[0]]
    )
    if not anywhere:
        return encoder.rename(tree, {}, {})
    owners: dict[str, int] = dict.fromkeys(of_first, 0)
    owners.update(cluster.agree(call, lambda: [name for name in mine if name not in owners], _first_of_several))
    own = {name: blob for name, blob in mine.items() if owners.get(name, cluster.rank) == cluster.rank}
    copies: dict[str, Blob] = {}
    checksums: dict[str, str] = {}

    def copy_and_hash() -> dict[str, str]:
        copies.update(into.take(own) if into else {})
        passing = Snapshot()
        for name, blob in own.items():
            checksums[name] = blobs.checksum((copies.get(name) or passing.take({name: blob})[name]).read())
        return {name: checksum for name, checksum in checksums.items() if name in owners}

    checksums.update(cluster.agree(call, copy_and_hash, _merged))
    return encoder.rename(tree, checksums, copies)


def _first_of_several(by_rank: list[list[str]]) -> dict[str, int]:
    """For each name that several ranks have, the lowest of them."""
    holders = Counter(name for names in by_rank for name in names)
    return {name: rank for rank, names in reversed(list(enumerate(by_rank))) for name in names if holders[name] > 1}


def _merged(by_rank: list[dict[str, str]]) -> dict[str, str]:
    return {name: checksum for theirs in by_rank for name, checksum in theirs.items()}
