"""The negative log likelihood of images, and the backward pass of CTC."""

from __future__ import annotations

import torch
from torch import Tensor

from dist_repro.torch import private

#: torch's numbers for a loss's reduction. The third is the sum.
_NONE, _MEAN = 0, 1


def nll_loss2d_forward(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Return the loss and the sum of the weights. torch's backward pass is deterministic already."""
    _check(scores, target, weight)
    dtype = torch.promote_types(scores.dtype, torch.float32)
    ignored = target.long() == ignore_index
    classes = target.long().masked_fill(ignored, 0)
    weights = (~ignored).to(dtype) if weight is None else weight.flatten()[classes].to(dtype).masked_fill_(ignored, 0)
    # An ignored pixel may have a score of minus infinity, which a weight of 0 would not remove.
    losses = (-scores.gather(1, classes[:, None])[:, 0] * weights).masked_fill_(ignored, 0).contiguous()
    if reduction == _NONE:
        return losses.to(scores.dtype), scores.new_zeros(())
    loss, total = losses.sum(), weights.contiguous().sum()
    return (loss / total if reduction == _MEAN else loss).to(scores.dtype), total.to(scores.dtype)


def _check(scores: Tensor, target: Tensor, weight: Tensor | None) -> None:
    """`gather` checks the classes, but it would take a target that is too small."""
    if scores.dim() != 4 or target.shape != (len(scores), *scores.shape[2:]):
        raise RuntimeError(
            f"The loss got scores of shape {list(scores.shape)} and a target of shape {list(target.shape)}. Pass "
            "[batch, classes, height, width] and [batch, height, width]."
        )
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"The loss got a target of {target.dtype}. Pass the classes as torch.int64.")
    if weight is not None and weight.numel() != scores.shape[1]:
        raise RuntimeError(f"The loss got {weight.numel()} weights for {scores.shape[1]} classes. Pass one for each.")


def ctc_loss_backward(gradient: Tensor, *arguments: object) -> Tensor:
    """On the host, whose kernel takes the same tables from the forward pass. Each sample has one thread there."""
    on_host = [one.cpu() if isinstance(one, Tensor) else one for one in (gradient, *arguments)]
    return private.ctc_loss_backward(*on_host).to(gradient.device)
