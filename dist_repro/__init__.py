"""Distributed training that repeats and resumes to the bit."""

from __future__ import annotations

from types import ModuleType as _ModuleType

from dist_repro import frameworks as _frameworks
from dist_repro.checkpoint.reading import load, stored_seed
from dist_repro.coordinator import init
from dist_repro.errors import ReproError, ReproWarning
from dist_repro.fingerprint import environment
from dist_repro.job import Job, current
from dist_repro.rng.portable import get_rng_state, set_rng_state
from dist_repro.rng.streams import derive_seed, isolate_rng, shared
from dist_repro.rng.workers import worker_init
from dist_repro.rng_exchange import gather_rng_state, restore_rng_state
from dist_repro.run import Run
from dist_repro.settings import set_deterministic
from dist_repro.version import VERSION as _VERSION

__version__ = _VERSION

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


def __getattr__(name: str) -> _ModuleType:
    """Import a framework's part of the package, such as `dist_repro.torch`, on first use."""
    if name in _frameworks.NAMES:
        return _frameworks.package(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
