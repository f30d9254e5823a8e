"""Notices that the script now starts with other settings than the saved run did, which loading would overrule."""

from __future__ import annotations

from typing import Any, NamedTuple

#: By a name for messages, a number, a text, a flag or a short list of those.
Settings = dict[str, object]


class Override(NamedTuple):
    name: str
    #: What the saved run started with, and what this one did.
    then: Any
    now: Any


def is_setting(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= 64 and all(type(item) in (bool, int, float, str) for item in value)
    return type(value) in (bool, int, float, str)


def looks_typed(value: object) -> bool:
    """Whether a person may have typed the value. A time, a process id or a run's name differs in every launch."""
    return type(value) is bool or (type(value) in (int, float) and len(repr(value)) <= 9)


def overrides(then: Settings, now: Settings) -> list[Override]:
    return [
        Override(name, then[name], now[name]) for name in then if name in now and repr(then[name]) != repr(now[name])
    ]


def warning(found: list[Override]) -> str:
    listed = "; ".join(f"{one.name} was {one.then!r} and is {one.now!r}" for one in found[:8])
    return (
        f"The script has other hyperparameters than the saved run started with: {listed}. This run goes on with the "
        "checkpoint's values. To keep the new ones, call run.resume(new_hyperparameters=True)."
    )
