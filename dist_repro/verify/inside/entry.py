"""Puts a process on its launch's view of the files, and has it watched once the script imports a framework."""

from __future__ import annotations

import errno
import functools
import importlib
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from dist_repro import frameworks
from dist_repro.verify import plan as plans
from dist_repro.verify.inside import redirect, writes
from dist_repro.verify.inside.shadow import shadow_of, variables_for_shadow
from dist_repro.verify.plan import View

#: In a launch's folder: the trees that it removed.
REMOVED = "removed.jsonl"
_WATCHERS = {"torch": "torch_watcher", "keras": "keras_watcher", "tf_keras": "keras_watcher"}


def variables() -> dict[str, str]:
    """What makes each Python process of a command call `enter`."""
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def _or_by_copying(rename: Callable[..., None]) -> Callable[..., None]:
    """A view joins several mounts, and an overlay cannot rename a folder that it has not made."""

    def move(src: str, dst: str, **options: int | None) -> None:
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


def _enter_view(view: View, launch: Path) -> None:
    """A process that is not inside the launch's mounts uses the shadow. It may be on another host, or under srun."""
    if not os.path.ismount(view.private):
        shadow = shadow_of(view)
        shadow.prepare(view.working_directory)
        os.environ.update(variables_for_shadow(view))
        tempfile.tempdir = None
        redirect.install(shadow)
    os.rename, os.replace = _or_by_copying(os.rename), _or_by_copying(os.replace)
    sys.addaudithook(functools.partial(_note_removal, launch))


def enter() -> None:
    plan = plans.current()
    if plan is not None:
        _enter_view(View(*plan.view), Path(plan.scratch))
        writes.current()
    if plan is not None or os.environ.get(plans.TRACE):
        frameworks.after_imports(_WATCHERS, _arrived)


def _arrived(name: str) -> None:
    from dist_repro.verify.inside import session

    with session.current().guarded():
        importlib.import_module(f"dist_repro.verify.inside.{_WATCHERS[name]}").install(name)
