"""Notices a layer, function or transform that the saved run had replaced, and that a resumed one has not.

A checkpoint holds no code. This matters after a resume that has no step to repeat.
"""

from __future__ import annotations

from collections.abc import Collection

from dist_repro.detectors.readings import Key, listed
from dist_repro.errors import warn
from dist_repro.state.registry import Registry


class ReplacedCode:
    """Made as a checkpoint has been loaded."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # The objects are held, so that no new one can get the id of an old one.
        self._held = self._originals()

    def _originals(self) -> dict[Key, object]:
        return {
            Key(name, place): code
            for name, entry in self._registry.all_entries().items()
            if entry.attributes and (places := self._registry.replaced.get(name))
            for place, code in entry.attributes.originals(places).items()
        }

    def check(self, idle: Collection[str]) -> None:
        """Call it after the first step, which has not read the `idle` loaders. The script has had its chance by now."""
        now = self._originals()
        if lost := [key for key, code in now.items() if key.entry not in idle and self._held.get(key) is code]:
            warn(
                f"The saved run had replaced {listed(lost)}, but a checkpoint holds no code, so this run has "
                "the original. If training uses it, the resume is not exact. Replace it after a resume too, as with "
                "`if epoch >= 3` in place of `if epoch == 3`."
            )
