"""Exact repeats and resumes for Lightning's `Trainer`, on any number of processes."""

from dist_repro.integrations.lightning import packages  # noqa: F401 (it names the extra that is missing)
from dist_repro.integrations.lightning.callback import ReproCallback
from dist_repro.integrations.lightning.strategy import VirtualRanksStrategy

__all__ = ["ReproCallback", "VirtualRanksStrategy"]
