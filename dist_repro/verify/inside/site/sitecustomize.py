"""Starts the watcher, and then gives way to the user's own sitecustomize."""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if importlib.util.find_spec("dist_repro") is not None:  # the command may also start other Pythons
        from dist_repro.verify.inside import entry

        entry.enter()
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = ours
    else:
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    _start()
