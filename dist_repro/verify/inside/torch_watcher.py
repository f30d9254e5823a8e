"""Follows a PyTorch script through torch's own entry points. It reads, and changes no value."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
import weakref
from typing import TYPE_CHECKING, Callable

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from dist_repro.verify.inside import session as sessions

if TYPE_CHECKING:
    from dist_repro.verify.inside.torch_steps import Steps

_inside = threading.local()


def _is_compiling() -> bool:
    return bool(getattr(getattr(torch, "compiler", None), "is_compiling", bool)())


def _updates_in_progress() -> int:
    """torch calls an optimizer's hooks from a function named `wrapper`, so this counts those on the stack."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_filename == optimizers.__file__ and "wrapper" in code.co_name for code in codes)


def install(name: str) -> None:
    """Hook into torch. This runs as torch's import ends, so the rest of our code is imported only when it is needed."""
    session = sessions.current()
    known: list[weakref.ref[Optimizer]] = []

    @functools.cache
    def steps() -> Steps:
        from dist_repro.verify.inside.torch_steps import Steps

        return Steps(session, known)

    def tell(event: Callable[[], None]) -> None:
        if session.active and known and not _is_compiling():
            with session.guarded():
                event()

    def call(stock: Callable[..., object], module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        if _is_compiling() or getattr(_inside, "call", False):
            return stock(module, *args, **kwargs)
        is_watched = threading.current_thread() is threading.main_thread()
        if is_watched:
            tell(lambda: steps().before_call((args, kwargs)))
        _inside.call, outputs = True, None
        try:
            outputs = stock(module, *args, **kwargs)
            return outputs
        finally:
            _inside.call = False
            if is_watched:
                tell(lambda: steps().after_call(module, outputs))

    def backward(stock: Callable[..., object], tensors: object, /, *args: object, **kwargs: object) -> object:
        if _is_compiling() or getattr(_inside, "call", False):
            return stock(tensors, *args, **kwargs)
        tell(lambda: steps().backward(tensors))
        _inside.call = True  # activation checkpointing calls modules again
        try:
            return stock(tensors, *args, **kwargs)
        finally:
            _inside.call = False

    def add_param_group(
        stock: Callable[..., object], optimizer: Optimizer, /, *args: object, **kwargs: object
    ) -> object:
        from dist_repro.torch import hooks

        hooks.keep_on_optimizers()
        if not any(reference() is optimizer for reference in known):
            known.append(weakref.ref(optimizer))
        result = stock(optimizer, *args, **kwargs)
        if session.number is None:
            tell(lambda: steps().draws.follow())
        return result

    updating: list[int] = []

    def before_update(optimizer: Optimizer, *_: object) -> None:
        """Only the outermost counts, where one optimizer steps another."""
        if updating and not _is_compiling() and _updates_in_progress() == 1:
            updating.clear()  # the last one raised, and the script went on
        updating.append(id(optimizer))
        if len(updating) == 1:
            tell(lambda: steps().before_update(optimizer))

    def after_update(optimizer: Optimizer, *_: object) -> None:
        updating.pop()
        if not updating:
            tell(lambda: steps().after_update(optimizer))

    session.patch(torch.nn.Module, "__call__", call)
    session.patch(torch.autograd, "backward", backward)
    session.patch(Optimizer, "add_param_group", add_param_group)
    session.note_evaluations(torch.nn.Module, "train", lambda _, mode=True: not mode)
    handles = (
        optimizers.register_optimizer_step_pre_hook(before_update),
        optimizers.register_optimizer_step_post_hook(after_update),
    )
    session.undo += [handle.remove for handle in handles]
    from dist_repro.verify.inside import torch_loaders

    torch_loaders.install(session, lambda: tell(lambda: steps().draws.follow()))
