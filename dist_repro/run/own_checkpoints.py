"""The destination of `Run(None, ...)`: one small value for the checkpoints that the script writes itself.

To find values that differ between ranks, and so need `gather=True`, the ranks compare theirs after steps 1, 2, 4, 8, 16
and 32 of each launch. If ranks may take different numbers of steps, they compare once, after the first.

Draws between steps come from a stream of the seed, the step and the rank, so that a rank can find them again without
having saved them. If the script draws after a step and then saves, and draws again after the resume before its first
step, that takes `gather=True` too, and the resume stops without it.
"""

from __future__ import annotations

import base64
from typing import Any

from dist_repro.checkpoint import embedded
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.records import Additions
from dist_repro.errors import Once, ReproError
from dist_repro.process.steps import Outcome, Step
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.run import differences
from dist_repro.run.core import RunCore
from dist_repro.run.embedded import Embedded
from dist_repro.run.recording import Recording
from dist_repro.run.tracer import Moment
from dist_repro.state import agreement, remainder
from dist_repro.state.changes import Change, named
from dist_repro.state.registry import path

_SAVE, _LOAD = "run.state_dict()", "run.load_state_dict()"
#: After so many steps of a launch, the ranks look for what each has for itself.
_COMPARED_AFTER = (1, 2, 4, 8, 16, 32)
_DRAWN = (
    "The script drew random numbers before it saved, and again before this first step, but only one rank's generators "
    "were saved. Save with run.state_dict(gather=True) on all ranks."
)


class OwnCheckpoints(Embedded):
    periodic, is_the_scripts = False, True

    def __init__(self, core: RunCore) -> None:
        theirs = [name for name, entry in core.registry.entries.items() if entry.is_saved_by_user()]
        super().__init__(core, theirs)
        self._once = Once()
        #: The steps that this launch has taken.
        self._taken = 0
        #: The entries' digests at a call of `state_dict` in the step in progress.
        self._inside: dict[str, str] | None = None
        #: The variables that have been seen to differ between ranks.
        self._own_variables: list[str] = []
        #: After a resume that lacked this rank's generators, where they stood.
        self._guessed: dict[str, str] | None = None
        if core.job.rank and not core.registry.virtual_ranks:  # a resume may give this rank the buffers of rank 0
            core.tracer.left_out = {name for name in theirs if core.registry.entries[name].buffers()}

    def before_step(self, step: Step) -> None:
        guessed, self._guessed = self._guessed, None
        if guessed is not None and guessed != global_generators.fingerprints():
            self.core.differences.add([_DRAWN])

    def after_step(self, step: Step) -> None:
        inside, self._inside = self._inside, None
        if step.outcome is Outcome.RAISED:
            return
        self._taken += 1
        changed = [] if inside is None else [name for name, now in self._digests().items() if inside.get(name) != now]
        if changed and step.outcome is Outcome.FINISHED:
            raise ReproError(
                f"{', '.join(changed)} changed after run.state_dict(), in the same step. A resume counts that step as "
                "done, and so would lack the change. Save at the end of the step."
            )
        if self._taken == 1:  # it is the one step that all ranks are sure to take
            registry = self.core.registry
            agreement.require_no_drift(self.core.cluster, "run.step()", registry, step.steps_done, registry.pinned())
        if self._taken == 1 or (self._taken in _COMPARED_AFTER and self.core.registry.ranks_keep_step()):
            self.remainder.compare_ranks("run.step()")
            self._compare_variables()
        self._rekey()

    def _steering(self) -> dict[str, str]:
        """By label, a digest of each variable that has changed, and that goes into training itself."""
        guide = self.core.guide
        names, changes = guide.script.selection.steering(), Recording(guide.script).by_hand().variables
        return {label: remainder.digest_of(part, label) for label, part in named(changes, names)}

    def _compare_variables(self) -> None:
        """Collective: learn which of them another rank has changed otherwise than rank 0."""

        def differing(by_rank: list[dict[str, str]]) -> list[str]:
            return [label for one in by_rank for label, value in one.items() if by_rank[0].get(label) != value][:1]

        if self.core.cluster.world_size > 1:
            self._own_variables += self.core.cluster.agree("run.step()", self._steering, differing)

    def _digests(self) -> dict[str, str]:
        """A hash of each entry, to see whether it changes. Models and optimizers are large, and get quick ones."""
        registry = self.core.registry
        large = [name for name, entry in registry.entries.items() if entry.is_saved_by_user()]
        quick = registry.fingerprints(only=large)
        found = {name: quick[name].result() if name in quick else "" for name in large}
        for name, entry in registry.entries.items():
            if name not in large and name not in registry.loaders:
                found[name] = remainder.digest_of(entry.state(), name)
        return {**{path(name): value for name, value in found.items()}, **self._steering()}

    def _rekey(self) -> None:
        """Seed the generators for the code between steps, so that a resumed rank needs no saved state of them."""
        core = self.core
        global_generators.rekey(derivations.after_step(core.job.seed, core.progress.steps_done, core.keyed_rank))

    def _has_drawn(self) -> bool:
        """Whether the script has drawn from a global generator since the last step."""
        now = global_generators.fingerprints()
        with isolate_rng():
            self._rekey()
            return now != global_generators.fingerprints()

    def close(self, *, failed: bool) -> None:
        self.core.close()

    def _describe(self) -> tuple[Additions, dict[str, Change]]:
        progress = self.core.progress
        if progress.step is None:
            self.core.doubts.refuse_failed_step(even_if_caught=True)
            if progress.last is not None and not progress.last.may_save:
                self._once.warn(
                    f"{_SAVE} follows a step(save=False). Gradients that are accumulating anywhere but in a torch "
                    "model's .grad are lost on resume. Save after the step that updates the weights."
                )
        self.core.inbox.count_passes()
        inside = progress.step is not None
        place, script = self.core.guide.record(Moment.BY_HAND, is_last=inside)
        if problem := self.core.registry.set_since() or script.refusal or self.core.differences.error:
            raise ReproError(str(problem))
        self._inside = self._digests() if inside else None
        drawn = not inside and self._has_drawn()
        return {"loop": place, "inside step": inside, "drawn": drawn}, script.variables

    def state_dict(self, *, gather: bool) -> dict[str, str]:
        core = self.core
        done = core.progress.steps_done + (1 if core.progress.step else 0)
        if gather:
            data = self.remainder.of_all_ranks(_SAVE, done, *core.cluster.together(_SAVE, self._describe))
        elif reason := self.remainder.needs_gathering() or next(
            (f"{label} differs between ranks" for label in self._own_variables), None
        ):
            raise ReproError(
                f"{reason}, and this call sees only one rank's. Call run.state_dict(gather=True) on all ranks, outside "
                "any `if rank == 0:`."
            )
        else:
            data = self.remainder.of_this_rank(done, *self._describe())
        if self._taken or core.progress.step:
            core.supervisor.saved(done, by_hand=True)
        # DCP keeps one value for each key, so with it each rank gets its own back.
        key = "all ranks" if gather or core.registry.virtual_ranks else f"rank {core.job.rank}"
        return {key: base64.b64encode(data).decode()}

    def _unpack(self, value: Any) -> Checkpoint:
        try:
            (text,) = value.values()
            data = base64.b64decode(text)
        except (AttributeError, TypeError, ValueError):
            raise ReproError(
                f"run.load_state_dict() got a {type(value).__name__} that is not from run.state_dict(). Pass what that "
                "returned, unchanged, on every rank."
            ) from None
        return embedded.unpack(data, self.core.home, "your checkpoint")

    def load_state_dict(self, value: object, *, exact: bool) -> None:
        core, exact = self.core, differences.is_exact(exact)
        checkpoint = core.cluster.together(_LOAD, lambda: self._unpack(value))
        done, before = checkpoint.manifest.step, global_generators.capture()
        agreement.require(core.cluster, _LOAD, lambda: [agreement.Claim("the checkpoint's step", done)])
        core.cluster.together(_LOAD, lambda: core.prepare_resume(_LOAD))
        cause = (
            "load it from the same checkpoint before this call, on every rank. DCP loads its keys in alphabetical "
            "order, so there the run's key must come last. If it was loaded first, the checkpoint is damaged: use an "
            "earlier one, or pass exact=False."
        )
        self.resume(_LOAD, checkpoint, exact=exact, cause=cause)
        self._taken = 0
        with well_formed(checkpoint.where):
            tree = self.remainder.tree_of(checkpoint)
            own = tree["remainder"]["rank"] in (None, core.job.rank) or core.registry.virtual_ranks
            if not own and not done:
                global_generators.restore(before)
            elif tree["inside step"] or not own:
                self._rekey()
                self._guessed = global_generators.fingerprints() if tree["drawn"] and exact else None
        if core.guide.way_back:
            core.guide.way_back.reentry.keep_generators()
