"""Reads a pickle without running it: every class and function that it names becomes a `Call`."""

from __future__ import annotations

import functools
import pickle
from typing import Any, BinaryIO, Callable, ClassVar

#: Modules that have another name in an older protocol, or in an older release of their library.
_RENAMED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
#: By name, our own readers for the functions that take a whole file as bytes.
READERS: dict[str, Callable[[bytes], object]] = {}


class Call:
    """It only remembers what it is given. A class or function that is not called is the subclass with its name."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    keywords: dict[str, object]
    state: Any
    items: dict[Any, Any]
    elements: list[object]

    def __new__(cls, /, *arguments: Any, **keywords: object) -> Any:
        if (built_in := _built_in(cls.name, arguments)) is not None:
            return built_in
        call = super().__new__(cls)
        call.arguments, call.keywords, call.state, call.items, call.elements = arguments, keywords, None, {}, []
        return call

    def __init__(self, /, *arguments: object, **keywords: object) -> None:
        pass

    def __call__(self, *arguments: object) -> object:
        return named("call")(self, *arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state if self.state is None else [self.state, state]

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def append(self, item: object) -> None:
        self.elements.append(item)

    def attributes(self) -> dict[Any, Any] | None:
        """The state, if it is a `__dict__`, or the pair of that and the slots."""
        return attributes(self.state)


def attributes(state: object) -> dict[Any, Any] | None:
    parts: Any = state if type(state) is tuple and len(state) == 2 else (state,)
    if not all(part is None or type(part) is dict for part in parts):
        return None
    merged = {name: value for part in parts for name, value in (part or {}).items()}
    return merged if len(merged) == sum(len(part or ()) for part in parts) else None


@functools.cache
def named(name: str) -> type[Call]:
    return type("Call", (Call,), {"name": name})


def _built_in(name: str, arguments: tuple[Any, ...]) -> object:
    """What an older protocol writes as a call, and a newer one as it is. None for any other call."""
    types = tuple(map(type, arguments))
    if name in ("builtins.set", "builtins.frozenset") and types == (list,):
        return set(arguments[0]) if name == "builtins.set" else frozenset(arguments[0])
    if name == "_codecs.encode" and types == (str, str) and arguments[1] == "latin1":
        return arguments[0].encode("latin1")
    if name in ("builtins.bytes", "builtins.bytearray") and types in ((), (bytes,)):
        return bytes(*arguments) if name == "builtins.bytes" else bytearray(*arguments)
    if name in READERS and types == (bytes,):
        return READERS[name](arguments[0])
    if name == "builtins.getattr" and types == (type, str):
        return named(f"{arguments[0].name}.{arguments[1]}")
    return None


class _Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, persistent: Callable[[Any], object] | None) -> None:
        super().__init__(file, encoding="latin1")
        self._persistent = persistent

    def find_class(self, module: str, name: str) -> type:
        return named(f"{_RENAMED.get(module, module)}.{name}")

    def persistent_load(self, identifier: Any) -> object:
        if self._persistent is None:
            raise ValueError("it refers to values outside itself")
        return self._persistent(identifier)


def load(file: BinaryIO, persistent: Callable[[Any], object] | None = None) -> Any:
    """The next pickle in a file. `persistent` looks up what is stored outside the pickle."""
    return _Reader(file, persistent).load()
