"""Shows `state.heap` where torch's objects keep what training may change."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from dist_repro import objects
from dist_repro.checkpoint import classes, tensor_fields
from dist_repro.errors import ReproError
from dist_repro.state import recipes, writing_back
from dist_repro.state.inspection import Hooks
from dist_repro.torch import private
from dist_repro.torch.state import gradients
from dist_repro.torch.state.private import hook_tables, scripted_attributes
from dist_repro.torch.state.tensors import laid_out
from dist_repro.torch.wrappers import bare, wrappers_with_attributes

#: In old releases of torch the second is no subclass of the first.
SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
_HOOKS = "<hooks>"
#: The packages whose hooks are the launch's, as those of FSDP or of a profiler are, and the parts of them that are not.
_DRIVING, _SHAPING = objects.MACHINERY | classes.REPORTING, ("torch.ao.", "torch.nn.", "transformers.")


def is_tensor(value: object) -> bool:
    return type(value) is torch.Tensor and not (value.requires_grad and value.is_leaf)


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def version(array: Any) -> tuple[int, int] | None:
    is_counted = type(array) is torch.Tensor and not array.is_inference() and array.layout is torch.strided
    return (id(array), private.version(array)) if is_counted else None


def synchronize() -> None:
    if torch.cuda.is_initialized():
        for device in filter(private.has_cuda_context, range(torch.cuda.device_count())):
            torch.cuda.synchronize(device)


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


def recipe(value: Any) -> object:
    if issubclass(type(value), DataLoader):
        sampler, batches = value.sampler, value.batch_sampler
        options = [getattr(batches, name, None) for name in ("batch_size", "drop_last")]
        choice = [objects.attributes_of(sampler).get(name) for name in ("indices", "weights")]
        code = list(map(classes.code_name, (sampler, batches, value.collate_fn, value.dataset)))
        return options, choice, code, recipes.of_dataset(value.dataset)
    if issubclass(type(value), torch.autocast):
        return private.autocast_options(value)
    return recipes.of_dataset(value) if issubclass(type(value), Dataset) else None


def is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def is_layer_with_weights(owner: Any, value: object) -> bool:
    is_layer = is_module(owner) and any(value is child for child in map(bare, owner.children()))
    return is_layer and bool(value.state_dict())  # type: ignore[attr-defined]


def _shapes_training(hook: object) -> bool:
    module = classes.code_name(hook)[0]
    return objects.package_of(module) not in _DRIVING or module == "torch" or module.startswith(_SHAPING)


def hooks(owner: object, prefix: str = "") -> dict[str, object]:
    found = [hook for table in hook_tables(owner) for hook in table.values() if _shapes_training(hook)]
    return {prefix + _HOOKS: Hooks(found)} if found else {}


class OnWrapper:
    """Has the attributes of a wrapper, which everywhere else stands for the model inside it."""

    __module__ = "__main__"  # only the user's objects are followed
    __slots__ = ("__dict__", "__weakref__", "wrapper")

    def __init__(self, wrapper: torch.nn.Module) -> None:
        self.wrapper, self.__dict__ = wrapper, vars(wrapper)


def _own_attributes(module: torch.nn.Module) -> dict[str, object]:
    own, machinery = objects.followed_attributes(module), private.wrapper_machinery(type(module))
    return {name: own[name] for name in own if name not in machinery}


def _on_wrappers(module: torch.nn.Module) -> dict[str, object]:
    return {name: value for one in wrappers_with_attributes(module) for name, value in _own_attributes(one).items()}


def fields(owner: object, *, with_weights: bool) -> dict[str, object] | None:
    if isinstance(owner, OnWrapper):
        return _own_attributes(owner.wrapper) | {"_buffers": private.buffer_table(owner.wrapper)}
    if isinstance(owner, torch.nn.Module):
        if not private.is_initialized(owner):
            return {}
        return _of_module(bare(owner), with_weights=with_weights) | _on_wrappers(owner)
    if isinstance(owner, torch.optim.Optimizer):
        found, machinery = objects.followed_attributes(owner), ("state", "param_groups", "defaults", "step")
        own = [name for name in found if name not in (*machinery, "add_param_group")]
        return {name: found[name] for name in own if not private.is_optimizer_machinery(name)} | hooks(owner)
    return None


def _of_module(module: torch.nn.Module, *, with_weights: bool) -> dict[str, object]:
    """A module's attributes. Their paths are those of the bare model, so that they hold with or without wrappers."""
    found: dict[str, object] = {"training": module.training}
    buffers, parameters = dict(private.buffer_table(module).items()), dict(private.own_parameters(module).items())
    children = dict(private.submodules(module).items())
    if isinstance(module, torch.jit.ScriptModule):
        own = scripted_attributes(module)
        found |= {name: own[name] for name in own if name not in {*buffers, *parameters, *children}}
    else:
        found |= _own_attributes(module)
        exempt = {*private.persistent_buffers(module)}, objects.exempt_names(type(module), vars(module))
        found |= {name: buffers[name] for name in buffers if not any(name in names for names in exempt)}
    for name, parameter in parameters.items():
        if parameter is not None:
            found |= {f"{name}.requires_grad": parameter.requires_grad, **hooks(parameter, f"{name}.")}
            cls = type(parameter)
            added = vars(parameter) if cls is torch.nn.Parameter or classes.is_users(cls) else {}
            found |= {f"{name}.{key}": added[key] for key in added if not key.startswith("_")}
    found |= {name: bare(child) for name, child in children.items() if child is not None}
    return found | hooks(module) | (dict(weights(module)) if with_weights else {})


def optimizer_parts(owner: object) -> Iterator[tuple[object, str, object]]:
    if isinstance(owner, torch.optim.Optimizer):
        yield from ((None, "group", group) for group in owner.param_groups)
        for parameter, state in owner.state.items():
            items = state.items() if type(state) is dict else ()
            yield from ((parameter, key, moment) for key, moment in items if is_array(moment))
        parameters = (parameter for group in owner.param_groups for parameter in group["params"])
        yield from ((one, "<gradient>", one.grad) for one in parameters if gradients.comes_back(one))


def weights(owner: object) -> Iterator[tuple[str, object]]:
    if isinstance(owner, torch.nn.Module):
        yield from ((name, value) for name, value in private.own_parameters(owner).items() if value is not None)
        yield from private.persistent_buffers(owner).items()


def _set_built_in(tensor: torch.Tensor, name: str, value: Any) -> None:
    if name == "requires_grad":
        tensor.requires_grad = bool(value)
    elif name == "grad":
        tensor.grad = value
    elif value != tensor.stride():
        tensor.data = laid_out(tensor.detach(), [*value, 0]) if value else tensor.detach().contiguous()


def _is_registered(module: torch.nn.Module, name: str, value: object) -> bool:
    """Whether only the module's own code can set this attribute."""
    tables = private.buffer_table(module), private.submodules(module), private.own_parameters(module)
    return isinstance(module, torch.jit.ScriptModule) or is_module(value) or any(name in one for one in tables)


def assign(owner: Any, name: str, value: Any) -> bool:
    if is_module(owner):
        outermost_first = reversed(wrappers_with_attributes(owner))
        owner = next((one for one in outermost_first if name in _own_attributes(one)), bare(owner))
    parameter, _, name = name.rpartition(".")
    if parameter:
        owner = getattr(owner, parameter)
    if name == _HOOKS:  # hooks are only ever taken off
        for table in hook_tables(owner):
            for key, hook in list(table.items()):
                if _shapes_training(hook) and (value is ... or not any(hook is kept for kept in value)):
                    del table[key]
        return True
    if is_array(owner) and name in tensor_fields.BUILT_IN:
        _set_built_in(owner, name, None if value is ... else value)
        return True
    if not is_module(owner) and (not is_array(owner) or (value is ... and name not in vars(owner))):
        return False
    if is_module(owner) and not _is_registered(owner, name, value):
        writing_back.set_plain_field(owner, name, value)
    elif value is ...:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
    return True
