"""torch's learning rate schedulers in a run's `state`."""

from __future__ import annotations

import copy
from collections import Counter
from typing import Any

from dist_repro.state import hyperparameters
from dist_repro.state.entries import Entry
from dist_repro.state.hyperparameters import Override, Settings

#: A scheduler's attributes that follow from its progress or from the optimizer's rates.
_PROGRESS = ("last_epoch", "base_lrs", "best", "T_cur", "T_i")


def _without_code(state: Any) -> Any:
    if type(state) is dict:
        return {name: _without_code(value) for name, value in state.items() if not callable(value)}
    return [_without_code(item) for item in state] if type(state) is list else state


class SchedulerEntry(Entry):
    """A scheduler. Functions in its state are not saved, since a new instance has them too."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.kind = f"torch scheduler {type(target).__name__}"
        self._first = self._options()

    def state(self) -> Any:
        return _without_code(self.target.state_dict())

    def fingerprinted(self) -> Any:
        return [getattr(self.target, "last_epoch", None)]

    def schedule_step(self) -> int | None:
        count = getattr(self.target, "last_epoch", None)
        if count is None or type(count) is int:
            return count
        return 0  # `step(epoch)` may have made it a fraction

    def _options(self) -> dict[str, tuple[Any, str, Any]]:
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
        return {**found, ".base_lrs": list(self.target.base_lrs)} if _has_plain_rates(self.target) else found

    def apply(self, override: Override) -> None:
        if override.name == ".base_lrs":
            for owner in {id(owner): owner for owner, _, _ in self._first.values()}.values():
                owner.base_lrs = list(override.now)
        else:
            owner, name, _ = self._first[override.name]
            setattr(owner, name, copy.deepcopy(override.now))


def _has_plain_rates(scheduler: Any) -> bool:
    return hyperparameters.is_setting(getattr(scheduler, "base_lrs", None))


def _is_small(value: Any) -> bool:
    """A setting, or a few of them, such as the milestones of MultiStepLR or the phases of OneCycleLR."""
    if type(value) in (dict, Counter):
        return len(value) <= 64 and all(map(hyperparameters.is_setting, [*value, *value.values()]))
    return hyperparameters.is_setting(value) or (
        type(value) is list and len(value) <= 64 and all(map(_is_small, value))
    )
