"""Every private name of torch, and of libraries around it, that we rely on. A missing one is a clear error."""

# The names come without types, and the functions here give them theirs.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, TypeVar

import torch

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.errors import ReproError
from dist_repro.frameworks import PrivateNames

if TYPE_CHECKING:  # older torch lacks some of these, and others are slow to import
    from subprocess import Popen

    from torch.distributed import ProcessGroup, Store
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement
    from torch.utils.hooks import RemovableHandle

TensorT = TypeVar("TensorT", bound=torch.Tensor)

#: Under this name, what torch.compile returns holds the model.
COMPILED = "_orig_mod"
#: What tells the result of `state_dict()` from a user's own dict, for each sort of object.
STATE_KEYS = (
    ("optimizer", {"state", "param_groups"}),
    ("scheduler", {"_last_lr"}),
    ("scheduler", {"last_epoch", "num_bad_epochs", "cooldown_counter"}),
    ("scaler", {"scale", "_growth_tracker"}),
)


def _unsupported(name: str) -> ReproError:
    return ReproError(
        f"dist_repro needs {name}, which is not there with torch {torch.__version__}. Upgrade dist_repro, or use "
        "versions that docs/guarantees.md lists as tested."
    )


_names = PrivateNames(_unsupported)
need, _module = _names.need, functools.cache(_names.module)


# Tensors

is_functorch_wrapped: Callable[[torch.Tensor], bool] = need(torch, "_C._functorch.is_functorch_wrapped_tensor")
need(torch.Tensor, "_version")
#: A counter that each change in place advances.
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
foreach_copy, foreach_add = need(torch, "_foreach_copy_"), need(torch, "_foreach_add_")
foreach_multiply, foreach_norm = need(torch, "_foreach_mul_"), need(torch, "_foreach_norm")
need(torch.Tensor, "_base")
#: The tensor that one is a view of.
base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def with_local_tensor(dtensor: TensorT, local: torch.Tensor) -> TensorT:
    """Return a DTensor with the same layout and these values. `from_local` would move them to the mesh's device."""
    cls: Callable[..., TensorT] = type(dtensor)
    return cls(local, need(dtensor, "_spec"), requires_grad=False)


def local_tensor(dtensor: torch.Tensor) -> torch.Tensor:
    return need(dtensor, "_local_tensor")


def is_strided_shard(placement: object) -> bool:
    """FSDP over tensor parallelism places tensors so."""
    return type(placement).__name__ == "_StridedShard"


def strided_shard(dim: int, split_factor: int) -> Placement:
    return need(_module("torch.distributed.tensor.placement_types"), "_StridedShard")(dim, split_factor=split_factor)


def seed_dtensor_generator(mesh: DeviceMesh) -> None:
    need(_module("torch.distributed.tensor._random"), "manual_seed")(0, mesh)


# Kernels

#: The layout that torch's kernels give to a result that follows this tensor.
memory_format: Callable[[torch.Tensor], torch.memory_format] = need(torch, "_prims_common.suggest_memory_format")
ctc_loss_backward: Callable[..., torch.Tensor] = need(torch.ops.aten, "_ctc_loss_backward")


def own_kernel(name: str, key: str) -> Callable[..., object] | None:
    """The kernel that an `aten` op has now for a dispatch key. It can still be called once another has replaced it.

    None if the op has none. Before 2.9 torch hands out no kernels, and the op's overload with `out=` has to serve.
    """
    if not hasattr(torch.library, "get_kernel"):
        return _through_out_overload(name, key)
    try:
        kernel = torch.library.get_kernel(f"aten::{name}", key)
    except RuntimeError:
        return None
    return functools.partial(kernel.call_boxed, need(torch, "_C.DispatchKeySet")(need(torch, f"_C.DispatchKey.{key}")))


def _through_out_overload(name: str, key: str) -> Callable[..., object] | None:
    packet, _, overload = name.partition(".")
    overloads = getattr(torch.ops.aten, packet)
    inputs = argument_names(getattr(overloads, overload or "default"))
    for other in (getattr(overloads, one) for one in overloads.overloads()):
        names = argument_names(other)
        outputs = names[len(inputs) :]
        is_twin = names[: len(inputs)] == inputs and outputs and other._schema.arguments[-1].alias_info
        # One without a kernel of its own would call the op that has been replaced.
        if is_twin and need(torch, "_C._dispatch_has_kernel_for_dispatch_key")(other.name(), key):
            return functools.partial(_call_with_outputs, other, outputs)
    return None


def _call_with_outputs(
    overload: Callable[..., object], outputs: list[str], first: torch.Tensor, *arguments: object, **options: object
) -> object:
    empty = {name: first.new_empty(0, dtype=torch.int64 if name == "indices" else None) for name in outputs}
    return overload(first, *arguments, **options, **empty)


def tracing_alerts() -> Any:
    """The module whose `alert_not_deterministic` refuses an op as `torch.compile` traces it."""
    need(torch, "_prims_common.alert_not_deterministic")
    return torch._prims_common


def set_script_optimization(enabled: bool) -> bool:
    """Say whether TorchScript optimizes the graphs that this thread calls, and return what held before."""
    before = need(torch, "_C._get_graph_executor_optimize")()
    need(torch, "_C._set_graph_executor_optimize")(enabled)
    return before


def set_fusion_strategy(strategy: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """Say how often TorchScript specializes a graph, on any thread, and return what held before."""
    return need(torch, "_C._jit_set_fusion_strategy")(strategy)


# Modules and optimizers


def is_initialized(module: torch.nn.Module) -> bool:
    """The garbage collector also lists modules whose `__init__` has raised."""
    return "_modules" in vars(module)


def wraps_compiled(module: torch.nn.Module) -> bool:
    return COMPILED in need(module, "_modules")


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_compiled_call_impl"))


def buffer_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return need(module, "_buffers")


def persistent_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of its own buffers that `state_dict` holds."""
    left_out = need(module, "_non_persistent_buffers_set")
    return {name: value for name, value in buffer_table(module).items() if value is not None and name not in left_out}


def parameter_resetter(module: torch.nn.Module) -> Callable[[], object] | None:
    """Attention and transformer modules keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def loads_for_itself(module: torch.nn.Module) -> bool:
    return not need(type(module), "_load_from_state_dict").__module__.startswith("torch.nn.modules")


def is_module_state(values: object) -> bool:
    return "_metadata" in getattr(values, "__dict__", ())


def copy_metadata(state: Any, source: object) -> None:
    """Modules read their format versions from it as they load."""
    state._metadata = getattr(source, "_metadata", None)


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper that poses as an optimizer without initialising the base class does not."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


@functools.cache
def module_machinery() -> frozenset[str]:
    """The attributes that every module has."""
    return frozenset({*vars(torch.nn.Module()), "_compiled_call_impl"})


def is_optimizer_machinery(name: str) -> bool:
    return name.startswith(("_optimizer_", "_zero_grad_", "_warned_", "_opt_called"))


_OF_WRAPPERS = ("torch.nn.parallel", "torch.distributed.algorithms.join", "torch._dynamo", "torch.jit", "torch.fx")


@objects.remembered
def wrapper_machinery(cls: type) -> frozenset[str]:
    """Those, and the ones that describe a process's communication or compilation, as DDP's or a `GraphModule`'s do."""
    bases = [one for one in cls.__mro__ if one.__module__.startswith(_OF_WRAPPERS)]
    return module_machinery() | classes.stored_by(bases) | {"_torchdynamo_orig_callable"}


def own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return need(module, "_parameters")


def submodules(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    return need(module, "_modules")


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as they are. The public way first adds up duplicates, which would change later roundings."""
    return need(tensor, "_indices")(), need(tensor, "_values")()


def mark_coalesced(tensor: torch.Tensor, coalesced: bool) -> torch.Tensor:
    need(tensor, "_coalesced_")(coalesced)
    return tensor


def set_cudnn(*, benchmark: bool, deterministic: bool) -> None:
    need(torch, "_C._set_cudnn_benchmark")(benchmark)
    need(torch, "_C._set_cudnn_deterministic")(deterministic)


def before_any_update(hook: Callable[..., None]) -> RemovableHandle:
    """Call the hook before every optimizer's update. torch.optim hides the module that has this function."""
    return need(_module("torch.optim.optimizer"), "register_optimizer_step_pre_hook")(hook)


def patch_for_compiling() -> None:
    """Make the changes to torch that the first `torch.compile` makes. They are made only once."""
    need(_module("torch._dynamo.eval_frame"), "TorchPatcher.patch")()


def let_step_call_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Wrap the `step` of its class as its `__init__` does, unless that is marked as `hooked`."""
    need(optimizer, "_patch_step_function")()


def wrap_checkpoint_generator(wrap: Callable[[Any], object]) -> None:
    """Replace what non-reentrant checkpointing is built on, also where the composable form has imported it."""
    module, name = _module("torch.utils.checkpoint"), "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(module, f"{name}_impl")
    wrapped = wrap(need(module, name))
    for user in filter(None, (module, sys.modules.get("torch.distributed._composable.checkpoint_activation"))):
        setattr(user, name, wrapped)


#: The module that divides a compiled graph into its forward and backward passes.
PARTITIONER = "torch._functorch.partitioners"


def wrap_choice_of_saved_values(wrap: Callable[[Any], object]) -> None:
    module = sys.modules[PARTITIONER]
    if hasattr(module, "choose_saved_values_set"):  # older torch has no memory budget
        vars(module)["choose_saved_values_set"] = wrap(module.choose_saved_values_set)


def argument_names(operator: object) -> list[str]:
    return [argument.name for argument in need(operator, "_schema").arguments]


def is_stock_iterator(value: object) -> bool:
    return type(value).__module__ == "torch.utils.data.dataloader" and hasattr(value, "__next__")


def divides_by_active_ranks(ddp: torch.nn.Module) -> bool:
    """As under `join(divide_by_initial_world_size=False)`."""
    return bool(need(ddp, "_join_config").enable and not getattr(ddp, "_divide_by_initial_world_size", True))


#: A number for the backward pass in progress, or -1.
backward_id: Callable[[], int] = need(torch, "_C._current_graph_task_id")


def is_in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    need(torch, "autograd.Variable._execution_engine.queue_callback")(callback)


def compiler_config() -> object:
    return _module("torch._dynamo.config")


# Distributed training and devices


def default_store() -> Store:
    return need(_module("torch.distributed.distributed_c10d"), "_get_default_store")()


def has_comm_hook(ddp: torch.nn.Module) -> bool:
    return bool(need(ddp, "_get_ddp_logging_data")().get("comm_hook"))


def has_cuda_context(device: int) -> bool:
    return bool(need(torch, "_C._cuda_hasPrimaryContext")(device))


def mps_is_usable() -> bool:
    return not need(torch, "mps._is_in_bad_fork")()


def mps_generator() -> torch.Generator:
    return need(torch, "mps._get_default_mps_generator")()


# Loaders and datasets


@contextmanager
def as_worker(info: object) -> Iterator[None]:
    """Make `get_worker_info()` return this."""
    worker = _module("torch.utils.data._utils.worker")
    before, worker._worker_info = need(worker, "_worker_info"), info
    try:
        yield
    finally:
        worker._worker_info = before


def end_workers_with_sigkill(iterator: object) -> None:
    """Whoever ends this stock iterator's workers, torch or multiprocessing at exit, will use SIGKILL."""
    for worker in need(iterator, "_workers"):
        process = need(worker, "_popen")
        process.terminate = functools.partial(_kill, weakref.ref(process))


def _kill(reference: weakref.ref[Popen[bytes]]) -> None:
    if process := reference():
        process.kill()


def is_split_by_node(dataset: object) -> bool:
    return need(dataset, "_distributed") is not None


def last_stage(dataset: object) -> object:
    """Of a Hugging Face iterable dataset's chain of operations."""
    return need(dataset, "_ex_iterable")


# Loaders that other libraries have wrapped


def _is_of_fabric(value: object, name: str) -> bool:
    return any(cls.__name__ == name and "fabric" in cls.__module__ for cls in type(value).__mro__)


def in_fabric_loader(value: object) -> torch.utils.data.DataLoader[object] | None:
    """The loader that Fabric has wrapped, or None for anything else."""
    return need(value, "_dataloader") if _is_of_fabric(value, "_FabricDataLoader") else None


def without_fabric_sampler(sampler: object) -> object:
    """Fabric and Lightning wrap a user's sampler to divide it among the ranks."""
    return need(sampler, "dataset._sampler") if _is_of_fabric(sampler, "DistributedSamplerWrapper") else sampler


def accelerate_options(loader: object) -> tuple[bool, bool]:
    """Whether it drops the last batch, and whether it moves batches without blocking."""
    return need(loader, "_drop_last"), need(loader, "_non_blocking")


def iterates_for_itself(loader: object) -> bool:
    stock = torch.utils.data.DataLoader
    return any(getattr(type(loader), name) is not need(stock, name) for name in ("__iter__", "_get_iterator"))


# FSDP2


def fsdp_units(model: torch.nn.Module) -> list[Any]:
    """The modules to which `fully_shard` has given parameters. Of several that share some, only the first."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    units = [module for module in model.modules() if isinstance(module, sharded)]
    by_state = {need(unit, "_get_fsdp_state")(): unit for unit in reversed(units)}
    return [unit for unit in reversed(by_state.values()) if _fsdp_group(unit) is not None]


def _fsdp_group(unit: object) -> object:
    state = need(unit, "_get_fsdp_state")()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [need(state, "_fsdp_param_group")]
    return next(iter(groups), None)


def fsdp_groups(unit: object) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """The process groups that it is sharded and replicated over. Either may be None."""
    layout = need(_fsdp_group(unit), "mesh_info")
    return getattr(layout, "shard_process_group", None), getattr(layout, "replicate_process_group", None)


def fsdp_device(unit: object) -> torch.device:
    """Where its gradients are reduced. The shards themselves may be offloaded."""
    return need(_fsdp_group(unit), "device")


def fsdp_parameters(unit: object) -> list[tuple[torch.nn.Parameter, torch.nn.Parameter | None]]:
    """Each sharded parameter, and the whole one that stands in for it in a forward pass, once there has been one."""
    found = need(_fsdp_group(unit), "fsdp_params")
    return [(need(one, "sharded_param"), getattr(one, "_unsharded_param", None)) for one in found]


def fsdp_has_divisor(unit: object) -> bool:
    return need(_fsdp_group(unit), "gradient_divide_factor") is not None


def fsdp_has_all_reduce_hook(unit: object) -> bool:
    return need(_fsdp_group(unit), "_all_reduce_hook") is not None


def fsdp_has_custom_reduce_scatter(unit: object) -> bool:
    return type(need(_fsdp_group(unit), "_reduce_scatter_comm")).__name__ != "DefaultReduceScatter"


def fsdp_has_several_meshes(unit: object) -> bool:
    return len(getattr(need(unit, "_get_fsdp_state")(), "_fsdp_param_groups", ())) > 1


def autocast_options(context: torch.autocast) -> list[str]:
    return [str(need(context, name)) for name in ("device", "fast_dtype", "_enabled")]
