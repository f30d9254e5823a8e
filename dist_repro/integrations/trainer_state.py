"""What training changes in a Hugging Face trainer and its callbacks, and the trainer's checkpoints leave out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Callable

from dist_repro import objects
from dist_repro.integrations import private
from dist_repro.state import signatures
from dist_repro.state.attributes import Attributes, Boundary
from dist_repro.state.entries import Entry

#: The stock Trainer's public attributes of plain types that it changes, and sets again at a resume.
_STOCK = ("current_flos", "current_gradient_accumulation_steps", "is_in_train", "train_dataset", "eval_dataset")


class _Exempt:
    def __init__(self, rule: Callable[[str], bool]) -> None:
        self._rule = rule

    def __contains__(self, name: str) -> bool:
        return self._rule(name)


def _plain_attributes(owner: object, *, public: bool) -> object:
    """An object that shares the owner's numbers, texts, arrays and containers, but does not lead to its parts."""
    values, exempt = vars(owner), objects.exempt_names(type(owner), vars(owner))

    def is_exempt(name: str) -> bool:
        value = values[name]
        plain = type(value) in signatures.SCALARS or type(value) in signatures.CONTAINERS or signatures.is_array(value)
        return not plain or name in exempt or (public and (name.startswith("_") or name in _STOCK))

    view = type("View", (), {objects.EXEMPT: _Exempt(is_exempt), "__module__": "__main__"})()
    view.__dict__ = values
    return view


def _may_steer_training(callback: object) -> bool:
    """Whether a callback may change training. The library's own do only if they have a state to export."""
    return objects.package_of(type(callback).__module__) not in ("transformers", "dist_repro") or hasattr(
        callback, "state"
    )


class TrainerEntry(Entry):
    kind = "transformers.Trainer"
    comparable = stable = False

    def __init__(self, trainer: object, callbacks: Iterable[object]) -> None:
        super().__init__(trainer)
        self._roots, seen = {"": _plain_attributes(trainer, public=True)}, Counter[str]()
        for callback in filter(_may_steer_training, callbacks):
            seen[name := type(callback).__name__] += 1
            self._roots[f"[{name} {seen[name]}]"] = _plain_attributes(callback, public=False)

    def follow_attributes(self, boundary: Boundary) -> None:
        self.attributes = Attributes(self._roots, boundary)

    def state(self) -> dict[str, object]:
        return {name: getattr(self.target, name) for name in private.generation_buffers(self.target)}

    def load(self, state: Any, notes: object, *, exact: bool) -> None:
        if exact:
            vars(self.target).update(state)
