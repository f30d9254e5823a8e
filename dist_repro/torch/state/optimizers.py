"""torch's optimizers and their learning rate schedulers in a run's `state`."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Callable, TypedDict, cast

import torch

from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer, Step
from dist_repro.state import hyperparameters
from dist_repro.state.attributes import Boundary
from dist_repro.state.entries import Entry, check_shapes
from dist_repro.state.hyperparameters import Override, Settings
from dist_repro.torch.state.gradients import SavedGradients, Updates
from dist_repro.torch.state.tensors import is_sharded, placed_like

#: Options that choose a kernel, or that a scheduler derives from others.
_NO_SETTINGS = ("params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable")
#: A scheduler's attributes that follow from its progress or from the optimizer's rates.
_PROGRESS = ("last_epoch", "base_lrs", "best", "T_cur", "T_i")

#: A parameter group, or one parameter's state. Each optimizer chooses what they hold.
Table = dict[str, Any]


class _State(TypedDict):
    """What `Optimizer.state_dict()` returns. It knows parameters by their numbers."""

    state: dict[int, Table]
    param_groups: list[Table]


class _ZeroState(TypedDict):
    local: _State
    groups: list[Table]


#: See `OptimizerEntry.notes`.
_Notes = TypedDict(
    "_Notes",
    {"names": list[list[str]], "parameters": list[torch.Tensor], "gradients": SavedGradients, "on host": list[str]},
)


class _ZeroNotes(_Notes):
    ranks: int


def group_options(optimizer: torch.optim.Optimizer) -> list[Table]:
    """Return the parameter groups without their parameters."""
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def set_group_options(optimizer: torch.optim.Optimizer, options: list[Table]) -> None:
    for group, saved in zip(optimizer.param_groups, options):
        group.update(saved)


def check_numbered(what: str, saved: Sequence[torch.Tensor], present: Sequence[torch.Tensor]) -> None:
    """Do `check_shapes` for tensors that have no names."""
    check_shapes(*({f"{what} #{index}": value for index, value in enumerate(side)} for side in (saved, present)))


class OptimizerEntry(Entry, Observer):
    to_device = False

    def __init__(self, target: torch.optim.Optimizer) -> None:
        super().__init__(target)
        self.kind = f"torch optimizer {type(target).__name__}"
        #: By id, the name of each parameter that another entry saves. The others are saved here.
        self.names: Mapping[int, str] = {}
        #: Returns the ids of those of them that are still their entries'.
        self.still_held: Callable[[], Collection[int]] = lambda: self.names
        self.updates = Updates()
        self._first_groups = len(target.param_groups)
        #: Whether a resume has added groups, which the script may be about to add again.
        self._has_added = False
        self._weights: Mapping[str, object] = {}

    def follow_attributes(self, boundary: Boundary) -> None:
        super().follow_attributes(boundary)
        self._weights = boundary.names

    def before_step(self, step: Step) -> None:
        if self._has_added:
            self._has_added = False
            del self.target.add_param_group

    def roots(self) -> dict[str, object]:
        return {"": self.target}

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def _loose(self) -> list[torch.Tensor]:
        """The parameters that no other entry saves."""
        return [parameter for parameter in self.parameters() if id(parameter) not in self.names]

    def _labels(self) -> list[list[str]]:
        """The names of each group's parameters. A loose parameter goes by its number among those."""
        names = {**self.names, **{id(parameter): f"#{index}" for index, parameter in enumerate(self._loose())}}
        return [[names[id(parameter)] for parameter in group["params"]] for group in self.target.param_groups]

    def notes(self) -> _Notes:
        """Return the parameters' names, the loose parameters with their gradients, and what stays on the host."""
        loose = self._loose()
        notes: Any = {
            "names": self._labels(),
            "parameters": [parameter.detach() for parameter in loose],
            "gradients": self.updates.capture(loose),
            "on host": self._on_host(),
        }
        if len(self.target.param_groups) > self._first_groups:
            notes["first groups"] = self._first_groups
        if orphans := self._orphans():
            notes["orphans"] = orphans
        return cast(_Notes, notes)

    def _orphans(self) -> list[str]:
        """The parameters that it has, and that their models have since replaced."""
        lost = (set(map(id, self.parameters())) & self.names.keys()).difference(self.still_held())
        return sorted(self.names[key] for key in lost)

    def differences(self, notes: Any) -> list[str]:
        orphans = sorted(set((notes or {}).get("orphans", ())) - set(self._orphans()))
        return [
            f"no longer trained {name}, since the saved run had put another Parameter in its place. Change a parameter "
            "in place, as with copy_() or requires_grad_(False)."
            for name in orphans[:1]
        ]

    def _on_host(self) -> list[str]:
        """The names of state that stays on the CPU beside a parameter on a device, as NAdam's `mu_product` does."""
        states = (self.target.state.get(parameter, {}) for parameter in self.parameters() if not parameter.is_cpu)
        return sorted({name for state in states for name, v in state.items() if torch.is_tensor(v) and v.is_cpu})

    def _states(self) -> list[Table]:
        return [self.target.state.get(parameter, {}) for parameter in self.parameters()]

    def _tables(self) -> list[Table]:
        return [*self.target.param_groups, *self._states()]

    def fingerprinted(self) -> list[object]:
        rates = [group.get("lr") for group in self.target.param_groups]
        return [rates, [parameter.detach() for parameter in self._loose()]]

    def check(self, state: Any, *, exact: bool) -> None:
        then, now = (
            [len(group["params"]) for group in side] for side in (state["param_groups"], self.target.param_groups)
        )
        if any(ours != theirs for ours, theirs in zip(then, now)) or len(then) < self._first_groups:
            raise ReproError(f"its groups had {then} parameters and have {now}. Add the same groups before resuming.")

    def _groups_to_add(self, notes: Any) -> list[list[object]]:
        """The parameters of each group that training had added, and that the script has not added yet."""
        later = notes["names"][len(self.target.param_groups) :]
        by_name = {self.names.get(id(weight)): weight for weight in self._weights.values()} if later else {}
        was_there = notes.get("first groups", len(notes["names"])) > len(self.target.param_groups)
        if was_there or not all(name in by_name for group in later for name in group):
            then, now = ([len(group) for group in side] for side in (notes["names"], self._labels()))
            raise ReproError(f"its groups had {then} parameters and have {now}. Add the same groups before resuming.")
        return [[by_name[name] for name in group] for group in later]

    def _match_groups(self, state: _State, notes: _Notes) -> None:
        """Add or drop the groups that training adds. Until the first step, adding one of them again does nothing."""
        optimizer, added = self.target, self._groups_to_add(notes)
        for group in optimizer.param_groups[len(notes["names"]) :]:
            for parameter in group["params"]:
                optimizer.state.pop(parameter, None)
        del optimizer.param_groups[len(notes["names"]) :]
        for parameters in added:
            optimizer.param_groups.append({**state["param_groups"][len(optimizer.param_groups)], "params": parameters})
        if added and not self._has_added:
            known, stock = {id(one) for group in added for one in group}, optimizer.add_param_group

            def add_param_group(group: Table) -> None:
                given = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
                if not all(id(one[1] if type(one) is tuple else one) in known for one in given):
                    stock({**group, "params": given})

            self._has_added, optimizer.add_param_group = True, add_param_group

    def check_notes(self, notes: _Notes | None) -> None:
        if notes is None:
            return
        for number, (then, now) in enumerate(zip(notes["names"], self._labels())):
            if others := sorted(set(then) ^ set(now)):
                raise ReproError(
                    f"its group {number} holds other parameters, such as {others[0]}. Group them as the saved run did."
                )
        self._groups_to_add(notes)
        check_numbered("its own parameter", notes["parameters"], self._loose())

    def _in_our_order(self, state: _State, saved_names: list[list[str]]) -> _State:
        """The saved state in this process's order of parameters, which differs each time if they come from a set."""
        groups: list[Table] = []
        for group, then, now in zip(state["param_groups"], saved_names, self._labels()):
            places = {name: place for place, name in enumerate(then)}
            lists: Table = {
                key: [group[key][places[name]] for name in now] for key in ("params", "param_names") if key in group
            }
            groups.append({**group, **lists})
        return {**state, "param_groups": groups}

    def _placed(self, state: _State) -> _State:
        """The saved state, with any whole moments cut as their parameters are sharded."""
        owners = dict(zip((index for group in state["param_groups"] for index in group["params"]), self.parameters()))
        if not any(map(is_sharded, owners.values())):
            return state
        tables = state["state"].items()
        placed = {index: {name: placed_like(v, owners.get(index)) for name, v in one.items()} for index, one in tables}
        return {**state, "state": placed}

    def load(self, state: Any, notes: _Notes | None, *, exact: bool) -> None:
        if notes is not None:
            self._match_groups(state, notes)
        self.stable = notes is None or notes["names"] == self._labels()
        if notes is not None and not self.stable:
            state = self._in_our_order(state, notes["names"])
        state = self._placed(state)
        before, on_host = [dict(table) for table in self._tables()], notes["on host"] if notes else ()
        self._load_in_place(state)
        # torch has cast each floating tensor to its parameter's dtype, which rounds float32 moments.
        for saved_group, group in zip(state["param_groups"], self.target.param_groups):
            for index, parameter in zip(saved_group["params"], group["params"]):
                for name, saved in state["state"].get(index, {}).items():
                    loaded = self.target.state[parameter].get(name)
                    if name in on_host and torch.is_tensor(saved):
                        self.target.state[parameter][name] = saved
                    elif torch.is_tensor(saved) and torch.is_tensor(loaded) and saved.dtype != loaded.dtype:
                        self.target.state[parameter][name] = saved.to(loaded.device)
                    elif isinstance(saved, str):
                        self.target.state[parameter][name] = saved
        _reuse_memory(before, self._tables())
        self.load_remainder({}, notes)

    def load_remainder(self, buffers: Mapping[str, object], notes: _Notes | None) -> None:
        if notes is not None:
            for parameter, saved in zip(self._loose(), notes["parameters"]):
                parameter.detach().copy_(placed_like(saved, parameter))
            self.updates.restore(self._loose(), notes["gradients"])

    def _load_in_place(self, state: _State) -> None:
        """Load the state into the same dicts. torch replaces them, but a wrapped optimizer may share them."""
        own = vars(self.target)
        groups, table = own.get("param_groups"), own.get("state")
        self.target.load_state_dict(state)
        if groups is not None and own["param_groups"] is not groups:
            for group, loaded in zip(groups, own["param_groups"]):
                _refill(group, loaded)
            own["param_groups"] = groups
        if table is not None and own["state"] is not table:
            _refill(table, own["state"])
            own["state"] = table

    def settings(self) -> Settings:
        found = {}
        for number, group in enumerate(self.target.param_groups):
            options = {**group, "lr": group.get("initial_lr", group.get("lr"))}  # a scheduler has already moved "lr"
            for key, value in options.items():
                if key not in _NO_SETTINGS and hyperparameters.is_setting(value):
                    found[f".param_groups[{number}][{key!r}]"] = value
        return found

    def apply(self, override: Override) -> None:
        match = re.fullmatch(r"\.param_groups\[(\d+)\]\['(.*)'\]", override.name)
        assert match is not None
        group, key = self.target.param_groups[int(match[1])], match[2]
        if key == "lr" and override.then:  # the schedule keeps its shape
            group["lr"] = override.now if group["lr"] == override.then else group["lr"] * (override.now / override.then)
            key = "initial_lr"
        if key in group:
            group[key] = override.now


class ZeroEntry(OptimizerEntry):
    """torch's ZeroRedundancyOptimizer. Each rank saves the optimizer of its own parameters, so none is consolidated."""

    sharded = True

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if not isinstance(getattr(target, "optim", None), torch.optim.Optimizer):
            raise ReproError(
                "steps inside DDP's backward pass, where its state cannot be saved. Leave overlap_with_ddp out."
            )
        self._local = OptimizerEntry(target.optim)

    def roots(self) -> dict[str, object]:
        return {}

    def state(self) -> _ZeroState:
        return {"local": self._local.state(), "groups": group_options(self.target)}

    def check(self, state: _ZeroState, *, exact: bool) -> None:
        self._local.check(state["local"], exact=exact)

    def load(self, state: _ZeroState, notes: _Notes | None, *, exact: bool) -> None:
        self._local.load(state["local"], None, exact=exact)
        set_group_options(self.target, state["groups"])
        self.load_remainder({}, notes)

    def notes(self) -> _ZeroNotes:
        return {**super().notes(), "ranks": self.target.world_size}

    def check_notes(self, notes: Any) -> None:
        if notes["ranks"] != self.target.world_size or notes["names"] != self._labels():
            raise ReproError(
                "its parameters were divided in another way among the ranks. Keep their order, and the number of ranks."
            )
        super().check_notes(notes)

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        return "a part of its state"


def _reuse_memory(before: list[Table], loaded: list[Table]) -> None:
    """Write into the tensors that were there, which a CUDA graph may have captured: moments, or a learning rate."""
    slots: dict[int, list[tuple[torch.Tensor, Table, str]]] = {}
    for then, now in zip(before, loaded):
        for name, old in then.items():
            if _is_dense(old) and _is_dense(now.get(name)) and _form(old) == _form(now[name]):
                slots.setdefault(old.data_ptr() or id(old), []).append((old, now, name))
    for sharing in slots.values():
        # Groups may share one learning rate. Memory that is shared can hold only one saved value.
        first, *others = [table[name] for _, table, name in sharing]
        if all(torch.equal(first, other) for other in others):
            for old, table, name in sharing:
                old.detach().copy_(table[name])
                table[name] = old


def _is_dense(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.stride()


def _refill(table: dict[object, object], contents: dict[object, object]) -> None:
    if table is not contents:
        table.clear()
        table.update(contents)


class SchedulerEntry(Entry):
    """A scheduler. Functions in its state are not saved, since a new instance has them too."""

    def __init__(self, target: object) -> None:
        super().__init__(target)
        self.kind = f"torch scheduler {type(target).__name__}"
        self._first = self._options()

    def state(self) -> object:
        return _without_code(self.target.state_dict())

    def fingerprinted(self) -> list[object]:
        return [getattr(self.target, "last_epoch", None)]

    def _options(self) -> dict[str, tuple[Any, str, object]]:
        """By path, each option's owner, name and value, also in the schedulers that this one is made of."""
        found, owners = {}, [("", self.target)]
        for path, owner in owners:
            for name, value in vars(owner).items():
                if isinstance(value, list) and value and all(hasattr(item, "optimizer") for item in value):
                    owners += [(f"{path}.{name}[{index}]", item) for index, item in enumerate(value)]
                elif name not in _PROGRESS and "last_lr" not in name and not callable(value):
                    found[f"{path}.{name}"] = owner, name, copy.deepcopy(value) if _is_small(value) else None
        return found

    def settings(self) -> Settings:
        found = {path: value for path, (_, _, value) in self._first.items() if value is not None}
        if hyperparameters.is_setting(getattr(self.target, "base_lrs", None)):
            found[".base_lrs"] = list(self.target.base_lrs)
        return found

    def apply(self, override: Override) -> None:
        if override.name == ".base_lrs":
            for owner in {id(owner): owner for owner, _, _ in self._first.values()}.values():
                owner.base_lrs = list(override.now)
        else:
            owner, name, _ = self._first[override.name]
            setattr(owner, name, copy.deepcopy(override.now))


def _is_small(value: Any) -> bool:
    """A setting, or a few of them, such as the milestones of MultiStepLR or the phases of OneCycleLR."""
    if type(value) in (dict, Counter):
        return len(value) <= 64 and all(map(hyperparameters.is_setting, [*value, *value.values()]))
    return hyperparameters.is_setting(value) or (
        type(value) is list and len(value) <= 64 and all(map(_is_small, value))
    )


def _without_code(state: object) -> object:
    if type(state) is dict:
        return {name: _without_code(value) for name, value in state.items() if not callable(value)}
    return [_without_code(item) for item in state] if type(state) is list else state
