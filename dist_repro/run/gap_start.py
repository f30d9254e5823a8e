"""Remembers the script as its inner loop ends, for a preemption that arrives during the evaluation that follows.

Such a job cannot wait for the next step. It goes back to this point, saves, and repeats the evaluation when it resumes.

It first waits 3 s for the next step, or 15 s on several ranks. It cannot go back if the code since the last step has
changed a model or another large entry, or stands in the middle of a pass. Then, if no step begins within 60 s of
SIGTERM, the user's own handler is called, or else `SystemExit(143)` is raised, and an extra checkpoint keeps the steps.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from dist_repro.checkpoint.encoding import copy_of
from dist_repro.rng.portable import get_rng_state, set_rng_state
from dist_repro.run.core import RunCore
from dist_repro.run.loop_place import SavedPlace
from dist_repro.run.moments import ScriptState
from dist_repro.run.tracer import Moment
from dist_repro.state import signatures
from dist_repro.state.undoing import Undo

#: Seconds that SIGTERM then waits for the next step, with one process and with several. Most schedulers give 30.
_PATIENCE = (3.0, 15.0)
#: Marks take at most this share of the time, so very short epochs do not all get one.
_SHARE = 0.005


class _Mark(NamedTuple):
    place: SavedPlace
    script: ScriptState
    undo: Undo
    generators: dict[str, Any]


class GapStart:
    def __init__(self, core: RunCore) -> None:
        self._core = core
        self._mark: _Mark | None = None
        self._not_before = 0.0
        #: Whether the gap before was long, or there has been none yet.
        self._is_worth_it = True
        self._began: float | None = None

    def step_begins(self) -> None:
        if self._began is not None:
            self._is_worth_it = time.monotonic() - self._began > _PATIENCE[0]
            self._mark = self._began = None

    def mark(self, moment: Moment) -> float | None:
        """Call it as the gap begins. Returns how long a signal is to wait, if there is a point to go back to."""
        core, began = self._core, time.monotonic()
        if self._is_worth_it or began >= self._not_before:
            place, script = core.guide.record(moment)
            is_whole = script.moment and not script.moment["skipped"] and not script.refusal
            if is_whole and signatures.measure(script.variables) is not None:
                script = script._replace(variables=copy_of(script.variables, core.registry.meshes))
                undo = Undo(core.cluster, core.registry, read_again=lambda names: None)
                self._mark = _Mark(place, script, undo, get_rng_state())
            self._not_before = began + (time.monotonic() - began) / _SHARE
        self._began = time.monotonic()
        return _PATIENCE[core.cluster.world_size > 1] if self._mark else None

    def go_back(self, call: str) -> tuple[SavedPlace, ScriptState] | None:
        """Collective: undo the gap so far. None if it has changed a large entry, of which there is no copy."""
        mark, self._mark = self._mark, None
        if not self._core.cluster.agree(call, lambda: bool(mark and mark.undo.has_all_copies()), all):
            return None
        assert mark is not None
        mark.undo.apply(call)
        set_rng_state(mark.generators)
        return mark.place, mark.script
