"""Notes which files this process writes, how, and after which step.

Only the writer knows the step: a rank that looks into a folder may be an update ahead of it, or behind.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from typing import Any, Callable

from dist_repro import frameworks
from dist_repro.verify import plan as plans
from dist_repro.verify import saves
from dist_repro.verify.inside import redirect
from dist_repro.verify.inside.background import Background, Work, is_main
from dist_repro.verify.inside.shadow import SYSTEM, caches, is_in, shadow_of
from dist_repro.verify.plan import Plan, View
from dist_repro.verify.saves import File, Kind

#: Seconds for which a kill waits for background work that shows no sign of saving.
_PATIENCE = 5.0
_HEAD = 1024
#: How zip archives (torch, Keras, NumPy), HDF5 files and torch's older files begin.
_ARCHIVES = (b"PK\x03\x04", b"\x89HDF", b"\x80\x02\x8a\x0a")
#: Stands for the launch's folder in the path of a file that a script has put into `run.path`.
_RUN = "{run}/"
#: The files that we write there.
_OURS = re.compile(r"/\.|\.(jsonl?|partial|lock|tmp)$")
_TRAINERS = ("lightning", "pytorch_lightning", "transformers", "keras", "tf_keras", "deepspeed")
_COMPILERS = ("/__pycache__/", "/torchinductor_", "/__autograph_")


def _kind_of(path: str) -> Kind:
    with open(path, "rb") as file:
        head = file.read(_HEAD)
    if head.startswith(_ARCHIVES) or (head[8:10] == b'{"' and b"\0" in head[:8]):
        return Kind.TENSORS
    return Kind.BINARY if b"\0" in head or head.startswith(b"\x80") else Kind.TEXT


def _is_in_trainer() -> bool:
    from dist_repro import objects
    from dist_repro.process.frames import running

    callers = itertools.takewhile(objects.is_machinery, (frame.f_globals for frame, _ in running()))
    return any(objects.package_of(caller.get("__name__")) in _TRAINERS for caller in callers)


def _size(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0


def _open_files() -> set[str]:
    import psutil

    return {file.path for file in psutil.Process().open_files()}


class Writes:
    def __init__(self, plan: Plan) -> None:
        self._view, self._folder, self._launch, self._kept = View(*plan.view), plan.folder, plan.scratch, plan.kept
        self._foreign = (*SYSTEM, *caches().values(), self._view.private)
        self._logical = shadow_of(self._view).logical
        #: By path, what this process has written since its first step began, and what has changed in `{dir}`.
        self.written: dict[str, File] = {}
        self.noticed: dict[str, File] = {}
        #: The files that have been begun, each with the background work that has done so, if any.
        self._pending: dict[str, list[Work]] = {}
        self._appended: set[str] = set()
        self._background: set[str] = set()
        self._in_folder: dict[str, int] | None = None
        self._began = self._undated = False
        self.threads = Background()

    def _name(self, given: Any) -> str | None:
        """The path as the script knows it. None if it is not a product of the script."""
        if not self._began or not isinstance(given, (str, bytes, os.PathLike)):
            return None
        path = self._logical(os.path.abspath(os.fsdecode(given)))
        if self._folder and is_in(path, self._folder):
            return path
        if os.path.dirname(os.path.dirname(path)) == self._launch and not _OURS.search(path[len(self._launch) :]):
            return _RUN + os.path.relpath(path, self._launch)
        if is_in(path, self._view.scratch) or any(part in path for part in _COMPILERS):
            return None
        foreign = (one for one in self._foreign if not is_in(self._view.working_directory, one))
        return None if any(is_in(path, one) for one in foreign) else path

    def _place(self, path: str) -> str:
        return os.path.join(self._launch, path[len(_RUN) :]) if path.startswith(_RUN) else path

    def begin(self, given: object, *, appends: bool = False) -> None:
        if (path := self._name(given)) is None:
            return
        self.written.setdefault(path, File(counts=[], size=0, kind=Kind.LOG, by_trainer=_is_in_trainer()))
        if appends:
            self._appended.add(path)
            return
        work = self.threads.current()
        self._pending[path] = [*self._pending.get(path, ()), *filter(None, [work])]
        if not is_main():
            self._background.add(path)
            self._undated |= work is None

    def _rename(self, source: Any, target: Any) -> None:
        if self._name(target) is None:
            return
        old = self._name(source) or "\0"
        moved = [path for path in list(self.written) if is_in(path, old)]
        if not moved and os.path.isfile(source):
            self.begin(target)
        for path in moved:
            self._pending.pop(path, None)
            self.begin(os.fsdecode(target).rstrip("/") + path[len(old) :], appends=path in self._appended)

    def audit(self, event: str, args: Any) -> None:
        if event == "open" and args[2] & (os.O_CREAT | os.O_TRUNC):
            self.begin(args[0], appends=bool(args[2] & os.O_APPEND))
        elif event == "os.rename":
            self._rename(args[0], args[1])

    def seal(self, count: int | None) -> None:
        """Call it before each update, with the steps done. What was written since the last call belongs to these."""
        self._began, self.threads.count = True, None if count is None else count + 1
        self.threads.unfinished()
        begun = [(path, works) for path, works in self._pending.copy().items() if all(one.is_done() for one in works)]
        still_open = set(map(self._logical, _open_files() if begun else ()))
        for path, works in begun:
            if self._logical(os.path.realpath(self._place(path))) in still_open:
                if path not in self._background:
                    self._pending.pop(path, None)  # it stays open during training, as a log does
            elif count is not None:
                if self._pending.get(path) is works:
                    self._pending.pop(path, None)
                for date in [work.count for work in works] or [count]:
                    self._add(self.written, path, date)
        if self._folder:
            self._look_into(self._folder, count)

    def _add(self, files: dict[str, File], path: str, count: int) -> None:
        with suppress(OSError):
            counts = sorted({*files[path]["counts"], count}) if path in files else [count]
            place = self._place(path)
            by_trainer = path in files and files[path]["by_trainer"]
            files[path] = File(counts=counts, size=os.path.getsize(place), kind=_kind_of(place), by_trainer=by_trainer)

    def _look_into(self, folder: str, count: int | None) -> None:
        """Notice what compiled code and other processes write."""
        before, self._in_folder = self._in_folder, {}
        for path in (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names):
            with suppress(OSError):
                self._in_folder[path] = os.stat(path).st_mtime_ns
        if before is not None and count is not None:
            for changed, _ in self._in_folder.items() - before.items():
                if changed not in self.written:
                    self._add(self.noticed, changed, count)

    def finish(self, count: int) -> None:
        """Call it as the launch ends. It copies the newest files of each series, for them to be compared."""
        self._wait_for_background_saves(count)
        written = saves.merged([self.written.copy()], [])
        newest = {name: file["counts"][-1] for name, file in saves.by_series(written).items()}
        for path, file in written.items():
            if self._kept and (last := file["counts"][-1]) == newest[saves.series_of(path)]:
                with suppress(OSError):  # the script has deleted it, or there is no space
                    draft = os.path.join(self._kept, os.urandom(8).hex())
                    os.replace(shutil.copyfile(self._place(path), draft), saves.copy_of(path, last, self._kept))

    def _wait_for_background_saves(self, count: int) -> None:
        seen, since = None, time.monotonic()
        while time.monotonic() - since < _PATIENCE:
            unfinished = self.threads.unfinished()
            self.seal(count)
            now = [_size(self._place(path)) for path in list(self._pending)]
            progress = now, repr(self.written), unfinished
            if progress != seen:
                seen, since = progress, time.monotonic()
            # A thread that has got its work in some other way may be between two files.
            if not unfinished and not now and (not self._undated or time.monotonic() - since > 0.5):
                return
            time.sleep(0.02)

    def follow_compiled_code(self, module: str) -> None:
        for place, argument in redirect.NATIVE[module].items():
            *path, name = place.split(".")
            with suppress(AttributeError):
                owner = functools.reduce(getattr, path, sys.modules[module])
                setattr(owner, name, self._noting(getattr(owner, name), argument))

    def _noting(self, stock: Any, argument: redirect.Argument) -> Callable[..., object]:
        position, name, _, use = argument

        def noting(*args: object, **kwargs: object) -> object:
            if (use if isinstance(use, int) else use(*args, **kwargs)) == redirect.REPLACE:
                self.begin(args[position] if position < len(args) else kwargs.get(name))
            return stock(*args, **kwargs)

        return stock if use == redirect.READ else functools.wraps(stock)(noting)


@functools.cache
def current() -> Writes:
    """This process's record. It begins with the first call, which needs a plan."""
    plan = plans.current()
    assert plan is not None
    writes = Writes(plan)
    sys.addaudithook(writes.audit)
    writes.threads.install()
    frameworks.after_imports(("torch", "safetensors", "h5py"), writes.follow_compiled_code)
    return writes
