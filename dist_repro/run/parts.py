"""What a `Run` and a trainer's run have in common, and the one order in which observers see a step."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_repro import frameworks
from dist_repro.checkpoint.format.encoding import Encoder
from dist_repro.cluster.group import Cluster
from dist_repro.data.inbox import Inbox
from dist_repro.job import current
from dist_repro.process import steps, verify_plan
from dist_repro.process.steps import Observer
from dist_repro.rng import keras_seeds, replay
from dist_repro.rng.set_up_draws import set_up_draws
from dist_repro.run.rekeying import Rekeyer
from dist_repro.run.save_policy import SavePolicy
from dist_repro.run.step_checks import StepChecks
from dist_repro.run.stepper import Stepper
from dist_repro.run.tracer import Tracer
from dist_repro.startup import provenance
from dist_repro.state.registry import Registry
from dist_repro.storage.folders import Folder

if TYPE_CHECKING:
    from dist_repro.verify.agent import Agent


class Parts:
    """A run's registry, tracer and stepper.

    Making them is not collective, and raises for state that cannot be saved.
    """

    def __init__(
        self,
        cluster: Cluster,
        home: Folder,
        state: Mapping[str, Any],
        policy: SavePolicy,
        *,
        detailed: range | None,
        pin: bool = True,
        per_rank: Collection[str] = (),
        config: Any = None,
        check_steps: int = 2,
    ) -> None:
        self.cluster, self.home, self.policy, self.job = cluster, home, policy, current()
        provenance.learn_secrets(config)
        self.registry = registry = Registry(state, per_rank)
        keras_seeds.track(registry.keras_generators())
        replay.holders.add(registry)
        set_up_draws.run_made()
        self._of_frameworks: list[Observer] = []
        for framework in frameworks.active():
            self._of_frameworks += framework.state.prepare(registry.all_entries(), pin=pin)
        registry.encode(Encoder(leave_on_device=True))  # what cannot be stored fails now, and not at the first save
        registry.provenance = provenance.record(config, home, registry.contents(), with_git=cluster.rank == 0)
        self.tracer = Tracer(cluster, home, registry, detailed, check_steps)
        inbox = Inbox((loader.reader.position for loader in registry.loaders.values()), traced=self.tracer.enabled)
        self.stepper = Stepper(inbox=inbox)
        self.agent: Agent | None = None
        if plan := verify_plan.current():
            from dist_repro.verify import agent

            self.agent = agent.Agent(plan, Path(home.location), registry, policy, self.tracer)

    def assemble(self, *saving: Observer) -> None:
        """Set the observers. `saving` comes first, so a save sees each step after everything else has."""
        registry = self.registry
        self.stepper.observers = [
            *saving,
            StepChecks(self.cluster, registry),
            *([self.agent] if self.agent else []),
            self.tracer,
            Rekeyer(self.job.seed, None if registry.virtual_ranks else self.job.rank),
            *self._of_frameworks,
        ]
        self.stepper.inbox.adopt_loaders()
        steps.set_current(None)  # an earlier run may have been given up inside a step
