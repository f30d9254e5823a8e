"""The point of the script at which a checkpoint was made, as the checkpoint records it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypedDict

from dist_repro import objects
from dist_repro.process.flow import Loop
from dist_repro.run.scopes import Scope
from dist_repro.state import signatures
from dist_repro.state.changes import Change
from dist_repro.trace import fingerprints

#: A step was beginning; the loop around the steps was about to take its next item; a loop further out was.
STEP, BATCH, OUTER = "step", "batch", "outer"
#: A loop over something that is computed from one of these finds its own way back.
OF_STEPS = ("position", "resume", "steps_done")


class SavedMoment(TypedDict):
    level: str
    #: The name of that loop.
    loop: str
    #: By loop and name, the targets of the `for` loops that were open.
    targets: dict[str, dict[str, object]]
    #: The loops among them whose targets were still those of the round before.
    between: list[str]
    #: The variables and attributes that the code on the way to that point assigns. They are put back only there.
    late: list[str]
    #: The variables that the loop was reading its items from. They are refilled in place.
    iterated: list[str]
    #: What the rest of the loop's body would have changed.
    skipped: list[str]
    #: The numbers inside the `enumerate` and `islice` objects around the loop, where its targets do not show them.
    counts: list[list[int]]


class ScriptState(NamedTuple):
    """What a checkpoint holds of the script itself. With a trainer's loop there is none."""

    moment: SavedMoment | None = None
    variables: dict[str, Change] = {}  # noqa: RUF012 (nothing changes it)
    #: Why the run must stop, if training has changed something that cannot be saved.
    refusal: str | None = None


def _shown(value: object) -> object:
    """A number or a short text as itself, and any other value as a list of its fingerprint."""
    if signatures.is_number(value) and float(value).is_integer():  # type: ignore[arg-type]
        return int(value)  # type: ignore[call-overload]
    return [fingerprints.of(value).result()]


def targets_of(scope: Scope, loop: Loop, exempt: Collection[str], *, only_numbers: bool) -> dict[str, object]:
    """The values of a loop's targets. One that the body assigns says nothing of the loop."""
    values, found = scope.read(), {}
    for target in set(loop.targets) - scope.flow.assigned_in(loop) - set(exempt):
        first, *attributes = target.split(".")
        value = values.get(first)
        for name in attributes:
            value = objects.attributes_of(value).get(name)
        if first in values and (signatures.is_number(value) or not only_numbers):
            found[target] = _shown(value)
    return {target: found[target] for target in loop.targets if target in found}


def finds_its_way(scope: Scope, loop: Loop, names: Collection[str]) -> bool:
    return not loop.source.isdisjoint([*names, *scope.flow.derived_from(names)])


def has_sliding_range(scopes: Sequence[Scope]) -> bool:
    """Whether the script computes both ends of a range from the steps done. Its values alone cannot tell that."""
    for scope in scopes:
        names = {*OF_STEPS, *scope.flow.derived_from(OF_STEPS)}
        for statement in (one for one in scope.flow.statements if "range" in one.mentions):
            if sum(not names.isdisjoint(chain) for chain in statement.chains) > 1:
                return True
    return False


def differing_targets(saved: SavedMoment, scopes: Sequence[Scope], exempt: Collection[str]) -> Iterator[str]:
    """Describe each open loop that does not stand where the saved one did. A loop at its head has no item yet."""
    for scope in scopes:
        for loop in scope.loops[: -1 if scope.is_at_head else None]:
            then = saved["targets"].get(scope.name_of(loop), {})
            now = targets_of(scope, loop, exempt, only_numbers=False) if then else {}
            moves_on = scope.name_of(loop) in saved["between"]
            for name in [name for name in then if name in now]:
                is_read = name.partition(".")[0] in scope.flow.names
                counts_what_is_left = not is_read and finds_its_way(scope, loop, ("epoch", *OF_STEPS))
                if not counts_what_is_left and _differs(loop, then[name], now[name], moves_on=moves_on):
                    yield _describe(scope, loop, name, then[name], now[name], moves_on=moves_on)


def _differs(loop: Loop, then: object, now: object, *, moves_on: bool) -> bool:
    if not moves_on:
        return then != now
    counts = not loop.source.isdisjoint(("range", "trange", "count", "enumerate"))
    return counts and type(then) is int and type(now) is int and now <= then and now in (0, 1)


def _describe(scope: Scope, loop: Loop, name: str, then: object, now: object, *, moves_on: bool) -> str:
    where = "" if scope.is_module else f" in {scope.flow.code.co_name}()"
    change = "has another value than"
    if type(then) is int and type(now) is int:
        change = f"is {now}, and was {'past' if moves_on else 'at'} {then}"
    remedy = "Give run.steps() all that it loops over, as in `for i, batch in run.steps(enumerate(loader)):`."
    if type(now) is int and len(loop.targets) == 1:
        remedy = (
            f"For epochs, write `for {name} in run.epochs(total):`. For steps, give run.steps() a total or the range."
        )
    return f"`{name}`{where} {change} when the checkpoint was saved, so its loop has not found its way back. {remedy}"
