"""Notices a layer, function or transform that the saved run had replaced, and that the resumed one has not."""

from __future__ import annotations

from dist_repro.data.inbox import Inbox
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run.differences import Differences
from dist_repro.state.registry import Registry, path


class ReplacedCode(Observer):
    def __init__(self, registry: Registry, inbox: Inbox, differences: Differences) -> None:
        self._registry, self._inbox, self._differences = registry, inbox, differences
        self._held: dict[tuple[str, str], object] = {}

    def restart(self) -> None:
        self._held = self._originals()  # the objects are held, so that no new one can get the id of an old one

    def _originals(self) -> dict[tuple[str, str], object]:
        return {
            (name, place): code
            for name, entry in self._registry.all_entries().items()
            if entry.attributes and (places := self._registry.replaced.get(name))
            for place, code in entry.attributes.originals(places).items()
        }

    def after_step(self, step: Step) -> None:
        """After the first step the script has had its chance. A loader that steps do not read is of no account."""
        if not self._held or step.outcome is Outcome.RAISED:
            return
        held, self._held = self._held, {}
        idle = [name for name, entry in self._registry.loaders.items() if entry.reader.passes not in self._inbox.used]
        self._differences.add_unless_repeated(
            f"The saved run had replaced {path(name)}{place}, but a checkpoint holds no code, so this run has the "
            "original. Replace it after a resume too, as with `if epoch >= 3` in place of `if epoch == 3`."
            for (name, place), code in self._originals().items()
            if name not in idle and held.get((name, place)) is code
        )
