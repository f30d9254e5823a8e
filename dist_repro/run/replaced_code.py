"""Notices a layer, function or transform that the saved run had replaced, and that a resumed one has not.

A checkpoint holds no code. This matters after a resume that has no step to repeat.
"""

from __future__ import annotations

from collections.abc import Collection

from dist_repro.errors import warn
from dist_repro.state.registry import Registry, path


class ReplacedCode:
    """Made as a checkpoint has been loaded."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # The objects are held, so that no new one can get the id of an old one.
        self._held = self._originals(registry.all_entries())

    def _originals(self, names: Collection[str]) -> dict[tuple[str, str], object]:
        return {
            (name, place): code
            for name, entry in self._registry.all_entries().items()
            if name in names and entry.attributes and (places := self._registry.replaced.get(name))
            for place, code in entry.attributes.originals(places).items()
        }

    def check(self, loaders: Collection[str]) -> None:
        """Call it after the first step, which has read these entries. The script has had its chance by then."""
        idle = self._registry.loaders.keys() - set(loaders)
        now = self._originals(self._registry.all_entries().keys() - idle)
        if lost := [path(name) + place for (name, place), code in now.items() if self._held.get((name, place)) is code]:
            warn(
                f"The saved run had replaced {', '.join(lost[:3])}, but a checkpoint holds no code, so this run has "
                "the original. If training uses it, the resume is not exact. Replace it after a resume too, as with "
                "`if epoch >= 3` in place of `if epoch == 3`."
            )
