"""Makes `torch.distributed` and Accelerate answer a turn as they would answer a real rank.

Each collective call is worked out from the values that all ranks have passed to it. Who finds those is up to the
caller. torch's own calls and ours, such as FSDP's, still go to the real processes.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any, Callable

import torch
import torch.distributed as dist

from dist_repro import objects
from dist_repro.cluster import reduction_tree
from dist_repro.errors import ReproError
from dist_repro.integrations.shadows import shadowed, wrapped

#: Given a call's name and this rank's value, returns every rank's.
Gather = Callable[[str, object], Sequence[Any]]

_REFUSED = ("all_to_all_single", "batch_isend_irecv", "irecv", "isend", "recv", "scatter_object_list", "send")
_OPERATIONS: dict[str, Callable[[Any, Any], torch.Tensor]] = {
    "SUM": operator.add,
    "AVG": operator.add,
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}
#: They pass a call on for someone else.
_GO_BETWEENS = ("accelerate", "dist_repro", "torch")


def reduced(values: Sequence[torch.Tensor], operation: str) -> torch.Tensor:
    """The ranks' values, combined in the tree's order."""
    leaves = ((reduction_tree.leaf(rank), value) for rank, value in enumerate(values))
    total = reduction_tree.total(leaves, len(values), _OPERATIONS[operation])
    return total / len(values) if operation == "AVG" else total


def _name_of(op: object) -> str:
    return next(name for name in _OPERATIONS if op is None or op == getattr(dist.ReduceOp, name))


def _fill(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for target, value in zip(targets, values):
        target.detach().copy_(value)


class _Done:
    """What a call with `async_op=True` returns."""

    def wait(self, *_: object) -> bool:
        return True

    is_completed = wait


class Rank:
    """Its public methods have the names and the first arguments of torch's functions."""

    def __init__(self, rank: int, count: int, gather: Gather) -> None:
        self.rank, self.count, self._gather = rank, count, gather

    def is_initialized(self) -> bool:
        return True

    def get_rank(self, *_: object) -> int:
        return self.rank

    def get_world_size(self, *_: object) -> int:
        return self.count

    def barrier(self, *_: object, **__: object) -> None:
        """Ranks that take turns have nothing to wait for."""

    def all_reduce(self, tensor: torch.Tensor, op: object = None, *_: object) -> None:
        _fill([tensor], [reduced(self._gather("all_reduce", tensor), _name_of(op))])

    def reduce(self, tensor: torch.Tensor, dst: int, op: object = None, *_: object) -> None:
        _fill([tensor] * (dst == self.rank), [reduced(self._gather("reduce", tensor), _name_of(op))])

    def broadcast(self, tensor: torch.Tensor, src: int, *_: object) -> None:
        _fill([tensor], [self._gather("broadcast", tensor)[src]])

    def all_gather(self, tensor_list: list[torch.Tensor], tensor: torch.Tensor, *_: object) -> None:
        """The sizes may differ, since an epoch's last batches do."""
        for target, value in zip(tensor_list, self._gather("all_gather", tensor)):
            _fill([target if target.shape == value.shape else target.resize_(value.shape)], [value])

    def gather(
        self, tensor: torch.Tensor, gather_list: list[torch.Tensor] | None = None, *_: object, **__: int
    ) -> None:
        _fill(gather_list or [], self._gather("gather", tensor))

    def all_gather_into_tensor(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *_: object) -> None:
        values = torch.cat([value.reshape(-1) for value in self._gather("all_gather", input_tensor)])
        output = output_tensor if output_tensor.numel() == len(values) else output_tensor.resize_(values.shape)
        _fill([output], [values.view(output.shape)])

    all_gather_single = all_gather_into_tensor

    def scatter(self, tensor: torch.Tensor, scatter_list: Any = None, src: int = 0, *_: object) -> None:
        _fill([tensor], (self._gather("scatter", scatter_list)[src] or [])[self.rank :])

    def reduce_scatter(self, output: torch.Tensor, input_list: Any, op: object = None, *_: object) -> None:
        values = [theirs[self.rank] for theirs in self._gather("reduce_scatter", input_list)]
        _fill([output], [reduced(values, _name_of(op))])

    def all_to_all(self, output_tensor_list: list[torch.Tensor], input_tensor_list: Any, *_: object) -> None:
        _fill(output_tensor_list, [theirs[self.rank] for theirs in self._gather("all_to_all", input_tensor_list)])

    def all_gather_object(self, object_list: list[object], obj: object, *_: object) -> None:
        object_list[:] = self._gather("all_gather_object", obj)

    def broadcast_object_list(self, object_list: list[object], src: int = 0, *_: object, **__: object) -> None:
        object_list[:] = self._gather("broadcast_object_list", object_list)[src]


#: Whose turn it is.
current: Rank | None = None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_for_real_processes(frame: FrameType) -> bool:
    module = _module_of(frame)
    return objects.package_of(module) in ("torch", "dist_repro") and not module.startswith("torch.distributed.nn")


def asked_by() -> str:
    """The module that has made the collective call in progress."""
    frame: FrameType = sys._getframe()
    while frame.f_back and objects.package_of(_module_of(frame)) in _GO_BETWEENS:
        frame = frame.f_back
    return _module_of(frame)


def _answer(name: str, stock: Callable[..., object], /, *arguments: object, **options: object) -> object:
    if current is None or _is_for_real_processes(sys._getframe(1)):
        return stock(*arguments, **options)
    group, is_async = options.pop("group", None), options.pop("async_op", False)
    groups = [one for one in (group, *arguments) if isinstance(one, dist.ProcessGroup)]
    if name in _REFUSED or any(one is not dist.group.WORLD for one in groups):
        raise ReproError(
            f"Virtual ranks cannot make this call of torch.distributed.{name} in a step. Use all_gather, all_reduce "
            "or broadcast, with the default group."
        )
    result = getattr(current, name)(*arguments, **options)
    return _Done() if is_async else result


def _refuse_real_call(stock: Callable[..., object], group: object) -> object:
    """Each of torch's functions comes by here, also one that an object holds. That one could hang."""
    frame, name = sys._getframe(1), ""
    while frame.f_back and _module_of(frame).endswith((".distributed_c10d", ".c10d_logger")):
        frame, name = frame.f_back, frame.f_code.co_name if frame.f_code.co_name in _STAND_INS else name
    if name and not _is_for_real_processes(frame):
        raise ReproError(
            f"{_module_of(frame)} has kept its own reference to {name}, so virtual ranks cannot answer its call. "
            f"Call it as torch.distributed.{name}(...)."
        )
    return stock(group)


#: They are made once, since torch.compile would compile anew for each.
_STAND_INS = {
    name: functools.partial(_answer, name, getattr(dist, name))
    for name in (*_REFUSED, *(name for name in vars(Rank) if not name.startswith("_")))
    if hasattr(dist, name)
}


_BY_STOCK = {id(stand_in.args[1]): stand_in for stand_in in _STAND_INS.values()}


@functools.lru_cache(1)
def _importers(count: int) -> list[tuple[ModuleType, dict[str, Any]]]:
    """The modules that have imported one of those by its name, while there are so many modules."""
    found = []
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and objects.package_of(name) not in ("torch", "dist_repro"):
            values = vars(module)
            if not _BY_STOCK.keys().isdisjoint(map(id, values.values())):
                found.append((module, {key: _BY_STOCK[id(one)] for key, one in values.items() if id(one) in _BY_STOCK}))
    return found


@contextmanager
def accelerate_sees(count: int, **more: object) -> Iterator[None]:
    """Have Accelerate, and with it the Trainer's arguments, see this many ranks."""
    with ExitStack() as stack:
        accelerate = sys.modules.get("accelerate.state")
        for name in ("PartialState", "AcceleratorState") if accelerate else ():
            # All instances of each class share one dict.
            state = (cls := getattr(accelerate, name)).__new__(cls)
            state.__dict__ = vars(cls)["_shared_state"]
            if vars(state):
                stack.enter_context(shadowed(state, num_processes=count, **more))
            if vars(state) and name == "PartialState" and (count == 1 or state.distributed_type == "NO"):
                kind = type(state.distributed_type)("NO" if count == 1 else "MULTI_CPU")
                stack.enter_context(shadowed(state, distributed_type=kind))
        yield


@contextmanager
def as_rank(rank: int, count: int, gather: Gather) -> Iterator[None]:
    global current
    outer, current = current, Rank(rank, count, gather)
    try:
        guard = wrapped(dist.distributed_c10d, _rank_not_in_group=_refuse_real_call)
        with accelerate_sees(count, process_index=rank), guard, ExitStack() as stack:
            stack.enter_context(shadowed(dist, **_STAND_INS))
            for module, stand_ins in _importers(len(sys.modules)):
                stack.enter_context(shadowed(module, **stand_ins))
            yield
    finally:
        current = outer
