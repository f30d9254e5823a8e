"""Fingerprints of torch's tensors, gradients and module outputs: the `trace` role."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
import xxhash

from dist_repro import memory
from dist_repro.torch import hooks
from dist_repro.torch.tensors import is_sharded, raw_bytes
from dist_repro.torch.wrappers import bare, is_compiled, plain_name
from dist_repro.trace import marks
from dist_repro.trace.marks import Late, Part
from dist_repro.trace.recorder import Recorder

#: On a device, a tensor's 64-bit words are added up in this many columns. Only a change that cancels in each
#: is missed.
_COLUMNS = 256


class _Parcel:
    """Small integer vectors that leave a device in one copy, which the host does not wait for."""

    def __init__(self) -> None:
        self.vectors: list[torch.Tensor] = []
        self.length = 0
        self.host: torch.Tensor | None = None
        self._event: Any = None

    def send(self) -> None:
        if self.host is None:
            joined = torch.cat(self.vectors)
            self.vectors, self.host = [], joined.to("cpu", non_blocking=True)
            if joined.is_cuda:
                self._event = torch.cuda.current_stream(joined.device).record_event()

    def arrived(self) -> bool:
        self.send()
        return self._event is None or bool(self._event.query())

    def contents(self) -> torch.Tensor:
        self.send()
        if self._event is not None:
            self._event.synchronize()
        assert self.host is not None
        return self.host


_loading: dict[torch.device, _Parcel] = {}


class _FromDevice:
    def __init__(self, vector: torch.Tensor, read: Callable[[torch.Tensor], Any]) -> None:
        parcel = _loading.get(vector.device)
        if parcel is None or parcel.host is not None:
            parcel = _loading[vector.device] = _Parcel()
        self._parcel, self._read = parcel, read
        self._place = slice(parcel.length, parcel.length + len(vector))
        parcel.vectors.append(vector)
        parcel.length += len(vector)

    def ready(self) -> bool:
        return self._parcel.arrived()

    def result(self) -> Any:
        return self._read(self._parcel.contents()[self._place])


def _digest(vector: torch.Tensor) -> bytes:
    return xxhash.xxh3_64_digest(raw_bytes(vector))


def on_device(tensor: torch.Tensor) -> Late:
    """Integer sums wrap around and do not depend on their order, so any kernel gives the same."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = data.view(torch.int64)
    return _FromDevice(words.view(-1, math.gcd(len(words), _COLUMNS)).sum(0), _digest)


def _readable(value: torch.Tensor) -> torch.Tensor | None:
    """The values that this process has. None for a kind of tensor whose memory cannot be read."""
    tensor = value.detach()
    if type(tensor) is not torch.Tensor:
        tensor = tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        if hasattr(tensor, "__tensor_flatten__"):
            return None
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.is_sparse:
        return tensor.coalesce().values()
    unreadable = tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return None if unreadable or torch._C._functorch.is_functorch_wrapped_tensor(tensor) else tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are the bytes at its address on the host."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and tensor.is_contiguous()
        and tensor.numel() > 0
    )


def _capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def part(value: Any) -> Part | None:
    if not isinstance(value, torch.Tensor):
        return None
    if _is_plain(value) and (address := value.data_ptr()):  # the usual case, without eight calls into torch
        return xxhash.xxh3_64_digest(memory.window(address, value.nbytes))
    tensor = _readable(value)
    if tensor is None or not tensor.numel() or _capturing(tensor):
        return b"tensor"
    return on_device(tensor) if tensor.is_cuda else _digest(tensor)


def scalar(value: Any) -> bool | int | float | Late | None:
    tensor = _readable(value) if isinstance(value, torch.Tensor) else None
    if tensor is None or tensor.numel() != 1 or tensor.is_complex() or _capturing(tensor):
        return None
    return late_scalar(tensor) if tensor.is_cuda else tensor.item()


def late_scalar(tensor: torch.Tensor) -> Late:
    dtype = torch.float64 if tensor.is_floating_point() else torch.int64
    return _FromDevice(tensor.reshape(1).to(dtype, copy=True).view(torch.int64), lambda word: word.view(dtype).item())


class _Probe:
    """A parameter's own hook runs before DDP, Horovod or virtual ranks reduce its gradient."""

    def __init__(self, models: Mapping[str, torch.nn.Module], loose: Mapping[str, torch.Tensor]) -> None:
        self._models = models
        named: dict[torch.Tensor, str] = {
            p: f"{n}.{plain_name(key)}" for n, model in models.items() for key, p in bare(model).named_parameters()
        }
        self._unhooked = list(enumerate({**named, **{tensor: name for name, tensor in loose.items()}}.items()))
        self._recorder: Recorder | None = None
        self._lasting: list[Any] = []
        self._for_this_step: list[Any] = []
        weakref.finalize(self, hooks.remove, self._lasting)

    def begin(self, recorder: Recorder) -> None:
        self._recorder = recorder
        if any(parameter.requires_grad for _, (parameter, _) in self._unhooked):
            self._hook_parameters()
        for name, module in self._modules() if recorder.detailed else ():
            self._for_this_step.append(module.register_forward_hook(_Hook(self._on_output, name)))

    def end(self) -> None:
        self._recorder = None
        hooks.remove(self._for_this_step)

    def _hook_parameters(self) -> None:
        """Frozen ones may thaw later."""
        for index, (parameter, name) in self._unhooked:
            if parameter.requires_grad:
                hook = _Hook(self._on_gradient, index, name)
                self._lasting.append(parameter.register_post_accumulate_grad_hook(hook))
        self._unhooked = [item for item in self._unhooked if not item[1][0].requires_grad]

    def _modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """Hooks would change what torch.compile makes of a model, and with it the bits."""
        for name, model in self._models.items():
            for key, module in () if is_compiled(model) else bare(model).named_modules(prefix=name):
                if not isinstance(module, torch.jit.ScriptModule):
                    yield f"{key} ({type(module).__name__})", module

    def _on_gradient(self, index: int, name: str, parameter: torch.Tensor) -> None:
        if self._recorder is not None and (found := part(parameter.grad)) is not None:
            self._recorder.add_gradient(index, name, found)

    def _on_output(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if self._recorder is not None:
            self._recorder.add("outputs", name, marks.mark(output))
            for tensor in output if isinstance(output, (list, tuple)) else [output]:
                if type(tensor) is torch.Tensor and tensor.grad_fn is not None and _readable(tensor) is not None:
                    tensor.register_hook(_Hook(self._on_output_gradient, name))

    def _on_output_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if self._recorder is not None:
            self._recorder.add("backward", f"the output of {name}", marks.mark(gradient))


def _is_compiling() -> bool:
    return bool(getattr(torch.compiler, "is_compiling", bool)())


class _Hook:
    """It keeps no probe alive, and does nothing in a copy of the model or inside a function that is being compiled."""

    def __init__(self, method: Callable[..., None] | None = None, *arguments: Any) -> None:
        self._method = method and weakref.WeakMethod(method)
        self._arguments = arguments

    def __call__(self, *arguments: Any) -> None:
        if not _is_compiling() and self._method and (method := self._method()):
            method(*self._arguments, *arguments)

    def __reduce__(self) -> Any:
        return _Hook, ()


def probe(targets: Mapping[str, Any]) -> _Probe | None:
    models = {name: target for name, target in targets.items() if isinstance(target, torch.nn.Module)}
    loose = {name: target for name, target in targets.items() if isinstance(target, torch.Tensor) and target.is_leaf}
    return _Probe(models, loose) if models or loose else None
