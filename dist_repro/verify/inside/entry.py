"""Sets a process up to be watched. It imports no framework, and waits for the script to do so."""

from __future__ import annotations

import importlib
import os
from pathlib import Path

from dist_repro import frameworks
from dist_repro.verify import plan as plans
from dist_repro.verify.inside import files

#: The directory of `run --trace`.
TRACE = "DIST_REPRO_WATCH"
_WATCHERS = {"torch": "torch_watcher", "keras": "keras_watcher", "tf_keras": "keras_watcher"}


def variables() -> dict[str, str]:
    """What makes each Python process of a command call `enter`."""
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def enter() -> None:
    plan = plans.current()
    if plan is not None:
        files.enter(plans.View(*plan.view), Path(plan.scratch))
    if plan is not None or os.environ.get(TRACE):
        frameworks.after_imports(_WATCHERS, _arrived)


def _arrived(name: str) -> None:
    from dist_repro.verify.inside import session

    with session.current().guarded():
        importlib.import_module(f"dist_repro.verify.inside.{_WATCHERS[name]}").install(name)
