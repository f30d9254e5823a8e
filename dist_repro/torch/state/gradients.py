"""Tells the gradients that a later step may still use from those that an optimizer is done with."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Optional

import torch

from dist_repro.process.callbacks import weakly
from dist_repro.process.steps import Observer, Step
from dist_repro.torch import private
from dist_repro.torch.state.tensors import placed_like

#: By their parameter's index. See `Updates.capture` for None.
SavedGradients = dict[int, Optional[torch.Tensor]]


class _AtUpdate(NamedTuple):
    gradient: weakref.ref[torch.Tensor]
    version: int
    #: Whether the script may never drop it, since the update before had no other tensor.
    kept: bool
    #: A count of steps. A CUDA graph writes a gradient without changing its version.
    step: int = -1


_all_updates: weakref.WeakSet[Updates] = weakref.WeakSet()


def comes_back(parameter: torch.Tensor) -> bool:
    """Whether a checkpoint holds the values of a parameter's gradient, so that others may share them."""
    gradient = parameter.grad
    return type(gradient) is torch.Tensor and not any(one.is_spent(parameter, gradient) for one in _all_updates)


class Updates(Observer):
    """Remembers each gradient as an optimizer last saw it."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer] = ()) -> None:
        self._seen: dict[int, _AtUpdate] = {}
        self._updated, self._steps = False, 0
        #: With several optimizers, one's backward pass may add to the gradients that another is done with.
        self._are_several, self._added_to = len(optimizers) > 1, set[int]()
        for optimizer in optimizers:
            hook = optimizer.register_step_post_hook(weakly(self._on_update))
            weakref.finalize(self, hook.remove)
        _all_updates.add(self)

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._updated, seen, version, step = True, self._seen, private.version, self._steps
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    before = seen.get(id(parameter))
                    kept = before is None or before.gradient() is gradient
                    # Optimizers that wrap each other see the same gradient twice.
                    if before is None or not kept or (before.version, before.step) != (version(gradient), step):
                        seen[id(parameter)] = _AtUpdate(weakref.ref(gradient), version(gradient), kept, step)
        for key, last in seen.items() if self._are_several else ():
            if (gradient := last.gradient()) is not None and version(gradient) != last.version:
                self._added_to.add(key)

    def before_step(self, step: Step) -> None:
        self._updated, self._steps = False, self._steps + 1

    def after_step(self, step: Step) -> None:
        if self._updated:
            step.work.add("update")

    def _unchanged(self, parameter: torch.Tensor, gradient: torch.Tensor) -> _AtUpdate | None:
        """Return the record of the parameter's last update, if the gradient is still as it was then."""
        seen = self._seen.get(id(parameter))
        same = seen is not None and seen.gradient() is gradient and seen.version == private.version(gradient)
        return seen if same else None

    def is_spent(self, parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
        seen = self._unchanged(parameter, gradient)
        return seen is not None and not seen.kept and id(parameter) not in self._added_to

    def accumulating(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether a backward pass has left gradients that no optimizer has seen."""
        for parameter in parameters:
            if (gradient := parameter.grad) is None or self._unchanged(parameter, gradient):
                continue
            if type(gradient) is not torch.Tensor or gradient.is_sparse or gradient.any():
                return True
        return False

    def capture(self, parameters: Iterable[torch.Tensor]) -> SavedGradients:
        """The gradients to save, by their parameter's index.

        One that an optimizer is done with is saved as None, and comes back as zeros. It must come back at all because,
        after `zero_grad(set_to_none=False)`, an optimizer updates an idle parameter only if it has a gradient.
        """
        found: SavedGradients = {}
        for index, parameter in enumerate(parameters):
            if (gradient := parameter.grad) is not None and not self.is_spent(parameter, gradient):
                found[index] = gradient.detach()
            elif gradient is not None and not gradient.is_sparse:
                found[index] = None
        return found

    def restore(self, parameters: Iterable[torch.Tensor], gradients: SavedGradients) -> None:
        for index, parameter in enumerate(parameters):
            saved = gradients.get(index)
            if saved is not None and saved.is_sparse:
                parameter.grad = saved.to(parameter.device)
            elif index not in gradients:
                parameter.grad = None
            elif parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad.detach().zero_()  # in place, since a CUDA graph may have captured it
            if (gradient := parameter.grad) is not None:
                if saved is not None and not saved.is_sparse:
                    gradient.detach().copy_(placed_like(saved, gradient))
                self._seen[id(parameter)] = _AtUpdate(
                    weakref.ref(gradient), private.version(gradient), saved is not None
                )
