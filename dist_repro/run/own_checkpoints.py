"""Starts a `Run` that has no directory, and gives the user's own checkpoints what they leave out."""

from __future__ import annotations

import base64
import weakref
from typing import Any

from dist_repro.checkpoint import embedded
from dist_repro.checkpoint.format.contents import Checkpoint, well_formed
from dist_repro.errors import Once, ReproError, warn
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.run.doubts import Doubts
from dist_repro.run.loop_place import LoopPlace
from dist_repro.run.parts import Parts
from dist_repro.state import agreement, remainder
from dist_repro.state.registry import path
from dist_repro.state.remainder import Remainder

_SAVE, _LOAD = "run.state_dict()", "run.load_state_dict()"
#: After so many steps of a launch, the ranks look for what each has for itself.
_COMPARED_AFTER = (1, 2, 4, 8, 16, 32)


class OwnCheckpoints(Observer):
    def __init__(self, parts: Parts) -> None:
        self._parts: Parts = weakref.proxy(parts)
        theirs = [name for name, entry in parts.registry.entries.items() if entry.is_saved_by_user()]
        self._remainder = Remainder(parts.cluster, parts.registry, theirs, attributes=True)
        self.place, self._once = LoopPlace(parts), Once()
        self._doubts = Doubts(weakref.proxy(parts.stepper), self.place)
        self._started = self._closed = False
        #: The steps that this launch has taken.
        self._taken = 0
        #: The entries' digests at a call of `state_dict` in the step in progress.
        self._inside: dict[str, str] | None = None
        #: After a resume that lacked this rank's generators, where they stood.
        self._guessed: dict[str, str] | None = None
        if parts.job.rank and not parts.registry.virtual_ranks:  # a resume may give this rank the buffers of rank 0
            parts.tracer.left_out = {name for name in theirs if parts.registry.entries[name].buffers()}

    def before_step(self, step: Step) -> None:
        if self._closed:
            raise ReproError("This Run has been closed. Make a new one.")
        if not self._started:
            agreement.require_same_run(self._parts.cluster, "run.step()", self._parts.registry, weights=True)
            self._parts.tracer.start("run.step()", step.number, repeats=False)
            self._started = True
        guessed, self._guessed = self._guessed, None
        if guessed is not None and guessed != global_generators.fingerprints():
            warn(
                "The script drew random numbers before it saved, and again before this first step, but only one rank's "
                "generators were saved. If those draws change the training, save with run.state_dict(gather=True) on "
                "all ranks."
            )
        self.place.before_step(step)
        self._doubts.clear()

    def after_step(self, step: Step) -> None:
        self.place.count(step)
        inside, self._inside = self._inside, None
        if step.outcome is Outcome.RAISED:
            return
        self._taken += 1
        changed = [] if inside is None else [name for name, now in self._digests().items() if inside.get(name) != now]
        if changed:
            self._once.warn(
                f"{', '.join(map(path, changed))} changed after run.state_dict(), in the same step. A resume counts "
                "that step as done, and so lacks the change. Save at the end of the step."
            )
        if self._taken == 1:  # it is the one step that all ranks are sure to take
            registry = self._parts.registry
            agreement.require_no_drift(self._parts.cluster, "run.step()", registry, step.steps_done, registry.pinned())
        if self._taken == 1 or (self._taken in _COMPARED_AFTER and self._parts.registry.ranks_keep_step()):
            self._remainder.compare_ranks("run.step()")
        self._rekey()

    def _digests(self) -> dict[str, str]:
        """A hash of each entry, to see whether it changes. Models and optimizers are large, and get quick ones."""
        registry = self._parts.registry
        large = [name for name, entry in registry.entries.items() if entry.is_saved_by_user()]
        quick = registry.fingerprints(only=large)
        found = {name: quick[name].result() if name in quick else "" for name in large}
        for name, entry in registry.entries.items():
            if name not in large and name not in registry.loaders:
                found[name] = remainder.digest_of(entry.state(), name)
        return found

    def _rekey(self) -> None:
        """Seed the generators for the code between steps, so that a resumed rank needs no saved state of them."""
        parts = self._parts
        rank = None if parts.registry.virtual_ranks else parts.job.rank
        global_generators.rekey(derivations.after_step(parts.job.seed, parts.stepper.steps_done, rank))

    def _has_drawn(self) -> bool:
        """Whether the script has drawn from a global generator since the last step."""
        now = global_generators.fingerprints()
        with isolate_rng():
            self._rekey()
            return now != global_generators.fingerprints()

    def stop_if_checking(self) -> None:
        """Does nothing, since a run without a directory takes no check steps."""

    def close(self, *, failed: bool) -> None:
        self._closed = True
        self._parts.tracer.close()

    def _describe(self) -> dict[str, Any]:
        stepper = self._parts.stepper
        if stepper.step is None:
            self._doubts.refuse_failed_step(even_if_caught=True)
            if stepper.last is not None and not stepper.last.may_save:
                self._once.warn(
                    f"{_SAVE} follows a step(save=False). Gradients that are accumulating anywhere but in a torch "
                    "model's .grad are lost on resume. Save after the step that updates the weights."
                )
        stepper.inbox.before_save(self._once)
        if problem := self._parts.registry.set_since():
            raise ReproError(problem)
        inside = stepper.step is not None
        self._inside = self._digests() if inside else None
        drawn = not inside and self._has_drawn()
        return {"loop": self.place.record(by_hand=True), "inside step": inside, "drawn": drawn}

    def state_dict(self, *, gather: bool) -> dict[str, str]:
        parts = self._parts
        done = parts.stepper.steps_done + (1 if parts.stepper.step else 0)
        if gather:
            data = self._remainder.of_all_ranks(_SAVE, done, parts.cluster.together(_SAVE, self._describe))
        elif reason := self._remainder.needs_gathering():
            raise ReproError(
                f"{reason}, and this call sees only one rank's. Call run.state_dict(gather=True) on all ranks, outside "
                "any `if rank == 0:`."
            )
        else:
            data = self._remainder.of_this_rank(done, self._describe())
        if parts.agent and (self._taken or parts.stepper.step):
            parts.agent.saved(done, by_hand=True)
        # DCP keeps one value for each key, so with it each rank gets its own back.
        key = "all ranks" if gather or parts.registry.virtual_ranks else f"rank {parts.job.rank}"
        return {key: base64.b64encode(data).decode()}

    def _unpack(self, value: Any) -> Checkpoint:
        if self._parts.stepper.step is not None:
            raise ReproError("run.load_state_dict() was called inside a step. Call it before the training loop.")
        try:
            (text,) = value.values()
            data = base64.b64decode(text)
        except (AttributeError, TypeError, ValueError):
            raise ReproError(
                f"run.load_state_dict() got a {type(value).__name__} that is not from run.state_dict(). Pass what that "
                "returned, unchanged, on every rank."
            ) from None
        return embedded.unpack(data, self._parts.home, "your checkpoint")

    def load_state_dict(self, value: Any, *, exact: bool) -> None:
        parts = self._parts
        checkpoint = parts.cluster.together(_LOAD, lambda: self._unpack(value))
        done, before = checkpoint.manifest.step, global_generators.capture()
        agreement.require(parts.cluster, _LOAD, lambda: [agreement.Claim("the checkpoint's step", done)])
        parts.stepper.inbox.adopt_loaders()
        cause = (
            "load it from the same checkpoint before this call, on every rank. DCP loads its keys in alphabetical "
            "order, so there the run's key must come last. If it was loaded first, the checkpoint is damaged: use an "
            "earlier one, or pass exact=False."
        )
        restored = self._remainder.restore(_LOAD, checkpoint, exact=exact, cause=cause)
        parts.stepper.restart(done)
        with well_formed(checkpoint.where):
            self.place.restart(restored.place, exact=exact)
            tree = self._remainder.tree_of(checkpoint)
            own = tree[remainder.KEY]["rank"] in (None, parts.job.rank) or parts.registry.virtual_ranks
            if not own and not done:
                global_generators.restore(before)
            elif tree["inside step"] or not own:
                self._rekey()
                self._guessed = global_generators.fingerprints() if tree["drawn"] and exact else None
        parts.tracer.start(_LOAD, done, repeats=exact)
        if exact:
            self.place.watch_resume(_LOAD)
        self._started, self._taken = True, 0
        self._doubts.clear()
        parts.stepper.inbox.awaits_first_step = True
