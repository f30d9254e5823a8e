"""Stops a run that could only go on to a wrong result, or to a save that fails."""

from __future__ import annotations

from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run.guide import Guide
from dist_repro.run.recording import Recording
from dist_repro.startup import determinism
from dist_repro.state import agreement
from dist_repro.state.registry import Registry


class StepChecks(Observer):
    def __init__(self, cluster: Cluster, registry: Registry) -> None:
        self._cluster, self._registry = cluster, registry
        #: The steps that this launch has begun.
        self._begun = 0

    def before_step(self, step: Step) -> None:
        determinism.enforce()
        if problem := self._registry.set_since():
            raise ReproError(problem)
        begun, self._begun = self._begun, self._begun + 1
        # Each save compares the replicas too. This finds drift early, and in a run that makes no saves.
        is_power_of_two = begun > 0 and begun & (begun - 1) == 0
        loaders = self._registry.loaders.values()
        if is_power_of_two and any(one.reader.passes.training for one in loaders) and self._registry.ranks_keep_step():
            agreement.require_no_drift(
                self._cluster, "run.step()", self._registry, step.number, self._registry.pinned()
            )


class TrialSave(Observer):
    """Finds after a launch's first steps what cannot be stored, and not hours later at a preemption.

    Each rank looks for itself, since a step must not wait for the others.
    """

    def __init__(self, registry: Registry, guide: Guide) -> None:
        self._registry, self._guide = registry, guide
        #: Only a second look shows that something keeps changing.
        self._looks_left = 2

    def after_step(self, step: Step) -> None:
        if not self._looks_left or step.outcome is not Outcome.FINISHED:
            return
        self._looks_left -= 1
        self._registry.try_to_encode()
        script = self._guide.calls.state() or Recording(self._guide.script, everything=True).by_hand()
        if refusal := self._registry.refusal or script.refusal:
            raise ReproError(refusal)
