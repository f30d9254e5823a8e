"""Keeps a copy of each file before a launch first changes it. `verify.user_files` puts them back."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from dist_repro import frameworks

#: Beside the launches' folders: the copies. In a launch's folder: the trees that it removed.
KEPT, REMOVED = "kept", "removed.jsonl"
#: What changes in these folders is not the user's work.
CACHES = frozenset({"__pycache__", ".cache", ".triton", ".nv"})
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_busy = threading.local()


class _Guard:
    def __init__(self, launch: Path) -> None:
        self._launch, self._kept = launch, launch.parent / KEPT
        self._ignored = ("/dev/", "/proc/", "/sys/", os.path.join(os.path.realpath(launch.parent), ""))

    def __call__(self, event: str, args: Any) -> None:
        """An audit hook. Names that are relative to a descriptor come from `rmtree`, which has its own event."""
        if event == "open":
            if args[2] & _WRITING:
                self.before_writing(args[0])
        elif event == "os.truncate":
            self.before_writing(args[0])
        elif event in ("os.remove", "os.rmdir", "os.mkdir", "os.symlink") and args[-1] in (-1, None):
            self._keep(args[1] if event == "os.symlink" else args[0], below=False)
        elif event == "os.rename":
            self._keep(args[0], below=True, moved_to=args[1])
            self._keep(args[1], below=False)
        elif event == "shutil.rmtree":
            self._keep(args[0], below=True)
            with suppress(OSError), open(self._launch / REMOVED, "a") as file:
                print(json.dumps(os.path.realpath(os.fsdecode(args[0]))), file=file)

    def before_writing(self, path: Any) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            self._keep(os.path.realpath(path), below=False)

    def _keep(self, given: Any, *, below: bool, moved_to: Any = None) -> None:
        if getattr(_busy, "now", False):
            return
        path = _located(given)
        if os.path.join(path, "").startswith(self._ignored) or not CACHES.isdisjoint(path.split(os.sep)):
            return
        _busy.now = True
        try:
            inside = [str(one) for one in Path(path).rglob("*")] if below and not os.path.islink(path) else []
            arriving = [_located(moved_to) + one[len(path) :] for one in inside] if moved_to else []
            for one in [path, *inside, *arriving]:
                self._keep_one(one)
        except OSError as error:
            raise OSError(f"dist-repro cannot keep a copy of {path} ({error}). Name a larger --scratch.") from None
        finally:
            _busy.now = False

    def _keep_one(self, path: str) -> None:
        import fcntl

        note = self._kept / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.json"
        if note.exists() or not self._kept.is_dir():
            return
        with open(self._kept / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another rank must not write while this one copies
            if not note.exists():
                was = _kind_of(path)
                if was == "file":
                    with suppress(PermissionError):
                        shutil.copy2(path, note.with_suffix(""), follow_symlinks=False)
                partial = note.with_suffix(".partial")
                partial.write_text(json.dumps([path, was]))
                partial.replace(note)


def _kind_of(path: str) -> str:
    if os.path.isfile(path) or os.path.islink(path):
        return "file"
    if os.path.isdir(path):
        return "folder"
    return "other" if os.path.exists(path) else "absent"


def _located(path: Any) -> str:
    """The absolute path, with links among its folders followed, but not one in its last name."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _wrap(owner: Any, name: str, path_of: Callable[..., Any], guard: _Guard) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with suppress(TypeError):  # a wrong call is for the library to report
            guard.before_writing(path_of(*args, **kwargs))
        return stock(*args, **kwargs)

    setattr(owner, name, guarded)


#: Writers that open files in compiled code, where Python's audit events do not reach.
_NATIVE: dict[str, tuple[str, Callable[..., Any]]] = {
    "torch": ("serialization._open_zipfile_writer_file.__init__", lambda self, name, *_: name),
    "safetensors": ("serialize_file", lambda tensor_dict, filename, *_, **__: filename),
    "h5py": ("File.__init__", lambda self, name, mode="r", *_, **__: name if mode != "r" else None),
}


def install(launch: Path) -> None:
    sys.addaudithook(guard := _Guard(launch))

    def arrived(module: str) -> None:
        place, path_of = _NATIVE[module]
        *owners, name = place.split(".")
        with suppress(AttributeError):  # `verify` still names what has changed
            _wrap(functools.reduce(getattr, owners, sys.modules[module]), name, path_of, guard)

    frameworks.after_imports(_NATIVE, arrived)
