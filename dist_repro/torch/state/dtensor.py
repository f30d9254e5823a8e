"""DTensors in a checkpoint. torch.distributed.checkpoint says where each chunk belongs, and we move the bytes.

Its own storage is not used: that unpickles its metadata, and has no checksums. This module is imported only once a
DTensor has been met, because torch's modules for them are slow to import, and old releases lack them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.encoding import Decoder, Encoder, Node
from dist_repro.errors import ReproError
from dist_repro.rng.streams import isolate_rng
from dist_repro.torch import private


class _StoredMesh(TypedDict):
    names: list[str] | None
    shape: list[int]
    #: A digest of which rank stands where.
    ranks: str


def _describe_mesh(mesh: DeviceMesh) -> _StoredMesh:
    names = None if mesh.mesh_dim_names is None else list(mesh.mesh_dim_names)
    return {"names": names, "shape": list(mesh.shape), "ranks": tree_diff.digest(mesh.mesh.tolist())}


def _describe_placement(placement: Any, path: str) -> list[str | int]:
    if type(placement) is Replicate:
        return ["replicate"]
    if type(placement) is Shard:
        return ["shard", placement.dim]
    if private.is_strided_shard(placement):
        return ["strided", placement.dim, int(placement.split_factor)]
    raise ReproError(f"{path} is placed as {placement}. Redistribute it to Shard or Replicate before a save.")


def _placement(kind: str, dim: int = 0, split_factor: int = 1) -> Placement:
    if kind == "strided":
        strided: Placement = private.strided_shard(dim, split_factor)
        return strided
    return Shard(dim) if kind == "shard" else Replicate()


def _own_chunk(tensor: DTensor) -> ChunkStorageMetadata:
    (item,) = create_default_local_save_plan({"tensor": tensor}, True).items
    assert item.tensor_data is not None
    return item.tensor_data.chunk


def _layout(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype
) -> DTensor:
    """A sharded tensor with no memory."""
    empty = torch.empty(0, device="meta", dtype=dtype)
    return DTensor.from_local(empty, mesh, placements, run_check=False, shape=shape, stride=stride)


def cut(whole: torch.Tensor, like: DTensor) -> DTensor:
    """Return this rank's part of a whole tensor, sharded as `like` is."""
    own = _own_chunk(like)
    local = _window(whole, own.offsets, own.sizes).clone() if own.sizes.numel() else whole.new_empty(own.sizes)
    layout = _layout(like.device_mesh, like.placements, like.shape, like.stride(), whole.dtype)
    sharded: DTensor = private.with_local_tensor(layout, local)
    return sharded


def encode(value: DTensor, encoder: Encoder, path: str) -> Node:
    if encoder.gathers:
        whole: Node = Encoder().encode(value.full_tensor(), path)  # that encoder lets the tensor go at once
        return whole
    mesh = value.device_mesh
    if mesh.get_coordinate() is None:
        raise ReproError(f"{path} lies on a mesh without this rank. Put it into `state` only on the mesh's ranks.")
    described = next((description for known, description in encoder.meshes if known is mesh), None)
    if described is None:
        encoder.meshes.append((mesh, described := _describe_mesh(mesh)))
    placements = [_describe_placement(placement, path) for placement in value.placements]
    local = encoder.encode(private.local_tensor(value).detach(), path)
    encoder.sharded.add(local["data"])
    return {
        "$": "torch.DTensor",
        "whole": f"{path} on {described['ranks']}",
        "shape": list(value.shape),
        "stride": list(value.stride()),
        "mesh": described,
        "placements": placements,
        "chunk": {"offsets": list(_own_chunk(value).offsets), "tensor": local},
    }


def _choose_layout(node: Node, meshes: Sequence[tuple[DeviceMesh, _StoredMesh]]) -> tuple[DeviceMesh, list[Placement]]:
    """The mesh and placements to restore a tensor on.

    That is the saved mesh if `state` has it, or else the one mesh with the same dimensions. What FSDP alone has sharded
    may also go to the only mesh there is.
    """
    saved, placements = node["mesh"], [_placement(*description) for description in node["placements"]]
    every = {repr(described): (mesh, described) for mesh, described in meshes}.values()
    form = saved["names"], len(saved["shape"])
    same = [mesh for mesh, described in every if described == saved]
    alike = [mesh for mesh, described in every if (described["names"], len(described["shape"])) == form]
    if same or len(alike) == 1:
        return (same or alike)[0], placements
    if len(every) == 1 and all(placement.is_replicate() for placement in placements[:-1]):
        ((mesh, _),) = every
        return mesh, [*[Replicate()] * (mesh.ndim - 1), placements[-1]]
    raise ReproError(
        f"it was sharded on a mesh of shape {saved['shape']} with the dimensions {saved['names']}, and `state` "
        "holds no such mesh, or several. Keep the number and the names of the mesh's dimensions."
    )


def decode(node: Node, decoder: Decoder, dtype: torch.dtype) -> torch.Tensor:
    shape, stride = torch.Size(node["shape"]), tuple(node["stride"])
    if not decoder.meshes:
        return _assemble(node, decoder, ChunkStorageMetadata(torch.Size([0] * len(shape)), shape))
    mesh, placements = _choose_layout(node, decoder.meshes)
    layout = _layout(mesh, placements, shape, stride, dtype)
    wanted, own = _own_chunk(layout), node["chunk"]
    is_own = (list(wanted.offsets), list(wanted.sizes)) == (own["offsets"], own["tensor"]["shape"])
    # A shard that has been offloaded to the host must not pass through the device, where it may not fit.
    local = decoder.decode(own["tensor"]) if is_own else _assemble(node, decoder, wanted)
    sharded: DTensor = private.with_local_tensor(layout, local)
    return sharded


def _assemble(node: Node, decoder: Decoder, wanted: ChunkStorageMetadata) -> torch.Tensor:
    """Fill one part of a tensor from the chunks that overlap it."""
    by_place: dict[tuple[tuple[int, ...], tuple[int, ...]], Node] = {}
    for chunk in decoder.chunks(node["whole"]):
        if math.prod(chunk["tensor"]["shape"]):
            by_place.setdefault((tuple(chunk["offsets"]), tuple(chunk["tensor"]["shape"])), chunk["tensor"])
    places = [ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes in by_place]
    stored = TensorStorageMetadata(TensorProperties(), torch.Size(node["shape"]), places)
    plan = create_read_items_for_chunk_list("tensor", stored, [wanted]) if wanted.sizes.numel() else []
    sources = list(by_place.values())
    parts = [(item, decoder.decode(sources[item.storage_index.index or 0])) for item in plan]
    if sum(item.lengths.numel() for item in plan) != wanted.sizes.numel() or _overlap(plan):
        raise ReproError(f"The chunks of {node['whole']} do not make up the tensor. Use another checkpoint.")
    like = parts[0][1] if parts else decoder.decode(node["chunk"]["tensor"])
    result: torch.Tensor = like.new_zeros(wanted.sizes)
    for item, source in parts:
        _window(result, item.dest_offsets, item.lengths).copy_(_window(source, item.storage_offsets, item.lengths))
    return result


def _overlap(plan: Sequence[ReadItem]) -> bool:
    """Whether any chunks overlap.

    They should form a grid, so that along each axis two of them are the same or apart.
    """
    for axis in range(len(plan[0].lengths) if plan else 0):
        spans = sorted({(item.dest_offsets[axis], item.lengths[axis]) for item in plan})
        if any(start + length > following for (start, length), (following, _) in zip(spans, spans[1:])):
            return True
    return False


def _window(tensor: torch.Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    for axis, (offset, length) in enumerate(zip(offsets, lengths)):
        tensor = tensor.narrow(axis, offset, length)
    return tensor


def start_generator(mesh: DeviceMesh) -> None:
    """Set up DTensor's tracker of random state now.

    Otherwise, on an accelerator, a process's first random op on a DTensor would copy rank 0's generator to all ranks.
    After a resume that would happen at another step.
    """
    if mesh.device_type != "cpu" and mesh.get_coordinate() is not None:
        with isolate_rng():
            private.seed_dtensor_generator(mesh)
