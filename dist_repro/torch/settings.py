"""torch's deterministic switches, and what it reports about itself.

- `torch.compile` builds one graph for each shape, or a shape's kernel would depend on the shapes that came before it.
- TorchScript does not optimize graphs. It would profile a graph's first calls, and then run a version that rounds
  differently, and a resume would profile again.
- `fill_uninitialized_memory` is off, except under `verify`. Filling new tensors with NaN only exposes reads of
  unwritten memory, and Megatron-LM and Ultralytics report that it makes GPU training 12 to 15% slower.
"""

from __future__ import annotations

import importlib
import os
import threading
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist

from dist_repro.errors import ReproError, warn
from dist_repro.job import Scalar
from dist_repro.process import overrides
from dist_repro.startup.determinism import CUBLAS_WORKSPACES, assign, mode
from dist_repro.torch import devices, private
from dist_repro.torch.kernels import registration

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
#: From this release on, torch is deterministic without that variable.
_NEEDS_NO_WORKSPACE = "2.10"

#: Each shape gets a graph of its own, and shapes past these limits run uncompiled, so they are raised.
_COMPILE_LIMITS = {"cache_size_limit": 256, "accumulated_cache_size_limit": 4096}
#: `benchmark` picks algorithms by timing.
_CUDNN = {"benchmark": False, "deterministic": True}
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")
#: The functions that torch hands to MKL's vector math on the CPU.
_VECTOR_MATH = "sqrt exp log log2 log10 erf erfc erfinv tanh trunc sin cos tan asin acos atan"

_nccl_came_first: bool | None = None
_pinned_on: threading.Thread | None = None


def set_threads(undo: ExitStack, count: int) -> None:
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(count)


def make_deterministic(undo: ExitStack, *, strict: bool) -> None:
    _note_groups()
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    # This call, unlike set_deterministic_debug_mode, also stops torch.compile choosing kernels by timing.
    torch.use_deterministic_algorithms(True, warn_only=not strict)
    for name, value in _CUDNN.items():
        assign(undo, torch.backends.cudnn, name, value)
        # cuDNN keeps an algorithm that it has once chosen, so setting the switch back later would be too late.
        assign(undo, vars(type(torch.backends.cudnn))[name], "setter", lambda value: None)
    undo.callback(private.before_any_update(_before_update).remove)
    if hasattr(torch.utils, "deterministic"):
        # Filling new tensors with NaN costs 12 to 15% on a GPU. It only exposes reads of unwritten memory.
        assign(undo, torch.utils.deterministic, "fill_uninitialized_memory", overrides.current() is not None)
    if strict:
        registration.install(undo)
    _size_cublas_workspace(undo)
    _pin_compilation(undo)
    _warm_up_vector_math()


def _is_weakened(*, strict: bool) -> bool:
    lenient = strict and torch.is_deterministic_algorithms_warn_only_enabled()
    return lenient or not torch.are_deterministic_algorithms_enabled()


def enforce(*, strict: bool) -> None:
    if _is_weakened(strict=strict):
        torch.use_deterministic_algorithms(True, warn_only=not strict)
    cudnn = torch.backends.cudnn
    if cudnn.benchmark or not cudnn.deterministic:  # as inside `cudnn.flags()`
        private.set_cudnn(**_CUDNN)


def _before_update(*_: object) -> None:
    """For a script without steps of ours, and one that turns a switch off inside them."""
    if _is_weakened(strict=mode() is True):
        if torch.cuda.is_initialized():
            raise ReproError(
                "torch.use_deterministic_algorithms was turned off, or to warn_only, after dist_repro.init(), so these "
                "gradients may differ from run to run. Remove that line, or give up exactness with "
                "dist_repro.set_deterministic(False)."
            )
        enforce(strict=mode() is True)


def _note_groups() -> None:
    """Note whether NCCL was started without deterministic mode. torch then lets it add in the NVLink switch."""
    global _nccl_came_first
    if _nccl_came_first is None:
        _nccl_came_first = uses_nccl() and not torch.are_deterministic_algorithms_enabled()


def uses_nccl() -> bool:
    return dist.is_available() and dist.is_initialized() and "nccl" in devices.backends().values()


def nccl_came_first() -> bool:
    return bool(_nccl_came_first) and "NCCL_ALGO" not in os.environ and os.environ.get("NCCL_NVLS_ENABLE") != "0"


def pin_this_thread() -> None:
    """Apply the compilers' settings here too. Newer torch keeps them by thread, and Ray does not train on `init`'s."""
    if mode() and threading.current_thread() is not _pinned_on:
        _pin_compilation(ExitStack())


def _warm_up_vector_math() -> None:
    """Call each of MKL's vector functions once, on one element and so on one thread.

    MKL picks a function's kernel at its first call. If several threads make that call, one may get a kernel of low
    accuracy (pytorch issue 188792).
    """
    for dtype in (torch.float32, torch.float64):
        half = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _VECTOR_MATH.split():
            getattr(torch, name)(half)


def _size_cublas_workspace(undo: ExitStack) -> None:
    value = os.environ.get(_CUBLAS)
    if value is None:  # it is read at the first matrix product, and not as CUDA starts
        os.environ[_CUBLAS] = CUBLAS_WORKSPACES[0]
        undo.callback(_unset_cublas_workspace)
        if torch.cuda.is_initialized() and torch.__version__ < _NEEDS_NO_WORKSPACE:
            warn(
                f"CUDA has already started, so it may be too late to set {_CUBLAS}. Call dist_repro.init() before "
                f"any CUDA call, or export {_CUBLAS}={CUBLAS_WORKSPACES[0]}."
            )
    elif value not in CUBLAS_WORKSPACES:
        warn(
            f"{_CUBLAS} is {value!r}, with which cuBLAS may not be deterministic. Unset it, or use "
            f"{' or '.join(CUBLAS_WORKSPACES)}."
        )


def _unset_cublas_workspace() -> None:
    # Workspaces are allocated once, so the size must not change under a running CUDA.
    if not torch.cuda.is_initialized():
        os.environ.pop(_CUBLAS, None)


def _pin_compilation(undo: ExitStack) -> None:
    global _pinned_on
    config, _pinned_on = private.compiler_config(), threading.current_thread()
    # Or a shape's kernels would depend on the shapes seen before it, which a resume forgets.
    assign(undo, config, "automatic_dynamic_shapes", False)
    for name, limit in _COMPILE_LIMITS.items():
        if hasattr(config, name):
            assign(undo, config, name, max(limit, getattr(config, name)))
    # TorchScript would profile a graph's first calls, and then run a version that rounds differently. A resume profiles
    # again. The first switch holds for this thread, and the second for others, such as those of a backward pass.
    undo.callback(private.set_script_optimization, private.set_script_optimization(False))
    undo.callback(private.set_fusion_strategy, private.set_fusion_strategy([("STATIC", 0)]))


def _tf32(backend: Any, operation: Any) -> bool:
    """Whether an operation may use TF32.

    Reading the old flag raises once the new one has been set, and the new one is absent from old torch.
    """
    if hasattr(torch.backends, "fp32_precision"):
        for level in (operation, torch.backends):
            if level.fp32_precision != "none":  # which means inherited
                return bool(level.fp32_precision == "tf32")
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:
        return False


def environment() -> dict[str, Scalar]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    found: dict[str, Scalar] = {
        "torch": str(torch.__version__),
        "torch.threads": torch.get_num_threads(),
        "torch.cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "torch.default_dtype": str(torch.get_default_dtype()),
        "torch.deterministic_algorithms": ("off", "warn", "strict")[torch.get_deterministic_debug_mode()],
        "torch.mkldnn": bool(torch.backends.mkldnn.enabled),
        "cuda": torch.version.cuda,
        "cuda.matmul.tf32": _tf32(matmul, matmul),
        "cuda.matmul.fp16_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "cuda.matmul.bf16_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "cuda.matmul.fp16_accumulation": False,
        "cuda.attention": " ".join(
            name for name in _ATTENTION if getattr(torch.backends.cuda, f"{name}_sdp_enabled", bool)()
        ),
        "cudnn.enabled": cudnn.enabled,
        "cudnn.benchmark": cudnn.benchmark,
        "cudnn.deterministic": cudnn.deterministic,
        "cudnn.conv.tf32": _tf32(cudnn, getattr(cudnn, "conv", None)),
        "cudnn.rnn.tf32": _tf32(cudnn, getattr(cudnn, "rnn", None)),
    }
    with suppress(AssertionError, AttributeError):  # older torch has no such switch
        found["cuda.matmul.fp16_accumulation"] = matmul.allow_fp16_accumulation
    if torch.cuda.is_initialized():
        device = torch.cuda.get_device_properties(torch.cuda.current_device())
        # Random kernels size their grid by the multiprocessor count.
        found["gpu"] = f"{device.name}, {device.multi_processor_count} multiprocessors"
        with suppress(RuntimeError):  # a mismatched cuDNN, which the model may never use
            found["cudnn"] = cudnn.version()
        with suppress(AttributeError):  # a build without it
            found["nccl"] = str(importlib.import_module("torch.cuda.nccl").version())
    return found
