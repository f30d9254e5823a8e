"""What training changes in a trainer and its callbacks, and the trainer's checkpoints leave out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Callable

from torch.nn import Module

from dist_repro import objects
from dist_repro.errors import ReproError
from dist_repro.integrations import listeners
from dist_repro.integrations.shadows import Shadow
from dist_repro.integrations.trainer_run import TrainerRun
from dist_repro.integrations.user_code import VARIABLES, UserCode, variables_of
from dist_repro.state import loader_draws, signatures
from dist_repro.state.attributes import Attributes, Boundary
from dist_repro.state.entries import Entry

#: Says, of an attribute's name and value, whether to follow it.
Rule = Callable[[str, object], bool]


def is_plain(value: object) -> bool:
    return type(value) in signatures.SCALARS or type(value) in signatures.CONTAINERS or signatures.is_array(value)


def is_setting(name: str, value: object) -> bool:
    return type(value) in signatures.SCALARS and not name.startswith("_")


def of_the_user(owner: object, also: Rule = lambda *_: False) -> Rule:
    """Follow what the user's own classes add to an object. `also` chooses among the library's attributes."""
    theirs = listeners.attributes_of_libraries(type(owner))
    return lambda name, value: name not in theirs or also(name, value)


def exempt(owner: object, names: Iterable[str]) -> None:
    """Add a library's own attributes to those that an object exempts."""
    own = objects.exempt_names(type(owner), vars(owner))
    vars(owner)[objects.EXEMPT] = tuple(sorted({*names, *(own if isinstance(own, Iterable) else ())}))


def by_label(callbacks: Iterable[object]) -> dict[str, object]:
    """Name callbacks by their classes, so that others may come and go between launches."""
    seen, found = Counter[str](), {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        found[f"[{name} {seen[name]}]"] = callback
    return found


class Part:
    """A trainer or one of its listeners, and which of its attributes are state."""

    def __init__(self, owner: object, follows: Rule) -> None:
        self.owner, self._follows = owner, follows
        self._exempt = objects.exempt_names(type(owner), vars(owner))
        #: The attributes that are saved in another way.
        self.elsewhere: set[str] = set()

    def __contains__(self, name: Any) -> bool:
        """Whether the attribute is exempt."""
        value = vars(self.owner).get(name)
        is_ours = isinstance(value, Shadow) or name in self.elsewhere
        return is_ours or name in self._exempt or not self._follows(name, value)

    def followed(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.owner).items() if name not in self}

    def view(self) -> object:
        """An object that shares the owner's attributes, and exempts those that are no state."""
        view = type("View", (), {objects.EXEMPT: _NoState(self), "__module__": "__main__"})()
        view.__dict__ = vars(self.owner)
        return view


class _NoState:
    """An attribute that starts as None counts only once it is set, since it may come to hold something exempt."""

    def __init__(self, part: Part) -> None:
        self._part, self._values = part, vars(part.owner)
        self._unset = {name for name, value in self._values.items() if value is None}

    def __contains__(self, name: str) -> bool:
        value = self._values.get(name)
        return name in self._part or (value is None and name in self._unset)


class TrainerEntry(Entry):
    """It must come first in `state`, so that no other entry's attributes lead into the trainer's machinery."""

    comparable = stable = False

    def __init__(
        self,
        trainer: object,
        kind: str,
        model: Module,
        parts: Mapping[str, Part],
        machinery: Iterable[object],
        whole: Collection[str],
    ) -> None:
        """`whole` names attributes of the trainer that are saved as they are."""
        super().__init__(trainer)
        self.kind, self.parts, self._whole = kind, parts, whole
        self._code = UserCode(model, [part.owner for part in parts.values()])
        self._machinery = [model, *machinery, *(part.owner for part in parts.values())]
        #: Where the trainer's loop stands. Its driver sets this before a save, and reads it after a resume.
        self.loop: Any = None
        #: Returns the loaders or datasets that it evaluates on. Given True, it first makes any that are not there.
        self.evaluation: Callable[[bool], Iterable[object]] = lambda _: ()
        self._first = {id(value): value for part in parts.values() for value in vars(part.owner).values()}

    def owners(self) -> Mapping[str, object]:
        return {label: part.owner for label, part in self.parts.items()}

    def follow_attributes(self, boundary: Boundary) -> None:
        boundary.entries.update(id(part) for part in self._machinery if part is not None)
        self._boundary = boundary
        views = {label: part.view() for label, part in self.parts.items()}
        self.attributes = Attributes({**views, VARIABLES: variables_of(self._code)}, boundary)

    def adopt_new_objects(self) -> None:
        """Save the models and the like that hooks have made as training began. They make them in every launch."""
        known = {*self._first, *self._boundary.entries, *self._boundary.covered}
        for part in self.parts.values():
            for name, value in part.followed().items():
                if id(value) not in known and hasattr(value, "load_state_dict"):
                    part.elsewhere.add(name)
        self._first = {}

    def _adopted(self) -> Iterator[tuple[str, Any]]:
        for label, part in self.parts.items():
            if not listeners.overrides(part.owner, "load_state_dict"):  # or it saves them itself
                found = ((f"{label}.{name}", getattr(part.owner, name, None)) for name in sorted(part.elsewhere))
                yield from ((path, value) for path, value in found if hasattr(value, "load_state_dict"))

    def state(self) -> dict[str, object]:
        whole = {name: getattr(self.target, name) for name in self._whole}
        adopted = {path: value.state_dict() for path, value in self._adopted()}
        draws = list(map(loader_draws.capture, self.evaluation(False)))
        return {**whole, "loop": self.loop, "adopted": adopted, "draws": draws}

    def load(self, state: Any, notes: object, *, exact: bool) -> None:
        self.loop, saved = state.get("loop"), state.get("adopted", {})
        present = dict(self._adopted())
        if exact and (missing := sorted(saved.keys() - present.keys())):
            raise ReproError(f"the saved run made {missing[0]} as training began. Make it in every launch.")
        for path in saved.keys() & present.keys():
            present[path].load_state_dict(saved[path])
        if exact and any(state.get("draws", ())):
            for source, draws in zip(self.evaluation(True), state["draws"]):
                loader_draws.restore(source, draws)
        if exact:
            vars(self.target).update({name: state[name] for name in self._whole if name in state})


def held(by_name: Mapping[str, object], hook: str, run: TrainerRun) -> dict[str, list[str]]:
    """Collective: for each listener that has this hook, the attributes that have a value on any rank."""

    def own() -> dict[str, list[str]]:
        hooked = {label: one for label, one in by_name.items() if listeners.overrides(one, hook)}
        return {
            label: [name for name, value in vars(one).items() if value is not None] for label, one in hooked.items()
        }

    def joined(by_rank: list[dict[str, list[str]]]) -> dict[str, list[str]]:
        labels = {label for theirs in by_rank for label in theirs}
        return {label: sorted({name for theirs in by_rank for name in theirs.get(label, ())}) for label in labels}

    found: dict[str, list[str]] = run.core.cluster.agree("Saving a checkpoint", own, joined)
    return found


def lacking(by_name: Mapping[str, object], saved: Mapping[str, list[str]]) -> list[Any]:
    """The listeners whose hook may have made something that no checkpoint holds, such as an open file."""
    return [
        one for label, one in by_name.items() if any(getattr(one, name, None) is None for name in saved.get(label, ()))
    ]
