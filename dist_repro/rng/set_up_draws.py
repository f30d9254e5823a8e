"""Makes the draws of a script's set-up code again after a resume, wherever that code stands.

A split or a `shared()` block that comes after `resume()` would draw from the restored streams, and so hold out other
rows than the first launch did. So checkpoints list these draws, and the resumed script gets the same ones as it comes
by again. Draws at the top of an epoch are not set-up: those go on with the restored streams.

A checkpoint lists the last 256. On several ranks, a `random_split` before any step draws from rank 0's set-up stream,
which only splits advance. So a script that splits before any other draw gets the same rows on any number of processes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dist_repro.process import frames, steps

SHARED, SPLIT = "shared", "split"
#: So many draws at most are followed. A script with more makes them as it trains.
_MAX_DRAWS = 256


class Draw(NamedTuple):
    kind: str
    #: The name and group of a block, or the number of rows that were split.
    subject: str
    #: A digest of the outcome.
    outcome: str
    #: What makes the draw again. None for one from before the run, which the script makes before it resumes.
    source: str | None
    #: Whether the script makes it inside a loop.
    in_loop: bool = False


class SetUpDraws:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.made: list[Draw] = []
        #: The draws since the last step, each with the loops around it. The next step shows which are set-up.
        self._latest: list[tuple[Draw, set[frames.Loop]]] = []
        #: A checkpoint's draws that this launch has yet to make.
        self._due: list[Draw] = []
        #: Where the latest run was made. A loop around that, such as one over folds, is not training's.
        self._run_made_at: frames.Stack | None = None

    def run_made(self) -> None:
        self.made = self.all()
        self._latest, self._due, self._run_made_at = [], [], frames.stack()

    def all(self) -> list[Draw]:
        """For a checkpoint. A draw inside a loop is left out until a step shows that it is not training's loop."""
        outside_loops = [draw for draw, _ in self._latest if not draw.in_loop]
        return [*self.made, *outside_loops, *self._due][-_MAX_DRAWS:]

    def _inner_loops(self) -> set[frames.Loop]:
        return frames.open_loops(frames.stack()) - frames.open_loops(self._run_made_at or ())

    def note(self, kind: str, subject: str, outcome: str, source: str) -> None:
        if steps.current() is not None or len(self._latest) >= _MAX_DRAWS:
            return
        if self._run_made_at is None:
            self.made = [*self.made, Draw(kind, subject, outcome, None)][-_MAX_DRAWS:]
        else:
            loops = self._inner_loops()
            self._latest.append((Draw(kind, subject, outcome, source, bool(loops)), loops))

    def again(self, kind: str, subject: str) -> str | None:
        """What the saved run made this draw from, if it was one of its set-up."""
        if not self._due:
            return None
        wanted = kind, subject, bool(self._inner_loops())
        draw = next((draw for draw in self._due if (draw.kind, draw.subject, draw.in_loop) == wanted), None)
        if draw is None:
            return None
        self._due.remove(draw)
        self.made.append(draw)
        return draw.source

    def step_begins(self) -> None:
        if self._latest:
            training = self._inner_loops()
            self.made += [draw for draw, loops in self._latest if training.isdisjoint(loops)]
            self.made, self._latest = self.made[-_MAX_DRAWS:], []
        if self._due:  # the script has skipped them, but a later launch may not
            self.made, self._due = self.made + self._due, []

    def resume(self, saved: Sequence[Sequence[object]]) -> None:
        """Go on from what `all` returned."""
        self.made, self._latest, self._due = self.made + [draw for draw, _ in self._latest], [], []
        unmatched = [draw[:3] for draw in self.made]
        for draw in map(Draw._make, saved):
            if draw[:3] in unmatched:
                unmatched.remove(draw[:3])
            elif draw.source is not None:
                self._due.append(draw)


set_up_draws = SetUpDraws()


def splits_in(draws: Sequence[Sequence[object]]) -> dict[str, list[str]]:
    """By the number of rows, the outcomes of the splits."""
    found: dict[str, list[str]] = {}
    for draw in map(Draw._make, draws):
        if draw.kind == SPLIT:
            found.setdefault(draw.subject, []).append(draw.outcome)
    return found
