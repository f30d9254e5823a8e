"""Sees to it that a process of a launch works on a private view of the files."""

from __future__ import annotations

import errno
import functools
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from dist_repro.verify.inside import redirect
from dist_repro.verify.inside.shadow import SYSTEM, Shadow, is_in
from dist_repro.verify.plan import View

#: In a launch's folder: the trees that it removed.
REMOVED = "removed.jsonl"
#: The variables that name a cache, and the folder that is used without them.
_CACHES = {
    "XDG_CACHE_HOME": "~/.cache",
    "TRITON_CACHE_DIR": "~/.triton/cache",
    **dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"), ""),
}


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


def _or_by_copying(rename: Callable[..., None]) -> Callable[..., None]:
    """A view joins several mounts, and an overlay cannot rename a folder that it has not made."""

    def move(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options:
                raise
            draft = f"{os.fsdecode(dst).rstrip('/')}.{os.urandom(4).hex()}"
            if os.path.isdir(src) and not os.path.islink(src):
                rename(shutil.copytree(src, draft, symlinks=True), dst)
                shutil.rmtree(src)
            else:
                rename(shutil.copy2(src, draft, follow_symlinks=False), dst)
                os.unlink(src)

    return functools.wraps(rename)(move)


def _note_removal(launch: Path, event: str, args: Any) -> None:
    """An audit hook."""
    if event == "shutil.rmtree":
        with suppress(OSError), open(launch / REMOVED, "a") as file:
            print(json.dumps(os.path.realpath(os.fsdecode(args[0]))), file=file)


def enter(view: View, launch: Path) -> None:
    """A process that is not inside the launch's mounts uses the shadow. It may be on another host, or under srun."""
    if not os.path.ismount(view.private):
        shadow = shadow_of(view)
        shadow.prepare(view.working_directory)
        os.environ.update(variables_for_shadow(view))
        tempfile.tempdir = None
        redirect.install(shadow)
    os.rename, os.replace = _or_by_copying(os.rename), _or_by_copying(os.replace)
    sys.addaudithook(functools.partial(_note_removal, launch))
