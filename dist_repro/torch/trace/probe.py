"""Watches torch's gradients and module outputs."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Callable

import torch

from dist_repro.job import current, started
from dist_repro.torch import hooks, private
from dist_repro.torch.state import third_party
from dist_repro.torch.trace.gradients import Gradients, is_compiling
from dist_repro.torch.trace.tensor_fingerprints import readable
from dist_repro.torch.virtual import trainable
from dist_repro.torch.wrappers import bare, ddp_in, is_compiled, plain_name
from dist_repro.trace import fingerprints
from dist_repro.trace.recorder import Recorder


class _Probe:
    """A parameter's own hook runs before DDP, Horovod or virtual ranks reduce its gradient."""

    def __init__(self, models: Mapping[str, torch.nn.Module], loose: Mapping[str, torch.Tensor]) -> None:
        self._models = models
        named: dict[torch.Tensor, str] = {
            p: f"{n}.{plain_name(key)}" for n, model in models.items() for key, p in bare(model).named_parameters()
        }
        self._unhooked = {**named, **{tensor: name for name, tensor in loose.items()}}
        self._recorder: Recorder | None = None
        self._lasting: list[Any] = []
        self._for_this_step: list[Any] = []
        self._gradients = Gradients()
        weakref.finalize(self, hooks.remove, self._lasting)

    def begin(self, recorder: Recorder) -> None:
        self._recorder = self._gradients.recorder = recorder
        if self._unhooked:
            self._hook_parameters()
        if recorder.detailed:
            for name, module in self._modules():
                self._for_this_step.append(module.register_forward_hook(_Hook(self._on_output, name)))

    def end(self) -> None:
        self._recorder = None
        self._gradients.end()
        hooks.remove(self._for_this_step)

    def _hook_parameters(self) -> None:
        """Frozen ones too: one that thaws inside a step must count there, in a resumed run as in an unbroken one."""
        can_wait = _left_alone_in_backward(self._models, self._unhooked)
        places = {id(parameter): (index, name) for index, (parameter, name) in enumerate(self._unhooked.items())}
        # Under virtual ranks only a turn's own gradient is the same on any mesh. FSDP holds it on a whole parameter.
        units = [unit for model in self._models.values() if _is_virtual(model) for unit in private.fsdp_units(model)]
        for unit in units:
            waiting = {id(one): places.pop(id(one)) for one, _ in private.fsdp_parameters(unit) if id(one) in places}
            self._lasting.append(unit.register_forward_pre_hook(_Hook(self._hook_whole_parameters, waiting)))
        for parameter in (parameter for parameter in self._unhooked if id(parameter) in places):
            index, name = places[id(parameter)]
            trains = parameter.requires_grad
            with suppress(RuntimeError):  # one that can never have a gradient, such as an integer tensor
                parameter.requires_grad_()
                hook = self._gradients.hook(parameter, index, name, can_wait=parameter in can_wait)
                self._lasting.append(parameter.register_post_accumulate_grad_hook(hook))
            parameter.requires_grad_(trains)
        self._unhooked = {}

    def _hook_whole_parameters(self, waiting: dict[int, tuple[int, str]], unit: Any, inputs: Any) -> None:
        for sharded, whole in private.fsdp_parameters(unit) if waiting else ():
            if whole is not None and whole.requires_grad and id(sharded) in waiting:
                hook = self._gradients.hook(whole, *waiting.pop(id(sharded)), can_wait=False)
                self._lasting.append(whole.register_post_accumulate_grad_hook(hook))

    def _modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """Hooks would change what torch.compile makes of a model, and with it the bits."""
        for name, model in self._models.items():
            if is_compiled(model):
                continue
            for key, module in bare(model).named_modules(prefix=name):
                if not isinstance(module, torch.jit.ScriptModule):
                    kind = type(module).__name__
                    yield f"{key} ({kind.removeprefix('FSDP') if _is_virtual(model) else kind})", module

    def _on_output(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if self._recorder is not None:
            self._recorder.add("outputs", name, fingerprints.of(output))
            for tensor in output if isinstance(output, (list, tuple)) else [output]:
                if type(tensor) is torch.Tensor and tensor.grad_fn is not None and readable(tensor) is not None:
                    tensor.register_hook(_Hook(self._on_output_gradient, name))

    def _on_output_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if self._recorder is not None:
            self._recorder.add("backward", f"the output of {name}", fingerprints.of(gradient))


def _is_virtual(model: torch.nn.Module) -> bool:
    return bare(model) in trainable.counts


def _left_alone_in_backward(
    models: Mapping[str, torch.nn.Module], parameters: Iterable[torch.Tensor]
) -> set[torch.Tensor]:
    """Those whose gradient stays local until the backward pass ends. Horovod, for one, reduces it in place earlier."""
    if not started():  # a watched script, whose ranks we do not know
        return set()
    if current().world_size == 1:
        return set(parameters)
    owners: list[torch.nn.Module] = [ddp for model in models.values() for ddp in ddp_in(model) if not ddp.static_graph]
    owners += [model for model in models.values() if _is_virtual(model)]
    return {parameter for owner in owners for parameter in owner.parameters()}


class _Hook:
    """It keeps no probe alive, and does nothing in a copy of the model or inside a function that is being compiled."""

    def __init__(self, method: Callable[..., None] | None = None, *arguments: Any) -> None:
        self._method = method and weakref.WeakMethod(method)
        self._arguments = arguments

    def __call__(self, *arguments: Any) -> None:
        if not is_compiling() and self._method and (method := self._method()):
            method(*self._arguments, *arguments)

    def __reduce__(self) -> Any:
        return _Hook, ()


def _is_parameter(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or (torch.is_tensor(value) and value.is_leaf and value.requires_grad)


def probe(targets: Mapping[str, Any]) -> _Probe | None:
    models = {name: target for name, target in targets.items() if isinstance(target, torch.nn.Module)}
    # DeepSpeed may be reducing a gradient by the time that our hook sees it.
    models = {name: model for name, model in models.items() if not third_party.is_of_deepspeed(model)}
    loose = {name: target for name, target in targets.items() if _is_parameter(target)}
    return _Probe(models, loose) if models or loose else None
