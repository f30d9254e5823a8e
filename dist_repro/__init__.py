"""Distributed training that repeats and resumes to the bit."""

import importlib as _importlib
import typing as _typing

from dist_repro.version import __version__ as __version__

__all__ = [
    "Job",
    "ReproError",
    "ReproWarning",
    "Run",
    "current",
    "derive_seed",
    "environment",
    "gather_rng_state",
    "get_rng_state",
    "init",
    "isolate_rng",
    "load",
    "restore_rng_state",
    "set_deterministic",
    "set_rng_state",
    "shared",
    "stored_seed",
    "worker_init",
]

#: Each name is imported on first use, so a program pays only for the layers that it uses.
_HOMES = {
    "checkpoint.reading": ("load", "stored_seed"),
    "startup.initialization": ("init",),
    "errors": ("ReproError", "ReproWarning"),
    "startup.environments": ("environment",),
    "job": ("Job", "current"),
    "rng.portable": ("get_rng_state", "set_rng_state"),
    "rng.streams": ("derive_seed", "isolate_rng", "shared", "worker_init"),
    "startup.gathered_rng": ("gather_rng_state", "restore_rng_state"),
    "run.run": ("Run",),
    "startup.determinism": ("set_deterministic",),
}

if _typing.TYPE_CHECKING:
    from dist_repro import tensorflow as tensorflow
    from dist_repro import torch as torch
    from dist_repro.checkpoint.reading import load, stored_seed
    from dist_repro.errors import ReproError, ReproWarning
    from dist_repro.job import Job, current
    from dist_repro.rng.portable import get_rng_state, set_rng_state
    from dist_repro.rng.streams import derive_seed, isolate_rng, shared, worker_init
    from dist_repro.run.run import Run
    from dist_repro.startup.determinism import set_deterministic
    from dist_repro.startup.environments import environment
    from dist_repro.startup.gathered_rng import gather_rng_state, restore_rng_state
    from dist_repro.startup.initialization import init
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_importlib.import_module(f"dist_repro.{home}"), name)
                return globals()[name]
        frameworks = _importlib.import_module("dist_repro.frameworks")
        if name in frameworks.NAMES:
            return frameworks.package(name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
