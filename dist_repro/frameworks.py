"""Finds our support for the frameworks that the program has imported, without importing any itself.

A framework is a folder of this package, named as the framework is. Each part of the core that needs
something of it declares a `Slot`, and the framework's `framework.py` fills them all.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Generic, Literal, TypeVar

from dist_repro.errors import ReproError

if TYPE_CHECKING:
    from importlib.abc import Loader

T = TypeVar("T")

NAMES = ("torch", "tensorflow")
#: The imports that concern each framework. Keras may arrive after TensorFlow.
_WATCHED = {"torch": "torch", "tensorflow": "tensorflow", "keras": "tensorflow", "tf_keras": "tensorflow"}
#: Libraries that need nothing but a seed.
_SEEDED = ("cv2", "numba")
NO_JAX = "belongs to JAX, which is not supported. dist_repro works with PyTorch and TensorFlow."


def package(name: str) -> ModuleType:
    return importlib.import_module(f"dist_repro.{name}")


def imported() -> list[str]:
    return [name for name in NAMES if sys.modules.get(name) is not None]


@functools.cache
def _fill_slots(name: str) -> None:
    importlib.import_module(f"dist_repro.{name}.framework")


class Slot(Generic[T]):
    """One thing that frameworks provide to the core. Most are modules, which mypy checks against a protocol."""

    def __init__(self) -> None:
        self._by_framework: dict[str, T] = {}

    def fill(self, name: str, value: T) -> None:
        self._by_framework[name] = value

    def of(self, name: str) -> T:
        """Return what one framework provides. This imports the framework."""
        _fill_slots(name)
        return self._by_framework[name]

    def active(self) -> list[T]:
        """Return what the frameworks that the program has imported provide."""
        found = []
        for name in NAMES:
            if sys.modules.get(name) is not None:
                _fill_slots(name)
                if name in self._by_framework:
                    found.append(self._by_framework[name])
        return found


_getter = functools.cache(operator.attrgetter)


class PrivateNames:
    """Looks up a library's private names, and turns a missing one into the error that `unsupported` makes for it."""

    def __init__(self, unsupported: Callable[[str], ReproError]) -> None:
        self._unsupported = unsupported

    def need(self, owner: object, path: str) -> Any:
        try:
            return _getter(path)(owner)
        except AttributeError:
            raise self._unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}") from None

    def module(self, name: str) -> Any:
        try:
            return importlib.import_module(name)
        except ImportError:
            raise self._unsupported(name) from None


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: a program that has such an object has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def packages_of(value: object) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__}


def is_jax(value: object) -> bool:
    """Whether the value comes from JAX.

    It looks inside a plain tuple, since Optax keeps an optimizer's state in one.
    """
    parts = value[:16] if type(value) is tuple else (value,)
    return any(packages_of(part) & {"jax", "jaxlib", "flax", "optax", "equinox"} for part in parts)


class _ImportHook:
    """Lets the usual machinery load some modules, and hands their execution to a function."""

    def __init__(self, names: Collection[str], execute: Callable[[Loader, ModuleType], None]) -> None:
        self._names, self._execute = names, execute
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _StandIn(spec.loader, self._execute)  # type: ignore[assignment]
        return spec


class _StandIn:
    """Takes a loader's place for the length of one import."""

    def __init__(self, loader: Loader, execute: Callable[[Loader, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)


def after_imports(names: Collection[str], callback: Callable[[str], None]) -> None:
    """Call back as soon as each of these modules has been executed."""

    def execute(loader: Loader, module: ModuleType) -> None:
        name = module.__name__
        loader.exec_module(module)
        callback(name)

    sys.meta_path.insert(0, _ImportHook(names, execute))
    for name in names:
        if name in sys.modules:
            callback(name)


_callbacks: dict[str, Callable[[str], None]] = {}
#: Imports that have begun, or have ended inside one that is still running.
_arriving: list[str] = []


def _execute_framework(loader: Loader, module: ModuleType) -> None:
    """Execute a framework's module, and call back when the outermost such import ends.

    TensorFlow and Keras import each other, so both must have finished by then.
    """
    outermost = not _arriving
    _arriving.append(module.__name__)
    try:
        loader.exec_module(module)
        arrived = list(_arriving) if outermost else []
    finally:
        if outermost:
            _arriving.clear()
    for framework in imported():
        if framework in map(_WATCHED.get, arrived):
            _callbacks["settings"](framework)
    for library in (*NAMES, *_SEEDED):
        if library in arrived and "seed" in _callbacks:
            _callbacks["seed"](library)


_hook = _ImportHook({*_WATCHED, *_SEEDED}, _execute_framework)


def on_import(purpose: Literal["settings", "seed"], callback: Callable[[str], None]) -> None:
    """Call back with the name of each framework imported from now on. Settings are renewed for Keras too."""
    _callbacks[purpose] = callback
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)
