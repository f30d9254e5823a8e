"""Takes the place of FSDP2's reduce-scatter, and adds each shard's gradients in the tree's order.

The processes' gradients arrive in rounds: in round k, process p of P has leaf k*P + p. A process keeps only sums of its
own shard. Until the last round it hands FSDP -0.0, which changes no number that it is added to.

With V virtual ranks, a process holds up to log2(V/P) + 1 partial sums of its shard if P is a power of two, and up to
log2(V) + 1 otherwise. Under hybrid sharding, the replicas divide the adding with a second all-to-all.

Calculated for one turn of one process out of 1,024, and a unit with 400 MiB of gradients: with 1,024 shards it sends
1,023 messages of 400 KiB at once, which are the bytes of a ring. With 128 replicas of 8 shards it sends 7 of 50 MiB and
127 of 400 KiB before FSDP's own all-reduce, so 350 + 50 + 99 MiB where stock FSDP2 sends 350 + 99.

A divisor from `set_gradient_divide_factor` still holds. A model that is pinned on P processes ends on the weights of
`VirtualRanks(P)`, unless a `Run` has pinned it and it reduces in float16.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dist_repro.cluster import reduction_tree
from dist_repro.errors import ReproError
from dist_repro.torch import devices, private
from dist_repro.torch.reduction.all_reduce import postscale, prescale
from dist_repro.torch.state.tensors import is_sharded

UNEVEN = (
    "The turns of a sharded model did not all make the same backward passes through it. Run the same modules in each "
    "turn, and do not skip one with `continue`."
)

_reducers: weakref.WeakKeyDictionary[torch.nn.Module, Reducer] = weakref.WeakKeyDictionary()


class Round(NamedTuple):
    number: int
    leaves: int
    #: Whether this process only stands in, so that its gradient counts as zeros, or not at all.
    idle: bool = False


def _all_to_all(
    output: torch.Tensor,
    given: torch.Tensor,
    group: dist.ProcessGroup | None,
    sizes: Sequence[list[int] | None] = (None, None),
) -> None:
    """gloo carries a device's tensors only through the host."""
    if given.is_cpu or given.device.type in devices.carried_directly(group):
        dist.all_to_all_single(output, given, sizes[0], sizes[1], group)
    else:
        dist.all_to_all_single(landed := torch.empty_like(output, device="cpu"), given.cpu(), sizes[0], sizes[1], group)
        output.copy_(landed)


class Reducer:
    """For one FSDP unit. Each reduction that a turn makes of it has a tree of its own."""

    def __init__(self, shards: dist.ProcessGroup | None, replicas: dist.ProcessGroup | None) -> None:
        self._shards, self._replicas = shards, replicas
        self._width, self._height = (1 if group is None else group.size() for group in (shards, replicas))
        self._row = 0 if replicas is None else replicas.rank()
        self.processes = self._width * self._height
        self.process = self._row * self._width + (0 if shards is None else shards.rank())
        #: Whether virtual ranks tell it of each round. Otherwise each reduction is a whole one.
        self.takes_turns = False
        #: Whether it gives FSDP the mean. Otherwise FSDP divides the sum, by a number that the script may choose.
        self.takes_mean = False
        self.reset()

    def reset(self) -> None:
        self._round: Round | None = None
        self._adders: list[reduction_tree.Adder[torch.Tensor]] = []
        self._calls = 0

    def begin(self, now: Round) -> None:
        self._round, self._calls = now, 0

    def is_even(self) -> bool:
        """Whether this round has made as many reductions as the first."""
        return self._calls == len(self._adders)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *, op: object = None, **_: object
    ) -> None:
        if not self.takes_mean and op != dist.ReduceOp.SUM:
            raise ReproError(
                "set_force_sum_reduction_for_comms(False) was called on a pinned model, whose reduction only adds. "
                "Remove that call, or pass Run(..., pin=False)."
            )
        now, adder = self._next_tree()
        if now.idle:
            input_tensor.zero_()
        if self.takes_mean:
            prescale(input_tensor, now.leaves)
        received = input_tensor
        if self._width > 1:
            _all_to_all(received := torch.empty_like(input_tensor), input_tensor, self._shards)
        nodes = self._fold(now, received.view(self._width, -1))
        pieces = output_tensor.tensor_split(self._height)
        for node, value in self._exchange(now, nodes, pieces) if self._height > 1 else nodes:
            if adder.stack and adder.stack[-1][1].shape != value.shape:
                raise ReproError(UNEVEN)
            adder.push(node, value)
        if (now.number + 1) * self.processes < now.leaves:
            # A view would keep the whole unit's buffer alive, and on one process that buffer is FSDP's.
            adder.stack = [(n, value if private.base(value) is None else value.clone()) for n, value in adder.stack]
            output_tensor.fill_(-0.0)
            return
        total, adder.stack = adder.stack[0][1], []
        if self.takes_mean:
            postscale(total, now.leaves)
        if self._height > 1:
            output_tensor.fill_(-0.0)  # FSDP's own all-reduce then puts the replicas' pieces together
        pieces[self._row].copy_(total)

    def reduce_alone(self, gradient: torch.Tensor) -> None:
        """On one process FSDP calls no reduce-scatter, but it does call this hook."""
        if (stream := devices.current_stream(gradient.device)) is not None:
            # The buffer belongs to another stream, which could reuse it for the next unit while this one reads it.
            gradient.record_stream(stream)
        self(gradient, gradient)

    def _next_tree(self) -> tuple[Round, reduction_tree.Adder[torch.Tensor]]:
        if not self.takes_turns:
            return Round(0, self.processes), reduction_tree.Adder(self.processes, torch.Tensor.add_)
        if self._round is None:
            raise ReproError(
                "backward() reached a model of VirtualRanks outside its ranks.each() loop. Move it into the loop."
            )
        if self._round.number == 0:
            self._adders.append(reduction_tree.Adder(self._round.leaves, torch.Tensor.add_))
        elif self._calls == len(self._adders):
            raise ReproError(UNEVEN)
        self._calls += 1
        return self._round, self._adders[self._calls - 1]

    def _leaves_of(self, now: Round, row: int) -> range:
        first = now.number * self.processes + row * self._width
        return range(first, min(first + self._width, now.leaves))

    def _fold(self, now: Round, slices: torch.Tensor) -> list[tuple[range, torch.Tensor]]:
        """The fewest subtrees of the leaves in this process's shard group."""
        adder: reduction_tree.Adder[torch.Tensor] = reduction_tree.Adder(now.leaves, torch.Tensor.add_)
        for leaf, value in zip(self._leaves_of(now, self._row), slices):
            adder.push(reduction_tree.leaf(leaf), value)
        return adder.stack

    def _exchange(
        self, now: Round, own: list[tuple[range, torch.Tensor]], pieces: Sequence[torch.Tensor]
    ) -> list[tuple[range, torch.Tensor]]:
        """Under hybrid sharding, each replica collects one piece of every group's subtrees."""
        nodes = [reduction_tree.subtrees(self._leaves_of(now, row), now.leaves) for row in range(self._height)]
        cut, mine = [value.tensor_split(self._height) for _, value in own], pieces[self._row]
        given = torch.cat([mine[:0], *(parts[row] for row in range(self._height) for parts in cut)])
        every = [node for theirs in nodes for node in theirs]
        landed = mine.new_empty(len(every), len(mine))
        sizes = [len(theirs) * len(mine) for theirs in nodes], [len(own) * len(piece) for piece in pieces]
        _all_to_all(landed.view(-1), given, self._replicas, sizes)
        return list(zip(every, landed))


def is_pinned(model: torch.nn.Module) -> bool:
    units = private.fsdp_units(model)
    return bool(units) and all(unit in _reducers for unit in units)


def covers_all_shards(model: torch.nn.Module) -> bool:
    """Whether reducers make all sums of its sharded parameters. Tensor parallelism has sums of its own."""
    processes = {
        id(parameter): _reducers[unit].processes
        for unit in private.fsdp_units(model)
        if unit in _reducers
        for parameter, _ in private.fsdp_parameters(unit)
    }
    shards: list[Any] = [one for one in model.parameters() if is_sharded(one)]
    return all(processes.get(id(one)) == one.device_mesh.size() for one in shards)


def _obstacle(unit: torch.nn.Module) -> str | None:
    """Why a unit cannot be pinned, and the remedy."""
    if not hasattr(unit, "set_custom_reduce_scatter"):
        return f"Pinning a sharded model needs torch 2.9 or later, and this is {torch.__version__}."
    shards, replicas = private.fsdp_groups(unit)
    if replicas is not None and replicas.size() > 1 and (shards is None or shards.size() == 1):
        return (
            "This model is replicated and not sharded, and FSDP then reduces it in its own order. Shard it over "
            "at least 2 processes, or leave fully_shard out."
        )
    if private.fsdp_has_several_meshes(unit):
        return "An FSDP unit has parameters on several meshes. Call fully_shard for each mesh's modules apart."
    if private.fsdp_has_all_reduce_hook(unit):
        return "This sharded model has an all-reduce hook, and the pinned reduction needs that place. Remove the hook."
    return None


def _install(unit: Any) -> None:
    reducer = _reducers[unit] = Reducer(*private.fsdp_groups(unit))
    unit.set_custom_reduce_scatter(reducer)
    unit.set_force_sum_reduction_for_comms(True)
    if reducer.processes == 1:
        unit.set_all_reduce_hook(reducer.reduce_alone)


def pin(model: torch.nn.Module) -> list[Reducer]:
    """Give each of the model's FSDP units a reducer that takes the mean, and return those. This is not collective."""
    units = private.fsdp_units(model)
    waiting = [unit for unit in units if unit not in _reducers or not _reducers[unit].takes_mean]
    for unit in waiting:
        if obstacle := _obstacle(unit):
            raise ReproError(obstacle)
        if private.fsdp_has_divisor(unit):
            raise ReproError(
                "This sharded model has a gradient divide factor, and the pinned reduction takes the mean itself. "
                "Remove that, and scale the loss instead."
            )
    for unit in waiting:
        _install(unit)
        unit.set_gradient_divide_factor(1.0)
        _reducers[unit].takes_mean = True
    return [_reducers[unit] for unit in units]


def left_to_nccl(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The units whose gradients NCCL adds, in an order that depends on the hosts."""

    def adds_over_nccl(unit: torch.nn.Module) -> bool:
        kind = private.fsdp_device(unit).type
        groups = [group for group in private.fsdp_groups(unit) if group is not None and group.size() > 1]
        return any(devices.backends(group).get(kind) == "nccl" for group in groups)

    return [unit for unit in private.fsdp_units(model) if unit not in _reducers and adds_over_nccl(unit)]


def pin_over_nccl(model: torch.nn.Module) -> str | None:
    """Pin what NCCL would add, and keep what the script has set up itself. Return why a unit was left out, if any."""
    reason = None
    for unit in left_to_nccl(model):
        if obstacle := _obstacle(unit):
            reason = obstacle
        elif private.fsdp_has_custom_reduce_scatter(unit):
            reason = "It has a reduce-scatter of its own. To replace that, call dist_repro.torch.pin_reduction(model)."
        else:
            _install(unit)
    return reason
