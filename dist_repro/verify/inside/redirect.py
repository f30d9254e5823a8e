"""Sends what a process does with files to its launch's `Shadow`, where the host gives the launch no mounts of its own.

It covers Python's file functions, and the usual writers that open files in compiled code.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import os
import pkgutil
import stat
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, AnyStr, Callable, Generic

from dist_repro import frameworks
from dist_repro.verify.inside.shadow import Shadow

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
#: What a call does with a path: reads it, reads a link itself, changes a folder's entry, or changes the content.
READ, READ_LINK, ENTRY, CONTENT, REPLACE, EMPTY_FOLDER = range(6)
Use = Callable[..., int]

#: The modules whose classes hold functions of `os`, in some versions of Python.
_CLASSES = ("pathlib", "glob")

_busy = threading.local()


def _by_mode(file: object, mode: object = "r", *_: object, **__: object) -> int:
    if not isinstance(mode, str) or set(mode).isdisjoint("wxa+"):
        return READ
    return ENTRY if "x" in mode else REPLACE if "w" in mode else CONTENT


def _by_h5_mode(self: object, name: object, mode: object = "r", *_: object, **__: object) -> int:
    return _by_mode(name, mode)


def _by_flags(path: object, flags: int, *_: object, **__: object) -> int:
    if not flags & _WRITING:
        return READ
    return ENTRY if flags & os.O_EXCL else REPLACE if flags & os.O_TRUNC else CONTENT


def _by_database(database: object, *_: object, uri: bool = False, **__: object) -> int:
    return READ if uri or database in ("", ":memory:") else CONTENT


#: A path among a function's arguments: its position, its name, the name of its folder's descriptor, and its use.
Argument = tuple[int, str, str, "int | Use"]


def _path(use: int | Use) -> list[Argument]:
    return [(0, "path", "dir_fd", use)]


_SOURCE_AND_TARGET: list[Argument] = [(0, "src", "src_dir_fd", ENTRY), (1, "dst", "dst_dir_fd", ENTRY)]
_OF_OS: dict[str, list[Argument]] = {
    **dict.fromkeys(("stat", "access", "listdir", "statvfs", "getxattr", "listxattr"), _path(READ)),
    **dict.fromkeys(("lstat", "readlink"), _path(READ_LINK)),
    **dict.fromkeys(("mkdir", "mkfifo", "remove", "unlink"), _path(ENTRY)),
    **dict.fromkeys(("chdir", "chmod", "chown", "truncate", "utime", "setxattr", "removexattr"), _path(CONTENT)),
    "rmdir": _path(EMPTY_FOLDER),
    "open": _path(_by_flags),
    "rename": _SOURCE_AND_TARGET,
    "replace": _SOURCE_AND_TARGET,
    "link": [(0, "src", "src_dir_fd", CONTENT), (1, "dst", "dst_dir_fd", ENTRY)],
    "symlink": [(1, "dst", "dir_fd", ENTRY)],
}
_DATABASE: Argument = 0, "database", "", _by_database
#: By module, the functions and methods that hand a path to compiled code.
NATIVE: dict[str, dict[str, Argument]] = {
    "torch": {"serialization._open_zipfile_writer_file.__init__": (1, "name", "", REPLACE)},
    "safetensors": {"serialize_file": (1, "filename", "", REPLACE), "safe_open": (0, "filename", "", READ)},
    "h5py": {"File.__init__": (1, "name", "", _by_h5_mode)},
    "sqlite3": dict.fromkeys(("connect", "dbapi2.connect"), _DATABASE),
    "subprocess": {"Popen.__init__": (10, "cwd", "", CONTENT)},
}


def _redirected(shadow: Shadow, given: object, use: int, *, folder: int | None = None, follow: bool = True) -> object:
    """The path to use in place of a given one. It is that very object if it leads to the right place anyway."""
    if getattr(_busy, "now", False) or not isinstance(given, (str, bytes, os.PathLike)) or not os.fspath(given):
        return given
    _busy.now = True
    try:
        text = os.fsdecode(given)
        base = "/" if text.startswith("/") else os.getcwd() if folder is None else os.readlink(f"/dev/fd/{folder}")
        path = os.path.join(base, text)
        if use in (READ, READ_LINK):
            place = shadow.locate(path, follow=follow and use == READ)
        elif use == ENTRY:
            place = shadow.locate(path, follow=False, to_change=True)
        else:
            place = shadow.own(path, follow=follow and use != EMPTY_FOLDER, empty=use == REPLACE)
        if place == path:
            return given
        return os.fsencode(place) if isinstance(os.fspath(given), bytes) else place
    finally:
        _busy.now = False


class _Redirecting:
    """Takes a built-in function's place. Like that, and unlike one of Python's, it never becomes a method."""

    def __init__(self, shadow: Shadow, stock: Callable[..., object], arguments: list[Argument]) -> None:
        self._shadow, self._stock, self._arguments = shadow, stock, arguments
        functools.update_wrapper(self, stock, updated=())

    def __reduce__(self) -> tuple[object, ...]:
        """A dataset may hold `open`, and be sent to a worker, which has a function of its own under that name."""
        module = {"posix": "os", "_io": "io"}.get(self._stock.__module__, self._stock.__module__)
        return pkgutil.resolve_name, (f"{module}:{self._stock.__name__}",)

    def __call__(self, *given: object, **kwargs: Any) -> object:
        args = list(given)
        for position, name, descriptor, use in self._arguments:
            holder: Any = args if position < len(args) else kwargs
            key = position if holder is args else name
            if holder is args or name in kwargs:
                how = use if isinstance(use, int) else use(*given, **kwargs)
                folder, follow = kwargs.get(descriptor), kwargs.get("follow_symlinks", True)
                holder[key] = _redirected(self._shadow, holder[key], how, folder=folder, follow=follow)
        return self._stock(*args, **kwargs)


class _Entry(Generic[AnyStr]):
    """As `os.DirEntry`, which would show the shadow's stand-ins as links."""

    def __init__(self, folder: AnyStr, name: AnyStr, descriptor: int | None) -> None:
        self.name: AnyStr = name
        self.path: AnyStr = os.path.join(folder, name)
        self._descriptor = descriptor

    def __fspath__(self) -> AnyStr:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._descriptor, follow_symlinks=follow_symlinks)

    def _is(self, kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        with suppress(FileNotFoundError):
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Listing:
    """As `os.scandir`."""

    def __init__(self, path: Any = None) -> None:
        path = "." if path is None else path
        folder, descriptor = ("", path) if isinstance(path, int) else (os.fspath(path), None)
        self._entries = iter([_Entry(folder, name, descriptor) for name in os.listdir(path)])

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> os.PathLike[str]:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing is open."""

    close = __exit__


def _replace_everywhere(replacements: Mapping[int, Callable[..., object]]) -> None:
    """Replace functions by their ids, also in the modules and classes that have taken them under another name."""
    for name, module in list(sys.modules.items()):
        if inspect.ismodule(module) and name not in ("posix", "_io"):  # imports go through those, and stay as they are
            members = list(object.__getattribute__(module, "__dict__").values()) if name.startswith(_CLASSES) else []
            for owner in [module, *filter(inspect.isclass, members)]:
                namespace = object.__getattribute__(owner, "__dict__")
                if owner is module and replacements.keys().isdisjoint(map(id, namespace.values())):
                    continue
                for key, value in list(namespace.items()):
                    if id(found := value.__func__ if type(value) is staticmethod else value) in replacements:
                        setattr(owner, key, replacements[id(found)])
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([replacements[id(one)] for one in supported if id(one) in replacements])


def _wrap_native(shadow: Shadow, module: str) -> None:
    for place, argument in NATIVE[module].items():
        *path, name = place.split(".")
        with suppress(AttributeError):  # its writes are then the script's own
            owner = functools.reduce(getattr, path, sys.modules[module])
            redirecting = _Redirecting(shadow, getattr(owner, name), [argument])
            setattr(owner, name, functools.partialmethod(redirecting) if inspect.isclass(owner) else redirecting)


def install(shadow: Shadow) -> None:
    stock = {getattr(os, name): arguments for name, arguments in _OF_OS.items() if hasattr(os, name)}
    stock[builtins.open] = [(0, "file", "", _by_mode)]
    replacements = {id(one): _Redirecting(shadow, one, arguments) for one, arguments in stock.items()}
    _replace_everywhere({**replacements, id(os.scandir): _Listing})
    frameworks.after_imports(NATIVE, functools.partial(_wrap_native, shadow))
    os.chdir(os.getcwd())
    sys.dont_write_bytecode = True
