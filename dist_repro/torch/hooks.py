"""Keeps torch's hooks working, and takes them off its tensors, modules and optimizers."""

from __future__ import annotations

import functools
import gc
import inspect
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from dist_repro.torch import private


def remove(*lists: list[RemovableHandle]) -> None:
    """Remove the hooks of these handles, and empty the lists."""
    for handles in lists:
        while handles:
            handles.pop().remove()


@functools.cache
def keep_on_optimizers() -> None:
    """In old torch the first `torch.compile` turns off every optimizer's hooks. Get that over with, and undo it."""
    if torch.__version__ >= "2.4":
        return
    private.patch_for_compiling()
    for cls in vars(torch.optim).values():
        if inspect.isclass(cls) and issubclass(cls, Optimizer) and not _calls_hooks(cls.step):
            vars(cls.step).pop("hooked", None)
    for one in gc.get_objects():
        if issubclass(type(one), Optimizer) and private.takes_hooks(one):
            private.let_step_call_hooks(one)


def _calls_hooks(step: Any) -> bool:
    wrapper = Optimizer.profile_hook_step(step).__code__
    return inspect.unwrap(step, stop=lambda one: one.__code__ is wrapper).__code__ is wrapper
