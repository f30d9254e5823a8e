"""Works out the files of a checkpoint, and brings rank 0 what it lacks for those that it writes."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from dist_repro.checkpoint import blobs, tree_diff
from dist_repro.checkpoint.blobs import Blob
from dist_repro.checkpoint.contents import compact, serialize_state
from dist_repro.checkpoint.manifest import Record
from dist_repro.checkpoint.records import Differing, RankState
from dist_repro.cluster.group import Cluster


class Share(NamedTuple):
    """What one rank writes."""

    #: On rank 0, the record of every file that any rank writes.
    files: list[Record]
    #: On rank 0, the state file.
    state: bytes | None
    #: By file name, the arrays in it.
    tensors: dict[str, dict[str, Blob]]
    #: The names of the entries whose state differs between ranks.
    differing: list[str]


def _record(pattern: str, held: Mapping[str, Blob]) -> Record:
    head = blobs.header(held)
    return Record.of(pattern, len(head) + sum(blob.size for blob in held.values()), head)


def gather(cluster: Cluster, call: str, tree: RankState, held: Mapping[str, Blob], sharded: Collection[str]) -> Share:
    """Collective: work out what each rank writes. Blobs named in `sharded` stay with a rank that has them.

    It sends bulk bytes, so call it only when the ranks have just met.
    """
    transport, root = cluster.transport, cluster.rank == 0
    whole = {name: blob for name, blob in held.items() if name not in sharded}
    base, known = json.loads(bytes(transport.broadcast(compact([tree, list(whole)]) if root else b"", 0)))
    patch = list(tree_diff.diff(base, tree))
    by_rank = transport.gather(compact(patch))
    unknown = {name: whole[name] for name in sorted(whole.keys() - set(known))}
    for extra in transport.gather(b"".join(blobs.serialize(unknown))):
        whole.update(blobs.parse(extra))

    mine = [name for name in held if name in sharded]
    differing, any_sharded, owners = cluster.agree(call, lambda: (_changed_entries(patch), mine), _merge)
    tensors: dict[str, dict[str, Blob]] = {}
    shards: list[Record] = []
    if any_sharded:
        own = {name: held[name] for name in mine if owners.get(name, cluster.rank) == cluster.rank}
        record = _record("shard-{}.safetensors", own) if own else None
        tensors = {record.name: own} if record else {}
        shards = [Record(*fields) for text in transport.gather(compact(record)) if (fields := json.loads(bytes(text)))]
    if not root:
        return Share([], None, tensors, differing["state"])
    first = _of_rank_0(serialize_state(base, differing, by_rank), whole)
    return Share([*first.files, *shards], first.state, {**tensors, **first.tensors}, differing["state"])


def _of_rank_0(state: bytes, whole: dict[str, Blob]) -> Share:
    tensor_file = _record("tensors-{}.safetensors", whole)
    return Share([Record.of("state-{}.jsonl", len(state), state), tensor_file], state, {tensor_file.name: whole}, [])


def for_all_ranks(tree: RankState, held: Mapping[str, Blob], world_size: int) -> Share:
    """The files of a checkpoint in which every rank has this tree. Nothing is sent."""
    return _of_rank_0(serialize_state(tree, _changed_entries(()), [compact([])] * world_size), dict(held))


def _changed_entries(patch: Iterable[tree_diff.Replacement]) -> Differing:
    """The entries that a patch changes in more than a tensor's chunk or layout."""
    paths = [path for path, _ in patch if path[:1] == ["entries"] and {"chunk", "layout"}.isdisjoint(path[2:])]
    state, notes = ([str(path[1]) for path in paths if path[2:3] == [part]] for part in ("state", "notes"))
    return Differing(state=sorted(set(state)), notes=sorted(set(notes)))


def _merge(reports: list[tuple[Differing, list[str]]]) -> tuple[Differing, bool, dict[str, int]]:
    """The entries that differ, whether anything is sharded, and who writes the shards that several ranks have."""
    changed, shards = zip(*reports)
    state, notes = (sorted({name for theirs in changed for name in theirs[part]}) for part in ("state", "notes"))
    return Differing(state=state, notes=notes), any(shards), first_holders(shards)


def first_holders(by_rank: Sequence[Iterable[str]]) -> dict[str, int]:
    """For each name that several ranks have, the lowest of them."""
    first: dict[str, int] = {}
    shared = {}
    for rank, names in enumerate(by_rank):
        for name in names:
            if first.setdefault(name, rank) != rank:
                shared[name] = first[name]
    return shared
