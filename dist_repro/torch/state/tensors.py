"""torch values in a checkpoint."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from dist_repro.checkpoint import layouts
from dist_repro.checkpoint.blobs import PIECE, describe
from dist_repro.checkpoint.encoding import Decoder, Encoder, Node, chunks_of
from dist_repro.checkpoint.packing import Rows
from dist_repro.errors import ReproError
from dist_repro.frameworks import is_instance
from dist_repro.process.memory import Data, view_of
from dist_repro.torch import checksums, devices, private


def raw_bytes(tensor: torch.Tensor) -> Data:
    if tensor.numel() == 0:
        return b""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return view_of(flat, flat.data_ptr(), flat.nbytes)  # `numpy()` would forbid any later resizing of the tensor


def _copy_to(tensor: torch.Tensor, place: memoryview) -> None:
    target = torch.frombuffer(place, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)
    target.copy_(tensor)


def _add(stored: torch.Tensor, encoder: Encoder, memory: Hashable) -> str:
    dtype, shape, read = _name(stored.dtype), list(stored.shape), lambda: raw_bytes(stored)
    if not (encoder.leaves_on_device and devices.is_gpu(stored) and stored.numel()):
        add = encoder.add_large if stored.is_cpu and stored.nbytes > PIECE else encoder.add
        return add(dtype, shape, read, memory)
    blob = describe(dtype, shape, stored.nbytes, read)._replace(copy_to=lambda place: _copy_to(stored, place))
    return encoder.add_on_device(blob, lambda: checksums.signature(stored), memory)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ReproError(f"torch {torch.__version__} has no dtype {name!r}. Use the torch that saved it.")
    return dtype


def is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def placed_like(value: Any, target: Any) -> Any:
    """This rank's part of a whole tensor, if the target is sharded and has its shape. Nothing is sent."""
    if not is_sharded(target) or type(value) is not torch.Tensor or value.shape != target.shape:
        return value
    from dist_repro.torch.state import dtensor

    return dtensor.cut(value, target)


def _stacked(rows: list[torch.Tensor], encoder: Encoder) -> Node:
    first, shape = rows[0], [len(rows), *rows[0].shape]
    encoder.devices[first.device.type] = first.device
    data = encoder.add(_name(first.dtype), shape, lambda: raw_bytes(torch.stack(rows)))
    form = {"dtype": _name(first.dtype), "shape": shape, "order": list(range(len(shape))), "device": first.device.type}
    return {"$": "torch.Tensor", **form, "layout": layouts.of_stacked(first), "data": data}


def encode(value: Any, encoder: Encoder, path: str) -> Node | None:
    if type(value) is Rows:
        return {"$": "rows", "chunks": [_stacked(chunk, encoder) for chunk in chunks_of(value)]}
    if is_sharded(value) and not isinstance(value, torch.nn.Parameter):
        from dist_repro.torch.state import dtensor

        return dtensor.encode(value, encoder, path)
    if isinstance(value, torch.dtype):
        return {"$": "torch.dtype", "name": _name(value)}
    if isinstance(value, torch.device):
        return {"$": "torch.device", "name": str(value)}
    if isinstance(value, torch.Size):
        return {"$": "torch.Size", "shape": list(value)}
    if type(value) is torch.Tensor and value.is_sparse and not value.requires_grad:
        parts = encoder.encode(list(private.sparse_parts(value)), path)
        return {"$": "torch.sparse", "shape": list(value.shape), "coalesced": value.is_coalesced(), "parts": parts}
    # A Parameter is left out: a copy of it would be unknown to its optimizer.
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return None
    if value.is_meta or value.is_quantized or value.is_nested or (value.requires_grad and value.is_leaf):
        return None
    order = list(range(value.ndim)) if value.is_contiguous() else layouts.memory_order(value.stride())
    stored = value.detach().permute(order)
    memory = value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
    encoder.devices[value.device.type] = value.device
    return {
        "$": "torch.Tensor",
        "dtype": _name(value.dtype),
        "shape": list(value.shape),
        "order": order,
        "layout": layouts.of(value.shape, order, value.stride(), layouts.offset_of(value), value.element_size()),
        "device": value.device.type,
        "data": _add(stored, encoder, memory),
    }


def decode(node: Node, decoder: Decoder) -> torch.Tensor | torch.dtype | torch.device | torch.Size:
    if node["$"] == "torch.dtype":
        return _dtype_named(node["name"])
    if node["$"] == "torch.device":
        return torch.device(node["name"])
    if node["$"] == "torch.Size":
        return torch.Size(node["shape"])
    if node["$"] == "torch.sparse":
        indices, values = decoder.decode(node["parts"])
        sparse = torch.sparse_coo_tensor(indices, values, node["shape"], check_invariants=True)
        return private.mark_coalesced(sparse, node["coalesced"])
    if node["$"] == "torch.DTensor":
        from dist_repro.torch.state import dtensor

        return dtensor.decode(node, decoder, _dtype_named(node["chunk"]["tensor"]["dtype"]))
    dtype, data = _dtype_named(node["dtype"]), decoder.own(node)
    flat = torch.from_numpy(data).view(dtype) if data.size else torch.zeros(0, dtype=dtype, device="cpu")
    if data.size <= PIECE:
        flat = flat.clone()  # torch can resize only memory of its own
    tensor = flat.view([node["shape"][axis] for axis in node["order"]]).permute(layouts.inverse(node["order"]))
    device = node["device"]
    if decoder.to_device and device != "cpu" and getattr(torch, torch.device(device).type).is_available():
        tensor = tensor.to(decoder.devices.get(device, device))
    return laid_out(tensor, node["layout"]) if decoder.builds and node.get("layout") else tensor


def laid_out(tensor: torch.Tensor, layout: list[int]) -> torch.Tensor:
    length, start = layouts.span(tensor.shape, layout)
    view = tensor.new_empty(length).as_strided(tensor.shape, layout[:-1], start)
    view[layouts.distinct(layout)] = tensor[layouts.distinct(layout)]
    return view.detach()
