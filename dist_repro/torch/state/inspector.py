"""Shows `state.attributes` where torch's objects keep what training may change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.utils.data import Dataset, Sampler

from dist_repro import objects
from dist_repro.errors import ReproError
from dist_repro.state.attributes import plain_slots
from dist_repro.state.inspection import Slot
from dist_repro.torch import private
from dist_repro.torch.wrappers import bare

#: In old releases of torch the second is no subclass of the first.
SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)


def is_tensor(value: object) -> bool:
    return type(value) is torch.Tensor and not (value.requires_grad and value.is_leaf)


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def version(array: Any) -> tuple[int, int] | None:
    is_counted = type(array) is torch.Tensor and not array.is_inference() and array.layout is torch.strided
    return (id(array), private.version(array)) if is_counted else None


def with_gradient(tensor: torch.Tensor, lost: str | None) -> torch.Tensor:
    if lost is None:
        return tensor.requires_grad_()

    def refuse(gradient: torch.Tensor) -> None:
        raise ReproError(
            f"A backward pass goes through {lost}, which was computed before the save. A checkpoint holds no graph, so "
            "this resume is not exact. Mark the steps before the backward pass with run.step(save=False)."
        )

    result = tensor.requires_grad_().clone()
    result.register_hook(refuse)
    return result


def is_part(value: object) -> bool:
    return isinstance(value, (Dataset, Sampler)) or saves_itself(value)


def saves_itself(value: object) -> bool:
    return isinstance(value, (torch.optim.Optimizer, *SCHEDULERS))


def slots(owner: object) -> Iterable[tuple[str, Slot]] | None:
    if isinstance(owner, torch.nn.Module):
        return _of_module(bare(owner))
    if isinstance(owner, torch.optim.Optimizer):
        machinery = {"state", "param_groups", "defaults", "step", *filter(private.is_optimizer_machinery, vars(owner))}
        return plain_slots(owner, machinery)
    return None


def _of_module(module: torch.nn.Module) -> Iterator[tuple[str, Slot]]:
    """A module's attributes. Their paths are those of the bare model, so that they hold with or without wrappers."""
    exempt = objects.exempt_names(type(module), vars(module))
    yield ".training", Slot(module, "training", module.training, managed=True)
    if not private.is_wrapper_module(module):
        yield from plain_slots(module, private.module_machinery())
        saved = private.persistent_buffers(module)
        for name, buffer in private.buffer_table(module).items():
            if name not in saved and name not in exempt:
                yield f".{name}", Slot(module, name, buffer, managed=True)
    for name, parameter in private.own_parameters(module).items():
        if parameter is not None:
            yield f".{name}.requires_grad", Slot(parameter, "requires_grad", parameter.requires_grad, managed=True)
    for name, child in private.submodules(module).items():
        if child is not None:
            yield f".{name}", Slot(module, name, child, managed=True)


def weights(owner: object) -> Iterator[tuple[str, Slot]]:
    if isinstance(owner, torch.nn.Module):
        module = bare(owner)
        for name, parameter in private.own_parameters(module).items():
            if type(parameter) is torch.nn.Parameter:
                yield f".{name}.data", Slot(parameter, "data", parameter.data, managed=True)
        for name in private.persistent_buffers(module):
            yield f".{name}", Slot(module, name, private.buffer_table(module)[name], managed=True)
