"""Warns at a resume where the save left open what the script meant, unless the trace shows how it went on."""

from __future__ import annotations

from collections.abc import Iterator

from dist_repro.detectors.loader_misuse import read_ahead, usage_of
from dist_repro.errors import warn
from dist_repro.process.steps import Outcome, Step
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Detector
from dist_repro.run.loop_place import Loop, SavedPlace

_TIME_LIMIT = "To end a job early, call run.stop(), which saves where the loop stands."
_REORDERED = (
    "run.steps() was given other items, or another order of them, than the loop in which the checkpoint was saved, so "
    "this resume is not exact. If the script shuffles them, seed that by the epoch, as in "
    "np.random.default_rng(dist_repro.derive_seed('order', epoch)), or use dist_repro.torch.DataLoader."
)


class OpenQuestions(Detector):
    def __init__(self, core: RunCore) -> None:
        self._inbox, self._place, self._tracer, self._progress = core.inbox, core.place, core.tracer, core.progress
        self._rank = core.job.rank

    def restart(self, saved: SavedPlace, *, exact: bool) -> None:
        self._exact = exact
        #: The checkpoint's warnings. The resume itself gives none, because a script may only want the weights.
        self._doubts: list[str] = list(saved.get("doubts", ()))
        #: The loaders that were in the middle of a pass after the last step, and whether that was the saved run's.
        self._reading: list[str] = saved.get("reading", [])
        self._before_first_step = True
        #: Whether a step has ever passed over a loader that was in the middle of a pass.
        self._alternates: bool = saved.get("alternates", False)
        self._saved_by_hand = False

    def loop_opened(self, loop: Loop) -> None:
        if not loop.saved or loop.resumed or loop.loaders or self._place.loops != 1:
            return
        # The script may be beginning a new epoch. After only one loop, the job may just as well have finished.
        now, then = loop.describe(), loop.saved["parts"]
        if now["length"] is not None and (now["settings"], now["length"]) == (then["settings"], then["length"]):
            self._doubts.append(
                f"The saved run had ended its only run.steps() loop after {loop.saved['taken']} items, and this one "
                "begins again with the first. If that is a new epoch, all is well. To train up to a number of steps, "
                f"loop with `for step in run.steps(total)`. {_TIME_LIMIT}"
            )

    def before_step(self, step: Step) -> None:
        if self._saved_by_hand:
            self._saved_by_hand = False
            self._tracer.note_continuation(step.number)
        loop = self._place.loop
        # Only rank 0 is sure to have its own record: `run.state_dict()` gives one rank's to all.
        if loop and loop.reordered and not loop.taken and self._exact and self._rank == 0:
            warn(_REORDERED)
        if self._doubts:
            self.script_goes_on()

    def script_goes_on(self) -> None:
        doubts, self._doubts = self._doubts, []
        if self._exact and not self._tracer.went_on():
            for doubt in doubts:
                warn(doubt)

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        used, loop = [passes.name for passes in self._inbox.used], self._place.loop
        if self._reading and not set(self._reading) & set(used):
            known = self._alternates or (loop and loop.resumed) or self._tracer.has_record()
            if self._before_first_step and self._exact and not known:
                warn(self._another_loop(used))
            self._alternates = True
        self._reading, self._before_first_step = self._place.reading, False

    def _another_loop(self, used: list[str]) -> str:
        now = f"reads loader {used[0]!r}" if used else "does not read it"
        return (
            f"The checkpoint was saved in the middle of a pass over loader {self._reading[0]!r}, but the first step "
            f"after the resume {now}. If an earlier loop is running again, this resume is not exact. Skip the loops "
            "that were done, or join them in one: `run.steps(itertools.chain(first, second))`."
        )

    def notes(self, *, by_hand: bool) -> SavedPlace:
        self._saved_by_hand = by_hand and not self._progress.step
        unfinished = [passes for passes in self._inbox.own if passes.unfinished()]
        reading_ahead = [read_ahead(passes) for passes in unfinished if usage_of(passes).may_read_ahead]
        return {
            "alternates": self._alternates,
            "reading": [passes.name for passes in unfinished if passes.name in self._reading],
            "doubts": [*self._doubts, *reading_ahead, *(self._cut_short() if by_hand else ())],
        }

    def _cut_short(self) -> Iterator[str]:
        if left := self._place.left_epoch():
            name, position = left
            yield (
                f"The saved run left epoch {position.epoch} of loader {name!r} after {position.batches} batches, by "
                "`break` or by dropping its iterator, and then saved. That ends the epoch, so this run skips the rest "
                f"of it. {_TIME_LIMIT}"
            )
        elif missing := self._place.left_undone():
            yield (
                f"The saved run left step {self._progress.steps_done - 1} before its {' and '.join(missing)}, and then "
                f"saved. That step counts as done, so this run goes on without it. {_TIME_LIMIT}"
            )
