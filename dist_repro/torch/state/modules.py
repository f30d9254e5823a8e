"""torch's models and single tensors in a run's `state`."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

import torch

from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer, Step
from dist_repro.rng import keras_seeds
from dist_repro.state.attributes import Changes
from dist_repro.state.entries import ArrayEntry, Entry, check_shapes
from dist_repro.torch import private
from dist_repro.torch.reduction import ddp_hook, fsdp_hook
from dist_repro.torch.state import arrangements
from dist_repro.torch.state.gradients import SavedGradients, Updates
from dist_repro.torch.state.inspector import OnWrapper
from dist_repro.torch.state.private import comm_hook_states, unreduced_gradients
from dist_repro.torch.state.tensors import is_sharded, placed_like
from dist_repro.torch.state.weights import Sample, Sampler, by_shard, count_non_finite
from dist_repro.torch.virtual import trainable
from dist_repro.torch.wrappers import (
    bare,
    buffer_syncs,
    ddp_in,
    holds_attributes,
    is_compiled,
    plain_name,
    set_buffer_syncs,
)


class _TensorNotes(TypedDict):
    gradients: SavedGradients


class _RareNotes(TypedDict, total=False):
    #: The buffers that training has added, or given another shape.
    reshaped: list[str]
    #: The weights that training has laid out otherwise, or made to share memory or stop sharing it.
    arranged: dict[str, arrangements.Arrangement]


class _ModuleNotes(_TensorNotes, _RareNotes):
    #: See `wrappers.buffer_syncs`.
    sync_buffers: list[bool]


def _form(value: object) -> object:
    return (value.dtype, tuple(value.shape)) if isinstance(value, torch.Tensor) else None


class ModuleEntry(Entry, Observer):
    """A model. It is stored under the names of the bare model, so that it loads with or without wrappers."""

    kind = "torch.Module"
    to_device = False
    replicated = True

    def __init__(self, target: torch.nn.Module) -> None:
        super().__init__(target)
        self.wrappers = ddp_in(target)
        self.virtual_ranks = next(filter(None, map(trainable.counts.get, target.modules())), None)
        self.updates = Updates()
        self.bare = bare(target)
        self._training_in_steps = self.bare.training
        self._sampler: Sampler | None = None
        self._first_buffers = self._buffer_forms()
        #: The buffers that do not fit the state that was checked last, which is right if training has made them so.
        self._misfits: tuple[set[str], ReproError] | None = None
        self._fsdp_units = private.fsdp_units(self.bare)
        self.follow_weights({})

    def follow_weights(self, earlier: Mapping[str, Entry]) -> None:
        self._earlier = {name: other for name, other in earlier.items() if isinstance(other, ModuleEntry)}
        self._first_arrangements = arrangements.of(self._with_earlier())

    def _with_earlier(self) -> dict[str, Any]:
        if self._fsdp_units:  # FSDP moves weights as it works
            return {}
        others = self._earlier.items()
        return {
            f"{prefix}:{name}": one for prefix, other in others for name, one in other.named().items()
        } | self.named()

    def _rearranged(self) -> dict[str, arrangements.Arrangement]:
        now, first = arrangements.of(self._with_earlier()), self._first_arrangements
        return {
            name: now[name] for name in self.named() if name in now and now[name] != first.get(name, arrangements.PLAIN)
        }

    def _arrange(self, wanted: Mapping[str, arrangements.Arrangement]) -> None:
        if not wanted:
            return
        weights, buffers = self._with_earlier(), self.buffers()
        present = arrangements.of(weights)
        for name in (name for name in wanted if present.get(name, wanted[name]) != wanted[name]):
            layout, owner = wanted[name]
            new = arrangements.arranged(weights[name], layout, weights.get(owner or ""))
            if name in buffers:  # the same tensor may be another buffer too
                *above, own = name.split(".")
                setattr(bare(functools.reduce(getattr, above, self.bare)), own, new)
                weights[name] = new
            else:
                weights[name].data = new

    def before_step(self, step: Step) -> None:
        for wrapper in self.wrappers:
            ddp_hook.warm_up(wrapper)

    def after_step(self, step: Step) -> None:
        self._training_in_steps = self.bare.training
        if self._fsdp_units and not self.virtual_ranks:  # a save waits until the gradients are where we can read them
            step.may_save &= all(one is None for unit in self._fsdp_units for one in unreduced_gradients(unit))

    def roots(self) -> dict[str, object]:
        states = [state for wrapper in self.wrappers for state in comm_hook_states(wrapper)]
        # A compiled one comes last, so that the others have the same names without it.
        wrappers = sorted(filter(holds_attributes, self.target.modules()), key=private.wraps_compiled)
        return {
            "": self.bare,
            **{f".<state of hook {index}>": state for index, state in enumerate(states)},
            **{f".<wrapper {index}>": OnWrapper(wrapper) for index, wrapper in enumerate(wrappers)},
        }

    def is_meter(self) -> bool:
        return next(self.bare.parameters(), None) is None

    def covered(self) -> list[object]:
        return list(self.bare.modules())

    def changed_attributes(self, *, by_hand: bool) -> Changes:
        """The changed attributes, without the eval mode of a model that the script saves while it evaluates.

        Scripts often save between `eval()` and `train()`, and the second would not run after a resume.
        """
        changes = super().changed_attributes(by_hand=by_hand)
        if by_hand and self._training_in_steps and not self.bare.training:
            return changes._replace(values={k: v for k, v in changes.values.items() if not k.endswith(".training")})
        return changes

    def _parameters(self) -> list[torch.Tensor]:
        return [value for value in self.named().values() if isinstance(value, torch.nn.Parameter)]

    def sample(self, *, anew: bool = False) -> Sample:
        if anew or self._sampler is None:
            self._sampler = Sampler(self._parameters())
        return self._sampler.take()

    def count_non_finite(self) -> int:
        return count_non_finite(self._parameters(), list(self.buffers().values()))

    def fingerprinted(self) -> list[object]:
        return list(self.named().values())

    def named(self) -> dict[str, Any]:
        """Return the live parameters and buffers, and any extra state, by their names in the bare model."""
        return {plain_name(name): value for name, value in self.bare.state_dict(keep_vars=True).items()}

    def state(self) -> dict[str, object]:
        if any(map(torch.nn.parameter.is_lazy, self.named().values())):
            raise ReproError(
                f"{type(self.bare).__name__} has lazy parameters with no shape yet. Pass one batch through it, "
                "inside dist_repro.shared('setup'), before making the Run."
            )
        return {plain_name(name): value for name, value in self.bare.state_dict().items()}

    def weights(self) -> dict[str, list[torch.Tensor]]:
        seeds = keras_seeds.keyed_states()
        return by_shard(parameter for parameter in self._parameters() if id(parameter) not in seeds)

    def notes(self) -> _ModuleNotes:
        gradients = self.updates.capture(self.bare.parameters())
        notes = _ModuleNotes(sync_buffers=buffer_syncs(self.wrappers), gradients=gradients)
        if reshaped := [name for name, form in self._buffer_forms().items() if form != self._first_buffers.get(name)]:
            notes["reshaped"] = reshaped
        if arranged := self._rearranged():
            notes["arranged"] = arranged
        return notes

    def _buffer_forms(self) -> dict[str, object]:
        named = self.bare.named_buffers(remove_duplicate=False)
        return {plain_name(name): _form(buffer) for name, buffer in named if not torch.nn.parameter.is_lazy(buffer)}

    def _reshape_buffers(self, state: Mapping[str, Any]) -> None:
        """Give the buffers that training adds, drops or lets grow the forms that they had."""
        buffers, named = self.buffers(), self.named()
        for name in [*buffers, *(name for name in state if name not in named)]:
            saved, (above, _, own) = state.get(name), name.rpartition(".")
            if _form(saved) != _form(buffers.get(name)):
                owner = functools.reduce(getattr, filter(None, above.split(".")), self.bare)
                if saved is None:
                    delattr(owner, own)
                elif not private.loads_for_itself(owner) or name not in buffers:
                    device = buffers[name].device if name in buffers else next(iter(named.values()), saved).device
                    bare(owner).register_buffer(own, torch.empty_like(saved, device=device))

    def facts(self) -> dict[str, bool]:
        return {"compiled": is_compiled(self.target), "pinned": self.is_pinned()}

    def is_pinned(self) -> bool:
        return bool(self.virtual_ranks) or any(map(ddp_hook.is_pinned, self.wrappers)) or fsdp_hook.is_pinned(self.bare)

    def check(self, state: Mapping[str, Any], *, exact: bool) -> None:
        # A module that loads for itself may resize its buffers, as quantization observers do.
        resizing = {
            id(buffer)
            for module in self.bare.modules()
            if private.loads_for_itself(module)
            for buffer in module.buffers(recurse=False)
        }
        present = self.named()
        expected = {name: ... if id(value) in resizing else value for name, value in present.items()}
        self._misfits = None
        try:
            check_shapes(state, expected)
        except ReproError as error:
            misfits = {
                name
                for name in state
                if expected.get(name) is not ... and _form(state[name]) != _form(present.get(name))
            }
            if not present.keys() <= state.keys():
                raise
            self._misfits = misfits, error
        for name, value in present.items():
            then, now = (side.placements if is_sharded(side) else "whole" for side in (state[name], value))
            if then != now and not (then == "whole" and self.virtual_ranks):
                raise ReproError(f"{name} was placed as {then} and is {now}. Shard it as the saved run did.")

    def check_notes(self, notes: _ModuleNotes) -> None:
        misfits, self._misfits = self._misfits, None
        if misfits and not misfits[0].issubset(notes.get("reshaped", ())):
            raise misfits[1]

    def load(self, state: Mapping[str, object], notes: Any, *, exact: bool) -> None:
        if "reshaped" in notes or self._buffer_forms() != self._first_buffers:
            self._reshape_buffers(state)
        self._arrange(notes.get("arranged", {}))
        present = self.bare.state_dict()
        renamed = OrderedDict((name, placed_like(state[plain_name(name)], now)) for name, now in present.items())
        private.copy_metadata(renamed, present)
        self.bare.load_state_dict(renamed)
        if exact and "frozen" in notes:  # as the first release recorded `requires_grad`
            frozen = set(notes["frozen"])
            for index, parameter in enumerate(self.bare.parameters()):
                parameter.requires_grad_(index not in frozen)
        self._load_notes(notes)

    def _load_notes(self, notes: _ModuleNotes) -> None:
        set_buffer_syncs(self.wrappers, notes["sync_buffers"])
        self.updates.restore(self.bare.parameters(), notes["gradients"])

    def buffers(self) -> dict[str, torch.Tensor]:
        known = {id(buffer) for buffer in self.bare.buffers()}
        return {name: value for name, value in self.named().items() if id(value) in known}

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        if self.virtual_ranks:
            return None
        reduced = bool(self.wrappers) and all(buffer_syncs(self.wrappers))
        if not reduced and self.updates.accumulating(self.bare.parameters()):
            return "gradients that are accumulating"
        if self.wrappers and all(wrapper.will_sync_module_buffers() for wrapper in self.wrappers):
            return None
        # Training does not read a norm layer's running statistics.
        own = [name for name in differing if name.rpartition(".")[2] not in ("running_mean", "running_var")]
        return f"a buffer {own[0]} of its own" if own else None

    def load_remainder(self, buffers: Mapping[str, torch.Tensor], notes: _ModuleNotes) -> None:
        self._arrange(notes.get("arranged", {}))
        present = self.buffers()
        for name, saved in buffers.items():
            present[name].detach().copy_(saved)
        self._load_notes(notes)


class TensorEntry(ArrayEntry):
    target: torch.Tensor

    def __init__(self, target: torch.Tensor) -> None:
        super().__init__(target)
        self.replicated = target.requires_grad
        self.updates = Updates()
        self._sampler = Sampler([target])

    def roots(self) -> dict[str, object]:
        return {"": self.target}

    def sample(self, *, anew: bool = False) -> Sample:
        return self._sampler.take()

    def count_non_finite(self) -> int:
        return count_non_finite([self.target])

    def notes(self) -> _TensorNotes | None:
        return {"gradients": self.updates.capture([self.target])} if self._has_gradient() else None

    def load(self, state: object, notes: Any, *, exact: bool) -> None:
        super().load(state, notes, exact=exact)
        if notes is not None or self._has_gradient():
            self.updates.restore([self.target], notes["gradients"] if notes else {})

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        accumulating = self._has_gradient() and self.updates.accumulating([self.target])
        return "gradients that are accumulating" if accumulating else None

    def _has_gradient(self) -> bool:
        return self.target.is_leaf and self.target.grad is not None

    def state(self) -> torch.Tensor:
        return self.target.detach()  # anew each time, because `parameter.data = ...` gives it other memory

    def weights(self) -> dict[str, list[torch.Tensor]]:
        return by_shard([self.target])
