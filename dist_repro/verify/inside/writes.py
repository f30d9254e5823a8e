"""Notes which files this process writes, how, and after which step.

Only the writer knows the step: a rank that looks into a folder may be an update ahead of it, or behind.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from dist_repro import frameworks
from dist_repro.verify import plan as plans
from dist_repro.verify import saves
from dist_repro.verify.inside import redirect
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
_COMPILERS = ("/__pycache__/", "/torchinductor_", "/__autograph_")


def _kind_of(path: str) -> Kind:
    with open(path, "rb") as file:
        head = file.read(_HEAD)
    if head.startswith(_ARCHIVES) or (head[8:10] == b'{"' and b"\0" in head[:8]):
        return Kind.TENSORS
    return Kind.BINARY if b"\0" in head or head.startswith(b"\x80") else Kind.TEXT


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
        #: The files that have been begun. For a background thread's, the steps done when it got its work.
        self._pending: dict[str, int | None] = {}
        self._background: set[str] = set()
        self._in_folder: dict[str, int] | None = None
        self._began = False
        self._count: int | None = None
        self._here = threading.local()
        self._jobs: list[Callable[[], bool]] = []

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
        self.written.setdefault(path, File(counts=[], size=0, kind=Kind.LOG))
        if not appends:
            self._pending[path] = getattr(self._here, "count", getattr(threading.current_thread(), "_given_at", None))
            if threading.current_thread() is not threading.main_thread():
                self._background.add(path)

    def _rename(self, source: object, target: object) -> None:
        old, new = self._name(source), self._name(target)
        if old is None or new is None:
            return
        for path in [one for one in list(self.written) if is_in(one, old)]:
            if path in self._pending or self.written[path]["counts"]:
                self._pending.pop(path, None)
                self.written[path] = File(counts=[], size=0, kind=Kind.LOG)
                self.begin(self._place(new + path[len(old) :]))

    def audit(self, event: str, args: Any) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            self.begin(args[0], appends=bool(args[2] & os.O_APPEND))
        elif event == "os.rename":
            self._rename(args[0], args[1])

    def seal(self, count: int | None) -> None:
        """Call it before each update, with the steps done. What was written since the last call belongs to these."""
        self._began, self._count = True, None if count is None else count + 1
        self._jobs = [is_running for is_running in self._jobs if is_running()]
        still_open = set(map(self._logical, _open_files() if self._pending else ()))
        for path in list(self._pending):
            if self._logical(os.path.realpath(self._place(path))) in still_open:
                if path not in self._background:
                    self._pending.pop(path, None)  # it stays open during training, as a log does
            elif count is not None:
                self._add(self.written, path, self._pending.pop(path, None) or count)
        if self._folder:
            self._look_into(self._folder, count)

    def _add(self, files: dict[str, File], path: str, count: int) -> None:
        with suppress(OSError):
            counts = sorted({*files[path]["counts"], count}) if path in files else [count]
            place = self._place(path)
            files[path] = File(counts=counts, size=os.path.getsize(place), kind=_kind_of(place))

    def _look_into(self, folder: str, count: int | None) -> None:
        """Notice what compiled code and other processes write."""
        before, self._in_folder = self._in_folder, {}
        for path in Path(folder).rglob("*"):
            with suppress(OSError):
                self._in_folder[str(path)] = path.stat().st_mtime_ns
        if before is not None and count is not None:
            for changed, _ in self._in_folder.items() - before.items():
                if changed not in self.written:
                    self._add(self.noticed, changed, count)

    def finish(self, count: int) -> None:
        """Call it as the launch ends. It copies the newest files of each series, for them to be compared."""
        self._wait_for_background_saves(count)
        written = saves.merged([self.written], [])
        newest = {name: file["counts"][-1] for name, file in saves.by_series(written).items()}
        for path, file in written.items():
            if self._kept and (last := file["counts"][-1]) == newest[saves.series_of(path)]:
                with suppress(OSError):  # the script has deleted it, or there is no space
                    draft = os.path.join(self._kept, os.urandom(8).hex())
                    os.replace(shutil.copyfile(self._place(path), draft), saves.copy_of(path, last, self._kept))

    def _wait_for_background_saves(self, count: int) -> None:
        seen, since = None, time.monotonic()
        while time.monotonic() - since < _PATIENCE:
            self.seal(count)
            now = [os.path.getsize(path) for path in map(self._place, list(self._pending)) if os.path.exists(path)]
            progress = now, repr(self.written), len(self._jobs)
            if progress != seen:
                seen, since = progress, time.monotonic()
            # A thread that takes its work from a queue may be between two files.
            if not self._jobs and not now and (not self._background or time.monotonic() - since > 0.5):
                return
            time.sleep(0.02)

    def follow_threads(self) -> None:
        """Have each piece of background work know after which step it was handed over."""
        start, submit = threading.Thread.start, ThreadPoolExecutor.submit

        def started(thread: threading.Thread) -> None:
            from dist_repro import objects

            if self._began and not objects.is_machinery(sys._getframe(1).f_globals):
                vars(thread)["_given_at"] = self._count
                self._jobs.append(thread.is_alive)
            start(thread)

        def submitted(
            pool: ThreadPoolExecutor, work: Callable[..., object], /, *args: Any, **kwargs: Any
        ) -> Future[Any]:
            count = self._count

            def dated() -> object:
                self._here.count = count
                return work(*args, **kwargs)

            future = submit(pool, dated)
            if self._began:
                self._jobs.append(lambda: not future.done())
            return future

        threading.Thread.start = started  # type: ignore[method-assign,assignment]
        ThreadPoolExecutor.submit = submitted  # type: ignore[method-assign,assignment]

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
    writes.follow_threads()
    frameworks.after_imports(("torch", "safetensors", "h5py"), writes.follow_compiled_code)
    return writes
