"""Chooses a run's detectors."""

from __future__ import annotations

from dist_repro.detectors.loader_misuse import LoaderMisuse
from dist_repro.detectors.loop_counters import LoopCounters
from dist_repro.detectors.open_questions import OpenQuestions
from dist_repro.detectors.resume_watch import ResumeWatch
from dist_repro.detectors.update_period import UpdatePeriod
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Detector


def for_run(core: RunCore, *, scripts_loop: bool) -> list[Detector]:
    """Return them in the order in which they warn. None holds the core, which holds them."""
    detectors: list[Detector] = [LoaderMisuse(core.inbox)]
    if scripts_loop:
        detectors += [ResumeWatch(core), LoopCounters(core), UpdatePeriod(), OpenQuestions(core)]
    for detector in detectors:
        detector.restart({}, exact=True)
    return detectors
