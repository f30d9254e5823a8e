"""torch values in a checkpoint: the `checkpoint.encoding.Codec` role."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from dist_repro.checkpoint.encoding import Decoder, Encoder, Node, inverse, memory_order
from dist_repro.cluster.transport import Data
from dist_repro.errors import ReproError


def raw_bytes(tensor: torch.Tensor) -> Data:
    if tensor.numel() == 0:
        return b""
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    # A single element counts as contiguous whatever its stride, but then cannot be viewed as bytes.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ReproError(f"torch {torch.__version__} has no dtype {name!r}. Use the torch that saved it.")
    return dtype


def encode(value: Any, encoder: Encoder) -> Node | None:
    if isinstance(value, torch.dtype):
        return {"$": "torch.dtype", "name": _name(value)}
    if isinstance(value, torch.device):
        return {"$": "torch.device", "name": str(value)}
    if isinstance(value, torch.Size):
        return {"$": "torch.Size", "shape": list(value)}
    # A Parameter is left out: a copy of it would be unknown to its optimizer.
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return None
    if value.is_meta or value.is_quantized or value.is_nested or (value.requires_grad and value.is_leaf):
        return None
    order = list(range(value.ndim)) if value.is_contiguous() else memory_order(value.stride())
    stored = value.detach().permute(order)
    return {
        "$": "torch.Tensor",
        "dtype": _name(value.dtype),
        "shape": list(value.shape),
        "order": order,
        "device": value.device.type,
        "data": encoder.add(_name(value.dtype), list(stored.shape), lambda: raw_bytes(stored)),
    }


def decode(node: Node, decoder: Decoder) -> Any:
    if node["$"] == "torch.dtype":
        return _dtype(node["name"])
    if node["$"] == "torch.device":
        return torch.device(node["name"])
    if node["$"] == "torch.Size":
        return torch.Size(node["shape"])
    dtype, data = _dtype(node["dtype"]), np.frombuffer(decoder.data(node), np.uint8)
    flat = torch.from_numpy(data.copy()).view(dtype) if data.size else torch.zeros(0, dtype=dtype, device="cpu")
    # The clone has torch's own alignment, on which some BLAS kernels' rounding depends.
    tensor = flat.clone().view([node["shape"][axis] for axis in node["order"]]).permute(inverse(node["order"]))
    device = node["device"]
    if decoder.to_device and device != "cpu" and getattr(torch, torch.device(device).type).is_available():
        return tensor.to(device)
    return tensor
