"""Fingerprints of what a PyTorch script holds besides the weights that it trains."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim import lr_scheduler

from dist_repro.trace import fingerprints
from dist_repro.trace.fingerprints import Fingerprint
from dist_repro.verify.inside.variables import Variable
from dist_repro.verify.reports import SCHEDULE

#: For how many of its steps a scheduler is asked what it will do.
_FORECAST = 2000
_LOOKED_AT = 2000
_SCALER = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)


def _saved_buffers(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        named = module.named_buffers(recurse=False)
        yield from (buffer for name, buffer in named if name not in module._non_persistent_buffers_set)


def state(live: Sequence[Variable], known: Sequence[torch.Tensor], *, buffers: bool) -> dict[str, Fingerprint]:
    """The models that no optimizer updates, such as a moving average, and what adapts itself to the losses."""
    seen, found = set(map(id, known)), {}
    for name, value, _ in live:
        cls = type(value)
        if issubclass(cls, torch.nn.Module):
            tensors = [*value.parameters(), *(_saved_buffers(value) if buffers else ())]
            if own := [
                tensor for tensor in tensors if id(tensor) not in seen and not torch.nn.parameter.is_lazy(tensor)
            ]:
                seen.update(map(id, own))
                found[f"`{name}`"] = fingerprints.of(own)
        elif issubclass(cls, _SCALER) and value.is_enabled():
            found[f"`{name}`"] = fingerprints.of(value.state_dict())
        elif issubclass(cls, lr_scheduler.ReduceLROnPlateau):
            found[f"{SCHEDULE}`{name}`"] = fingerprints.of([value.best, value.num_bad_epochs, value.cooldown_counter])
    return found


def _address(value: Any) -> int | None:
    return value.data_ptr() if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_sparse else None


def apart_from(live: Sequence[Variable], compared: Sequence[object]) -> list[Variable]:
    """Leave out what only shows tensors that are compared anyway, as a `state_dict()` does."""
    modules = [value for _, value, _ in live if issubclass(type(value), torch.nn.Module)]
    held = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
    addresses = set(map(_address, [*compared, *held]))

    def shows(value: Any) -> bool:
        items = itertools.islice(dict.values(value), _LOOKED_AT) if issubclass(type(value), dict) else [value]
        found = {_address(item) for item in items} - {None}
        return bool(found) and found <= addresses

    return [one for one in live if not shows(one.value)]


def _forecast(scheduler: Any) -> object:
    """The coming rates. If they stay as they are for now, the scheduler's count decides when they change."""
    count, rates = getattr(scheduler, "last_epoch", None), []
    with warnings.catch_warnings(), suppress(Exception):  # some refuse to go past their end
        warnings.simplefilter("ignore")
        for _ in range(_FORECAST):
            scheduler.step()
            rates.append(tuple(float(group["lr"]) for group in scheduler.optimizer.param_groups))
        functions = getattr(scheduler, "lr_lambdas", None)
        if functions and all(one(0) == one(10**9) for one in functions):
            return rates  # they do not go by its count
    return count if len(set(rates)) == 1 else rates


def forecasts(live: Sequence[Variable]) -> dict[str, str]:
    """What each scheduler would do next. It steps them, so the script must not go on afterwards."""
    return {
        f"{SCHEDULE}`{name}`": fingerprints.of(_forecast(value)).result()
        for name, value, _ in live
        if issubclass(type(value), lr_scheduler.LRScheduler) and not isinstance(value, lr_scheduler.ReduceLROnPlateau)
    }
