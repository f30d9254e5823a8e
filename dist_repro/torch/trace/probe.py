"""Watches torch's gradients and module outputs.

On a GPU, gradients under 4 MiB are fingerprinted together whenever 16 MiB of them have gathered, so 300 small ones add
at most 40 torch calls to a step. Any other gradient adds 4 calls: a larger one, one that is a view of DDP's bucket, and
each one under FSDP2, Horovod or `static_graph`.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dist_repro.job import current, started
from dist_repro.torch import checksums, devices, hooks, private
from dist_repro.torch.private import backward_id, base
from dist_repro.torch.state import third_party
from dist_repro.torch.trace.tensor_fingerprints import Group, is_plain, of_gradients, part, readable
from dist_repro.torch.virtual import trainable
from dist_repro.torch.wrappers import bare, ddp_in, is_compiled, plain_name
from dist_repro.trace import fingerprints
from dist_repro.trace.fingerprints import Fingerprint, Part
from dist_repro.trace.recorder import Recorder

#: On the host, a gradient of so many bytes is best read at once, while it is still in the cache.
_LARGE = 64 << 10

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", bool)
#: Only Dynamo traces a parameter's hook, and this is much quicker to ask.
_is_traced: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", bool)


class _Gradients:
    """Fingerprints the gradients of a backward pass, before anything reduces them.

    A hook runs for every parameter in every step, amid work that has emptied the processor's caches. So where it can,
    it only notes the gradient, and all are fingerprinted together as the pass ends. On a GPU they wait only until they
    fill a buffer, since torch may free each gradient as soon as it has been used.

    Its hooks keep it alive, so it refers to no model, and to a recorder only during a step.
    """

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        #: The gradients that are read as a backward pass ends, and the passes that will see to it.
        self._on_host, self._passes = dict[int, torch.Tensor](), set[int]()
        self._collecting: int | None = None
        #: By device and stream, because before the pass ends only a gradient's own stream may read it.
        self._groups: defaultdict[object, Group] = defaultdict(Group)
        self._lock = threading.Lock()  # each GPU has its own thread in a backward pass

    def hook(self, parameter: torch.Tensor, index: int, name: str, *, can_wait: bool) -> Callable[[torch.Tensor], None]:
        """`can_wait` says that nothing changes this parameter's gradient before the backward pass ends."""

        def at_once(parameter: torch.Tensor) -> None:
            if _is_traced() or (recorder := self.recorder) is None or (gradient := parameter.grad) is None:
                return
            waits = can_wait and devices.is_gpu(gradient) and self._expect_end_of_backward()
            # A view may lie in a bucket that is about to be reduced in place.
            if waits and is_plain(gradient) and base(gradient) is None and gradient.nbytes < checksums.LARGE:
                found: Part | None = self._add_to_group(gradient)
            else:
                found = part(gradient)
            if found is not None:
                recorder.add_gradients({index: found})
                if recorder.detailed:
                    recorder.add("backward", name, Fingerprint([found]))

        def later(parameter: torch.Tensor) -> None:
            if _is_traced():
                return
            gradient: Any = parameter.grad
            is_own = type(gradient) is Tensor and base(gradient) is None
            if is_own and (backward_id() == self._collecting or self._start_collecting()):
                self._on_host[index] = gradient
            else:
                at_once(parameter)

        return later if can_wait and _is_small_on_host(parameter) else at_once

    def end(self) -> None:
        if self._passes:
            self._read_waiting()  # of a backward pass that raised
        self.recorder = None

    def _add_to_group(self, gradient: torch.Tensor) -> Part:
        place = gradient.device, devices.current_stream(gradient.device)
        with self._lock:
            if self._groups[place].nbytes + gradient.nbytes > checksums.BUFFER:
                self._groups.pop(place).close()
            return self._groups[place].add(gradient)

    def _start_collecting(self) -> bool:
        """A detailed step records the gradients' order too, so it reads each at once."""
        if self.recorder is None or self.recorder.detailed or not self._expect_end_of_backward():
            return False
        self._collecting = backward_id()
        return True

    def _expect_end_of_backward(self) -> bool:
        """DDP puts the means in place as the innermost pass ends, in a callback that it queues later than this."""
        if (backward := backward_id()) != -1 and backward not in self._passes:
            self._passes.add(backward)
            private.after_backward(self._read_waiting)
        return backward != -1

    def _read_waiting(self) -> None:
        with self._lock:
            groups, on_host = self._groups, self._on_host
            self._groups, self._on_host, self._passes = defaultdict(Group), {}, set()
            self._collecting = None
        for group in groups.values():
            group.close()
        if on_host and (recorder := self.recorder) is not None:
            recorder.add_gradients(dict(zip(on_host, of_gradients(on_host.values()))))


def _is_small_on_host(parameter: torch.Tensor) -> bool:
    values = parameter.detach()
    on_host = values.is_cpu and not devices.is_gpu(values)
    return on_host and is_plain(values) and values.is_floating_point() and values.nbytes < _LARGE


class _Probe:
    """A parameter's own hook runs before DDP, Horovod or virtual ranks reduce its gradient."""

    def __init__(self, models: Mapping[str, torch.nn.Module], loose: Mapping[str, torch.Tensor]) -> None:
        self._models = models
        named: dict[torch.Tensor, str] = {
            p: f"{n}.{plain_name(key)}" for n, model in models.items() for key, p in bare(model).named_parameters()
        }
        self._unhooked = {**named, **{tensor: name for name, tensor in loose.items()}}
        self._lasting: list[RemovableHandle] = []
        self._for_this_step: list[RemovableHandle] = []
        self._gradients = _Gradients()
        weakref.finalize(self, hooks.remove, self._lasting)

    def begin(self, recorder: Recorder) -> None:
        self._gradients.recorder = recorder
        if self._unhooked:
            self._hook_parameters()
        if recorder.detailed:
            for name, module in self._modules():
                self._for_this_step.append(module.register_forward_hook(_Hook(self._on_output, name)))

    def end(self) -> None:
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

    def _hook_whole_parameters(
        self, waiting: dict[int, tuple[int, str]], unit: torch.nn.Module, inputs: object
    ) -> None:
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

    def _on_output(self, name: str, module: torch.nn.Module, inputs: object, output: object) -> None:
        if (recorder := self._gradients.recorder) is not None:
            recorder.add("outputs", name, fingerprints.of(output))
            for tensor in output if isinstance(output, (list, tuple)) else [output]:
                if type(tensor) is torch.Tensor and tensor.grad_fn is not None and readable(tensor) is not None:
                    tensor.register_hook(_Hook(self._on_output_gradient, name))

    def _on_output_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if (recorder := self._gradients.recorder) is not None:
            recorder.add("backward", f"the output of {name}", fingerprints.of(gradient))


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

    def __init__(self, method: Callable[..., None] | None = None, *arguments: object) -> None:
        self._method = method and weakref.WeakMethod(method)
        self._arguments = arguments

    def __call__(self, *arguments: object) -> None:
        if not is_compiling() and self._method and (method := self._method()):
            method(*self._arguments, *arguments)

    def __reduce__(self) -> tuple[type[_Hook], tuple[()]]:
        return _Hook, ()


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def probe(targets: Mapping[str, object]) -> _Probe | None:
    models = {name: target for name, target in targets.items() if isinstance(target, torch.nn.Module)}
    # DeepSpeed may be reducing a gradient by the time that our hook sees it.
    models = {name: model for name, model in models.items() if not third_party.is_of_deepspeed(model)}
    loose = {name: one for name, one in targets.items() if isinstance(one, torch.Tensor) and _is_parameter(one)}
    return _Probe(models, loose) if models or loose else None
