"""Has activation checkpointing recompute a block with the draws of its forward pass, from every generator we know.

torch replays only its own default generators. A block that draws from any other would get wrong gradients. So would
a compiled model under an `activation_memory_budget`, for which torch repeats random ops without replaying anything.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Callable, TypeVar

import torch.utils.checkpoint
from torch.fx import Node

from dist_repro import frameworks
from dist_repro.rng import replay
from dist_repro.torch import generators, private

T = TypeVar("T")


def _reentrant(stock: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(stock)
    def forward(context: Any, function: Callable[..., object], preserve_rng_state: bool, *args: object) -> T:
        again = replay.from_here(function, without=generators.NAME) if preserve_rng_state else function
        outputs = stock(context, function, preserve_rng_state, *args)
        context.run_function = again
        return outputs

    return forward


def _non_reentrant(stock: Callable[..., T]) -> Callable[..., T]:
    """The stock function is called just before the forward pass, and uses the block only to recompute it."""

    @functools.wraps(stock)
    def prepare(function: Callable[..., object], *args: object, **kwargs: object) -> T:
        # Its first argument is `preserve_rng_state` up to torch 2.13, and the block's arguments from then on.
        preserves = args[0] if args and isinstance(args[0], bool) else kwargs.get("preserve_rng_state", True)
        return stock(replay.from_here(function, without=generators.NAME) if preserves else function, *args, **kwargs)

    return prepare


def _draws(node: Node) -> bool:
    """Whether a graph's node is a random op that torch will not replay. Attention is one only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = private.argument_names(node.target)
    arguments = {**dict(zip(names, node.args)), **node.kwargs}
    is_checkpointed = "RECOMPUTE" in str(node.meta.get("recompute"))
    return not is_checkpointed and ("dropout_p" not in names or bool(arguments.get("dropout_p")))


def _keeping_draws(stock: Callable[..., Iterable[Node]]) -> Callable[..., list[Node]]:
    """Adds the outputs of random ops to what the forward pass saves. torch drops any that are not needed."""

    @functools.wraps(stock)
    def choose(graph: object, info: Any, memory_budget: float = 1) -> list[Node]:
        saved = list(stock(graph, info, memory_budget))
        for node in filter(_draws, info.required_fw_nodes if memory_budget < 1 else ()):
            outputs = node.users if isinstance(node.meta.get("val"), (tuple, list)) else [node]
            saved += [one for one in outputs if one not in saved and isinstance(one.meta.get("val"), torch.Tensor)]
        return saved

    return choose


@functools.cache
def install() -> None:
    function: Any = torch.utils.checkpoint.CheckpointFunction
    function.forward = staticmethod(_reentrant(function.forward))
    private.wrap_checkpoint_generator(_non_reentrant)
    frameworks.after_imports([private.PARTITIONER], lambda _: private.wrap_choice_of_saved_values(_keeping_draws))
