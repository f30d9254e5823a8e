"""Gives the launches of a command a private view of the user's files, in the strongest way that the host allows."""

from __future__ import annotations

import abc
import enum
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dist_repro.errors import ReproError
from dist_repro.process import secrets
from dist_repro.verify import janitor, overlay
from dist_repro.verify.inside.shadow import SYSTEM, caches, is_in, shadow_of, variables_for_shadow
from dist_repro.verify.plan import View
from dist_repro.verify.processes import PopenOptions

_OWN = "are the script's own, as if you had run it yourself"


class Method(str, enum.Enum):
    AUTO = "auto"
    OVERLAY = "overlay"
    COPY = "copy"


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if len(paths) > 5 else "")


class Isolation(abc.ABC):
    def __init__(self, view: View) -> None:
        self.view = view
        self._shadow = shadow_of(view)
        #: What to tell the user before the first launch.
        self.notice = ""
        self._used = False

    def logical(self, path: str) -> Path:
        """A path that a launch has reported, as the user knows it."""
        return Path(self._shadow.logical(path))

    def renew(self) -> None:
        """Forget what the launches have written, or the next might resume from it. Downloads into a cache stay."""
        used, self._used = self._used, True
        if not used:
            return
        old = self._home().rename(Path(self._home().parent, "outdated"))
        janitor.remove(Path(self._shadow.root).parent)  # ranks on other hosts use one beside the overlays
        self._make()
        for cache in sorted(caches().values()):
            place = None if is_in(self.view.working_directory, cache) else self._place_for(cache)
            written = place and old / place.relative_to(self._home())
            if place and written and written.is_dir() and os.path.realpath(written) == str(written):
                janitor.remove(place)
                written.rename(place)
        janitor.remove(old)

    def variables(self) -> dict[str, str]:
        return {}

    @abc.abstractmethod
    def popen_options(self) -> PopenOptions: ...

    @abc.abstractmethod
    def _home(self) -> Path:
        """The folder that holds all that the launches have written."""

    @abc.abstractmethod
    def _make(self) -> None: ...

    @abc.abstractmethod
    def _place_for(self, folder: str) -> Path | None:
        """Make the place for the writes to a folder, and return it."""


class _Overlays(Isolation):
    """Raises `OSError` if the host does not allow it, or the working directory cannot be covered."""

    def __init__(self, view: View, command: Sequence[str]) -> None:
        super().__init__(view)
        named = [os.path.realpath(word.rpartition("=")[2]) for word in command if "\0" not in word]
        usual = [os.path.realpath(one) for one in (Path.home(), tempfile.gettempdir(), "/var/tmp")]
        here = view.working_directory
        self._mounter = overlay.Mounter(view, [here, *usual, *named, *map(os.path.dirname, named)])
        try:
            subprocess.run(["true"], check=True, **self.popen_options())
        except subprocess.SubprocessError:
            raise OSError("this host allows no mounts in a namespace") from None
        self._covered, uncovered, as_user = json.loads(Path(view.private, overlay.OUTCOME).read_text())
        if self._covering(here, uncovered) is None:
            raise OSError(f"{here} cannot be covered")
        if as_user and (os.stat(here).st_uid, os.stat(here).st_gid) != (os.geteuid(), os.getegid()):
            raise OSError(f"{here} belongs to another user or group, whose files a user namespace cannot copy")
        self._uncovered = uncovered
        self.notice = (
            "The script runs on an overlay of the file system, and what it writes there is discarded. These writes "
            f"{_OWN}: to a server, under {', '.join(SYSTEM)}, "
            + (f"directly in {_listed(uncovered)}, " if uncovered else "")
            + "and, on ranks that srun or ssh starts, those that do not go through Python."
        )

    def _covering(self, path: str, uncovered: Sequence[str]) -> str | None:
        """The covered folder whose overlay takes a path's writes."""
        nearest = max((one for one in (*self._covered, *uncovered, *SYSTEM) if is_in(path, one)), key=len, default=None)
        return nearest if nearest in self._covered else None

    def popen_options(self) -> PopenOptions:
        return {"preexec_fn": self._mounter.enter}

    def _home(self) -> Path:
        return Path(self.view.private, overlay.LAYERS)

    def _make(self) -> None:
        self._home().mkdir()

    def _place_for(self, folder: str) -> Path | None:
        if (covered := self._covering(folder, self._uncovered)) is None:
            return None
        place = overlay.upper_layer(self.view.private, covered) / os.path.relpath(folder, covered)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


class _Copy(Isolation):
    def __init__(self, view: View, reason: str) -> None:
        super().__init__(view)
        left_out = [os.path.relpath(path) for path in self._shadow.prepare(view.working_directory)]
        self.notice = (
            f"The script runs in a copy of the working directory{reason}, and Python's writes outside it are "
            f"redirected. These writes {_OWN}: to a server, and those of compiled code or other programs to absolute "
            "paths, or to paths that lead out of the working directory."
            + (
                f" The same goes for what is too large to copy, or is a tool's: {_listed(left_out)}."
                if left_out
                else ""
            )
        )

    def variables(self) -> dict[str, str]:
        return variables_for_shadow(self.view)

    def popen_options(self) -> PopenOptions:
        return {"cwd": self._shadow.own(self.view.working_directory)}

    def _home(self) -> Path:
        return Path(self._shadow.root).parent

    def _make(self) -> None:
        self._shadow.prepare(self.view.working_directory)

    def _place_for(self, folder: str) -> Path | None:
        place = self._shadow.own(folder)
        if not is_in(place, self._shadow.root):
            return None
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return Path(place)


def _choose(view: View, command: Sequence[str], method: Method) -> Isolation:
    if method is Method.COPY or sys.platform != "linux":
        return _Copy(view, "")
    try:
        return _Overlays(view, command)
    except OSError as error:
        if method is Method.OVERLAY:
            raise ReproError(f"--isolation overlay does not work here: {error}. Use --isolation copy.") from None
        return _Copy(view, f", because {error}")


@contextmanager
def isolated(command: Sequence[str], method: Method, keep_in: Path | None) -> Iterator[Isolation]:
    """Make a scratch folder and a view for a command's launches. With `keep_in`, the folder is made there, and stays.

    The views hold copies of the user's files, so they are removed even then.
    """
    if sys.platform == "win32":
        raise ReproError("This command stops a job with signals that Windows lacks. Run it under WSL.")
    if keep_in is not None:
        keep_in.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="dist-repro-verify-", dir=keep_in)).resolve()
    secrets.learn_command(command)
    private = os.path.realpath(tempfile.mkdtemp(prefix="dist-repro-"))
    view = View(str(scratch), private, os.getcwd())
    shadows = [Path(shadow_of(view).root).parent, scratch / "outdated"]
    with janitor.removing([Path(private), *(shadows if keep_in else [scratch])], tag=view.scratch):
        yield _choose(view, command, method)
