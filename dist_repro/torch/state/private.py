"""The private names of torch by which we find hooks, a scripted module's attributes and FSDP2's hidden gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dist_repro.torch.private import need

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def hook_tables(owner: object) -> list[dict[int, Any]]:
    """Those of a module, an optimizer or a tensor that are not empty."""
    if isinstance(owner, torch.Tensor):
        return [table for table in (owner._backward_hooks, owner._post_accumulate_grad_hooks) if table]
    stored = vars(owner)
    return [stored[name] for name in (*_MODULE_HOOKS, *_OPTIMIZER_HOOKS) if stored.get(name)]


def scripted_attributes(module: torch.jit.ScriptModule) -> dict[str, object]:
    """Those that it keeps in compiled code, with its parameters, buffers and children."""
    found = need(torch, "_C._jit_debug_module_iterators")(need(module, "_c"))["named_attributes"]
    return {name: value for name, value in found if not name.startswith("_is_full_backward")}


def comm_hook_states(ddp: torch.nn.Module) -> list[object]:
    """Those of DDP's communication hook. Old torch does not list them, so PowerSGD's is then refused."""
    if "powerSGD" in str(need(ddp, "_get_ddp_logging_data")().get("comm_hook")):
        need(ddp, "_comm_hooks")
    return [state for _, state in getattr(ddp, "_comm_hooks", ())]


def unreduced_gradients(unit: object) -> Iterator[object]:
    """Yield what an FSDP2 module has gathered under `set_requires_gradient_sync(False)`, or None in its place."""
    state = need(unit, "_get_fsdp_state")()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [need(state, "_fsdp_param_group")]
    for group in groups:
        yield group._partial_reduce_output
        for parameter in group.fsdp_params:
            yield parameter.unsharded_accumulated_grad
            yield getattr(vars(parameter).get("_unsharded_param"), "grad", None)
