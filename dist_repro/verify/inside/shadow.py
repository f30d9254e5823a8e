"""A private copy of the file system that is made only as far as a launch writes to it. It needs no privileges.

The shadow of `/a/b` is `<root>/a/b`. It begins as a link to the original. A write first turns each folder on its way
into a real one, which holds links to the original's entries, and then the file into a copy.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from dist_repro.verify.plan import View

#: These hold devices, sockets and shared memory, which a copy cannot stand for.
SYSTEM = ("/dev", "/proc", "/sys", "/run")
#: Begins the target of a link that stands for an original. It means the same as "/".
_STAND_IN = "/./"
#: The working directory is copied up to these limits, so that programs which we cannot redirect write to copies too.
MAX_FILE, MAX_TOTAL, MAX_ENTRIES = 256 << 20, 2 << 30, 20_000
_MAX_LINKS = 40
#: The variables that name a cache, and the folder that is used without them.
_CACHES = {
    "XDG_CACHE_HOME": "~/.cache",
    "TRITON_CACHE_DIR": "~/.triton/cache",
    **dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"), ""),
}


def is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _target(path: str) -> str | None:
    with suppress(OSError, ValueError):
        return os.readlink(path)
    return None


def _original(path: str) -> str | None:
    """What a place in the shadow stands for. None if it is the launch's own."""
    target = _target(path)
    return target[len(_STAND_IN) - 1 :] if target and target.startswith(_STAND_IN) else None


class Shadow:
    def __init__(self, home: str, shared: Sequence[str]) -> None:
        """The folders in `shared` are used as they are."""
        self._home, self.root, self._shared = home, os.path.join(home, "root"), shared

    def logical(self, path: str) -> str:
        """An absolute path, as the script would know it."""
        return path[len(self.root) :] or "/" if is_in(path, self.root) else path

    @contextmanager
    def _alone(self) -> Iterator[None]:
        import fcntl  # Windows lacks it, and must still get as far as being told so

        with open(os.path.join(self._home, "lock"), "a") as lock:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def locate(self, path: str, *, follow: bool = True, to_change: bool = False) -> str:
        """Where an absolute path leads. With `to_change`, the folder that holds that place is the launch's own."""
        here, rest = "", deque(self.logical(path).split("/"))
        for _ in range(_MAX_LINKS * 256):
            if not rest:
                return self.root + here
            name = rest.popleft()
            if name in ("", ".", ".."):
                here = here.rpartition("/")[0] if name == ".." else here
                continue
            place = f"{here}/{name}"
            if place in self._shared:
                return "/".join([place, *rest])
            is_last = not any(rest)
            target = self._target_of(self.root + place)
            if target is None or (is_last and not follow and not target.startswith(_STAND_IN)):
                here = place
            elif not target.startswith(_STAND_IN):  # one of the user's links
                here = "" if target.startswith("/") else here
                rest.extendleft(reversed(self.logical(target).split("/")))
            elif not to_change:
                return self._among_originals("/".join([target[len(_STAND_IN) - 1 :], *rest]), follow=follow)
            elif is_last or self.open_folder(self.root + place):
                here = place
            else:
                return "/".join([self.root + place, *rest])  # it is no folder, and the system will say so
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)

    def _target_of(self, place: str) -> str | None:
        try:
            return os.readlink(place)
        except FileNotFoundError:
            with self._alone():  # another rank may be replacing it
                return _target(place)
        except (OSError, ValueError):
            return None

    def _among_originals(self, path: str, *, follow: bool) -> str:
        """One of the user's links there may lead back to something that the launch has changed."""
        folder, name = os.path.split(path.rstrip("/"))
        real = os.path.realpath(path) if follow or name == ".." else os.path.join(os.path.realpath(folder), name)
        is_plain = real == os.path.normpath(path) and ".." not in path.split("/")
        return path if is_plain else self.locate(os.path.normpath(real), follow=follow)

    def open_folder(self, place: str) -> bool:
        """Make a folder in the shadow the launch's own. False if there is no folder at that place."""
        if _original(place) is not None:
            with self._alone():
                if (original := _original(place)) is not None and os.path.isdir(original):
                    self._mirror(original, place)
        return os.path.isdir(place)

    def _mirror(self, original: str, place: str) -> None:
        draft = os.path.join(self._home, os.urandom(8).hex())
        os.mkdir(draft)
        try:
            names = os.listdir(original)
        except PermissionError:  # as /home may be, which still leads to the user's own folders
            wanted = (self.logical(os.getcwd()), os.path.expanduser("~"))
            names = list({os.path.relpath(one, original).split("/")[0] for one in wanted if is_in(one, original)})
        for name in names:
            entry = os.path.join(original, name)
            target = _target(entry) or _STAND_IN + entry[1:]
            is_absolute = target.startswith("/") and not target.startswith(_STAND_IN)
            os.symlink(self.root + target if is_absolute else target, os.path.join(draft, name))
        os.chmod(draft, stat.S_IMODE(os.stat(original).st_mode) | stat.S_IRWXU)
        with suppress(FileNotFoundError):
            os.unlink(place)
        os.rename(draft, place)

    def own(self, path: str, *, follow: bool = True, empty: bool = False) -> str:
        """Where the launch's own copy of a file or folder is. With `empty`, a file's content is not needed."""
        place = self.locate(path, follow=follow, to_change=True)
        if _original(place) is None or self.open_folder(place):
            return place
        with self._alone():
            if (original := _original(place)) is not None and os.path.isfile(original):
                draft = os.path.join(self._home, os.urandom(8).hex())
                shutil.copyfile(os.devnull if empty else original, draft)
                shutil.copystat(original, draft)
                os.replace(draft, place)
            elif original is not None and not os.path.exists(original):  # another program has removed it
                os.unlink(place)
        return place

    def prepare(self, working_directory: str) -> list[str]:
        """Make the shadow, unless that has been done. Returns what the working directory's copy leaves out."""
        os.makedirs(self._home, mode=0o700, exist_ok=True)
        with self._alone():
            if os.path.isdir(self.root):
                return []
            self._mirror("/", self.root)
        left_out, folders, room, entries = [], deque([working_directory]), MAX_TOTAL, 0
        while folders:
            folder = folders.popleft()
            names = os.listdir(folder) if os.access(folder, os.R_OK | os.X_OK) else []
            is_tool = os.path.basename(folder) == ".git" or not {"pyvenv.cfg", "conda-meta"}.isdisjoint(names)
            if folder != working_directory and (is_tool or entries + len(names) > MAX_ENTRIES):
                left_out.append(folder)
                continue
            entries += len(names)
            self.own(folder)
            for path in (os.path.join(folder, name) for name in sorted(names)):
                with suppress(FileNotFoundError, PermissionError):
                    found = os.lstat(path)
                    if stat.S_ISDIR(found.st_mode) and path not in self._shared:
                        folders.append(path)
                    elif stat.S_ISREG(found.st_mode) and found.st_size > min(MAX_FILE, room):
                        left_out.append(path)
                    elif stat.S_ISREG(found.st_mode):
                        room -= found.st_size
                        self.own(path)
        return left_out


def shadow_of(view: View) -> Shadow:
    system = [folder for folder in SYSTEM if not is_in(view.working_directory, folder)]
    return Shadow(os.path.join(view.scratch, "shadow"), [*system, view.scratch, view.private])


def caches() -> dict[str, str]:
    named = {name: os.environ.get(name) or usual for name, usual in _CACHES.items()}
    return {name: os.path.realpath(os.path.expanduser(path)) for name, path in named.items() if path}


def variables_for_shadow(view: View) -> dict[str, str]:
    """Temporary files and caches pass between Python and compiled code, so both must be given the same real path."""
    shadow, temporary = shadow_of(view), os.path.join(view.private, "tmp")
    for folder in view.private, temporary:  # on another host there are none yet
        os.makedirs(folder, mode=0o700, exist_ok=True)
    in_shadow = {name: shadow.own(path) for name, path in {**caches(), "PWD": os.getcwd()}.items()}
    return {**in_shadow, "TMPDIR": temporary, "PYTHONDONTWRITEBYTECODE": "1"}
