"""Notices a hook, layer or function that the saved run had made, and that the resumed one has not."""

from __future__ import annotations

from collections.abc import Iterator

from dist_repro.data.inbox import Inbox
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run.differences import Differences
from dist_repro.state import writing_back
from dist_repro.state.heap import CONTENTS
from dist_repro.state.registry import Registry, path


class ReplacedCode(Observer):
    def __init__(self, registry: Registry, inbox: Inbox, differences: Differences) -> None:
        self._registry, self._inbox, self._differences = registry, inbox, differences
        #: By entry and path, what is yet to be seen. None after the first step.
        self._expected: dict[str, dict[str, list[str]]] | None = None

    def restart(self) -> None:
        entries = self._registry.all_entries()
        saved = self._registry.replaced.items()
        self._expected = {name: dict(one) for name, one in saved if one and entries[name].attributes}

    def _unmet(self, name: str, expected: dict[str, list[str]], *, is_last: bool) -> Iterator[tuple[str, list[str]]]:
        attributes = self._registry.all_entries()[name].attributes
        assert attributes is not None
        now = attributes.changes()
        for place, (value, *beside) in expected.items():
            if not beside:
                is_met = now.expected.get(place) == [value]
            else:  # a flag is rightly unset for as long as what it stands for has not been made
                is_unmade = is_last and beside[0].removesuffix(CONTENTS) not in now.suspects
                is_met = is_unmade or repr(writing_back.value_at(attributes.heap, place)) == value
            if not is_met:
                yield place, [value, *beside]

    def before_step(self, step: Step) -> None:
        if self._expected is not None:
            self._registry.settle()
            self._expected = {n: dict(self._unmet(n, one, is_last=False)) for n, one in self._expected.items()}

    def after_step(self, step: Step) -> None:
        """After the first step the script has had its chance. A loader that steps do not read is of no account."""
        if self._expected is None or step.outcome is Outcome.RAISED:
            return
        expected, self._expected = self._expected, None
        idle = [name for name, entry in self._registry.loaders.items() if entry.reader.passes not in self._inbox.used]
        for name in (name for name, one in expected.items() if one and name not in idle):
            attributes = self._registry.all_entries()[name].attributes
            for place, saved in self._unmet(name, expected[name], is_last=True):
                # A loader that has taken another's place may serve only an evaluation, which no repeated step shows.
                is_loader = attributes is not None and attributes.heap.recipes.get(place)
                add = self._differences.add if is_loader else self._differences.add_unless_repeated
                add([_describe(name, place, *saved)])


def _describe(name: str, place: str, value: str, beside: str | None = None) -> str:
    if beside is not None:
        return (
            f"{path(name)}{place} was {value}. It was not restored, since it seemed to stand for {path(name)}{beside}, "
            "which a checkpoint cannot hold. Make that one before the Run."
        )
    return (
        f"The saved run had put {value.partition('[')[0]} into {path(name)}{place}, but a checkpoint holds no code. "
        "Make it after a resume too, as with `if epoch >= 3` in place of `if epoch == 3`. If it belongs to the "
        "launch, name it in its class's dist_repro_exempt."
    )
