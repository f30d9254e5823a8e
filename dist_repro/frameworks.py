"""Finds our support for the frameworks that the program has imported, without importing any itself.

A framework is a folder of this package, named as the framework is, with one module for each role:

    generators   rng.libraries.Library
    settings     settings.Switches and fingerprint.Reporter
    state        state.entries.Adapter
    strangers    rehearsal.forgotten.Finder
    tensors      checkpoint.encoding.Codec
    trace        trace.marks.Marker, and `probe`, which makes a tracing.Probe
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Literal

NAMES = ("torch", "tensorflow")
#: The imports that concern each framework. Keras may arrive after TensorFlow.
_WATCHED = {"torch": "torch", "tensorflow": "tensorflow", "keras": "tensorflow", "tf_keras": "tensorflow"}


def package(name: str) -> ModuleType:
    return importlib.import_module(f"dist_repro.{name}")


@functools.cache
def part(name: str, role: str) -> Any:
    """One framework's module for a role. This imports the framework."""
    return importlib.import_module(f"dist_repro.{name}.{role}")


def imported() -> list[str]:
    return [name for name in NAMES if sys.modules.get(name) is not None]


def parts(role: str) -> list[Any]:
    """The module for a role of every imported framework."""
    return [part(name, role) for name in NAMES if sys.modules.get(name) is not None]


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` without the import: a program that has such an object has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class _ImportWatcher:
    """An import hook that lets the usual machinery load a framework, and then calls back."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[str], None]] = {}
        #: Imports that have begun, or have ended inside one that is still running.
        self.arriving: list[str] = []
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _WATCHED or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Notifying(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Notifying:
    """A loader's stand-in for the length of one import."""

    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        arriving = self._watcher.arriving
        outermost = not arriving  # TensorFlow and Keras import each other
        arriving.append(name)
        try:
            self._loader.exec_module(module)
            arrived = list(arriving) if outermost else []
        finally:
            if outermost:
                arriving.clear()
        for framework in imported():
            if framework in map(_WATCHED.get, arrived):
                self._watcher.callbacks["settings"](framework)
            if framework in arrived and "seed" in self._watcher.callbacks:
                self._watcher.callbacks["seed"](framework)


_watcher = _ImportWatcher()


def on_import(purpose: Literal["settings", "seed"], callback: Callable[[str], None]) -> None:
    """Call back with the name of each framework imported from now on. Settings are renewed for Keras too."""
    _watcher.callbacks[purpose] = callback
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
