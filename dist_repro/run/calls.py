"""Leads a resumed script back through its calls of a library's training loop, such as Keras's `fit`.

A checkpoint has a record of each call. Those that had ended are passed over. In the last, the script is the saved
program again, as it is when a loop of its own comes back to the saved step.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Callable

from dist_repro.checkpoint.encoding import copy_of
from dist_repro.checkpoint.unpacking import Missing
from dist_repro.errors import ReproError
from dist_repro.process.shutdown import before_exit, set_exit_status
from dist_repro.rng.portable import get_rng_state, set_rng_state
from dist_repro.run import moments
from dist_repro.run.differences import Differences
from dist_repro.run.loop_place import LoopPlace, SavedCall, SavedPlace
from dist_repro.run.moments import ScriptState
from dist_repro.run.recording import Recording
from dist_repro.run.reentry import Reentry
from dist_repro.run.scopes import Scope
from dist_repro.run.script import Script
from dist_repro.state import signatures
from dist_repro.state.changes import Change, copy_for_script
from dist_repro.state.putting_back import PuttingBack
from dist_repro.state.search import Search, Unstorable
from dist_repro.state.undoing import Undo
from dist_repro.state.variables import Seen
from dist_repro.trace import fingerprints

#: Among a checkpoint's variables, the parts of the records that may hold arrays.
LABEL = "the calls of fit"
_ASTRAY = (
    "The checkpoint was saved in call {} of fit(), with epochs={}, and the script has not come back to that call. Make "
    "the same calls in every launch. Those that had finished return at once, so decide by their History, and not by "
    "evaluating the model."
)
_SKIPPED = (
    "The script has skipped the call of fit() after which it was saved, so {} cannot be put back. Loop with "
    "`for epoch in run.epochs(total):`."
)


@dataclass
class Call:
    saved: SavedCall
    #: Where the library's loop stands. Only its driver reads this.
    progress: Any = None
    #: Once it has ended, what it has changed in its listeners, by their labels.
    listeners: dict[str, Change] = field(default_factory=dict)
    #: The listeners themselves.
    references: dict[str, weakref.ref[Any]] = field(default_factory=dict)


@dataclass
class _Running:
    call: Call
    scopes: Sequence[Scope]
    #: Returns the call's `progress`, and what a resume from here would leave undone.
    capture: Callable[[], tuple[object, list[str]]]
    first: Mapping[str, Seen]


class Calls:
    def __init__(self, script: Script, place: LoopPlace, differences: Differences) -> None:
        self._script, self._place, self._differences = script, place, differences
        self._registry = script.variables.registry
        #: What a driver keeps from one call to the next.
        self.kept: dict[object, Any] = {}
        self.restart({}, {}, None, 0)

    def restart(self, place: SavedPlace, changes: dict[str, Change], undo: Undo | None, steps_done: int) -> None:
        """Go on from what `add_to` has stored."""
        rest = changes[LABEL][1] if LABEL in changes else ()
        #: The calls that this launch has made, and those of the checkpoint that it has yet to make.
        self.made: list[Call] = []
        self._expected = [Call(saved.copy(), *more) for saved, more in zip(place.get("calls", ()), rest)]
        #: The progress of the call before the latest.
        self.earlier: Any = None
        self._running: _Running | None = None
        self._script.selection.given = {}
        #: The script as the last call ended, and a fingerprint of `state` then.
        self._left: tuple[ScriptState, str] | None = None
        self._reentry: Reentry | None = None
        #: That one again, from the arrival to the end of the next step.
        self._arrived: Reentry | None = None
        if moment := place.get("call moment"):
            self._reentry = Reentry(self._script, moment, without_calls(changes), undo, steps_done)

    @property
    def is_on_the_way(self) -> bool:
        return self._reentry is not None

    # The way back

    def epoch_begins(self) -> None:
        """`run.epochs` skips the calls of earlier epochs, so the script needs what those have left."""
        last = self._expected[-1].saved if self._expected and self._reentry else None
        if last and last["epoch"] == self._place.epochs_done and (generators := last["epoch_generators"]):
            assert self._reentry is not None
            if last["epoch"]:
                self._reentry.on_the_way(self._script.stack.scopes())
            set_rng_state(generators)

    def open(self, total: int) -> tuple[Call, bool]:
        """Return the record of a call that is to train up to `total`, and whether it comes from the checkpoint."""
        _fail_at_exit([])
        scopes = self._script.stack.scopes()
        targets = [moments.targets_of(one, loop, (), only_numbers=True) for one in scopes for loop in one.loops]
        now = SavedCall(total=total, targets=targets, epoch=self._place.epochs_done, ended=False, generators=None)
        now["epoch_generators"] = self._place.epoch_generators
        now["loaders"] = {passes.name: passes.shown_epoch for passes in self._place.loaders if targets}
        for passes in self._place.loaders:
            passes.finished_epoch = None
        found = self._find(now)
        if found is None and self._expected:
            found = self._give_up()
        self.earlier = self.made[-1].progress if self.made else None
        if self.made and not self.made[-1].saved["ended"]:  # an exception has ended it
            self.made[-1].saved["ended"] = True
            if self.made[-1].saved["total"] == total:  # the script tries again, and another launch would not
                self.made.pop()
        self.made.append(found or Call(now))
        if found and found.saved["total"] != total:
            found.saved["total"], found.saved["ended"] = total, False
        return self.made[-1], found is not None

    def _find(self, now: SavedCall) -> Call | None:
        """A loop that finds its own way back does not make its earlier calls again."""
        expected = self._expected
        here = [one for one in expected if (one.saved["targets"], one.saved["epoch"]) == (now["targets"], now["epoch"])]
        found = next((one for one in here if one.saved["total"] == now["total"]), None)
        if found is None and len(here) == 1 and here[0] is expected[-1] and self._reentry:
            found = here[0]  # the user has asked for another number of epochs
        if found is not None:
            index = next(index for index, one in enumerate(expected) if one is found)
            self.made += expected[:index]
            del expected[: index + 1]
        return found

    def _give_up(self) -> Call | None:
        """The script makes a call that the checkpoint has no record of, before one that it has."""
        self.made += self._expected
        last, self._expected = self.made[-1], []
        if not last.saved["ended"]:
            self._differences.add([_ASTRAY.format(len(self.made), last.saved["total"])])
            self._differences.meet("fit()")
            return self.made.pop()
        reentry, self._reentry = self._reentry, None
        if lost := [label for label in reentry.changes if " " not in label] if reentry else []:
            self._differences.add_unless_repeated([_SKIPPED.format(", ".join(lost[:4]))])
        return None

    def is_saved_in(self, call: Call) -> bool:
        """Whether the checkpoint was saved in this call, or right after it, and the script is yet to `arrive`."""
        return self._reentry is not None and not self._expected and call is self.made[-1]

    def script_steps(self) -> None:
        """A step of the script's own loop begins."""
        if self._expected:
            _fail_at_exit([])
            self._give_up()
        self._left = self._reentry = None

    def _unreached(self) -> list[str]:
        """The script may have branched on an evaluation between two calls, which has seen the checkpoint's weights."""
        if self.made and self._expected and (last := self._expected[-1].saved)["ended"] is False:
            return [_ASTRAY.format(len(self.made) + len(self._expected), last["total"])]
        return []

    def script_ends(self) -> None:
        """Collective."""
        if problems := self._unreached():
            _fail_at_exit([])
            self._differences.add(problems)
        self._differences.meet("run.close()")

    def restore_listener(self, call: Call, label: str, listener: object) -> bool:
        """Leave it as a call that has ended had left it. False if it lacks something that it had made then."""
        call.references[label] = weakref.ref(listener)
        changes = copy_for_script(call.listeners, self._registry.meshes)
        try:
            PuttingBack(self._script.variables, 0, ()).value(label, listener, changes.get(label))
        except Missing:
            return False
        return True

    def put_back(self, changes: Mapping[str, Change] | None = None, *, only_entries: bool = False) -> None:
        """Give the variables the checkpoint's values, or these. `arrive` does that once more, and checks it."""
        if self._reentry:
            changes = self._reentry.changes if changes is None else changes
            self._reentry.undo_steps({k: one for k, one in changes.items() if one[0] == "entry" or not only_entries})

    def arrive(self) -> None:
        """Collective: undo what the script has done since the resume, and put its variables back."""
        reentry, self._reentry = self._reentry, None
        assert reentry is not None and self._running is not None
        reentry.arrive("fit()", self._running.scopes)
        self._differences.add(reentry.missing)
        self._differences.meet("fit()")
        self._arrived = reentry

    def step_ended(self) -> None:
        if reentry := self._arrived:
            self._arrived = None
            self._differences.add(reentry.not_remade())
            self._differences.add_unless_repeated(reentry.still_unmade())

    # A call

    def begin(
        self, call: Call, listeners: Mapping[str, object], data: Sequence[object], capture: Callable[[], Any]
    ) -> None:
        """Follow the listeners and the script's variables from here on. The driver sees to the `data`."""
        scopes, selection = self._script.stack.scopes(), self._script.selection
        selection.note_call(scopes, listeners, data, is_first=self.made[0] is call)
        self._differences.add(self._reentry.stale_on_the_stack(scopes) if self._reentry else ())
        search = Search(self._script.variables)
        first = {label: search.look(label, one) for label, one in listeners.items()}
        self._running, self._left = _Running(call, scopes, capture, first), None
        call.references = {label: weakref.ref(one) for label, one in listeners.items()}

    @property
    def listeners(self) -> dict[str, object]:
        """Those of the running call. A resume may have put others in their places."""
        return self._script.selection.given

    def small_changes(self) -> dict[str, Change]:
        """A copy of the numbers and the like that training has changed in the script's variables so far."""
        assert self._running is not None
        return copy_of(_small(Recording(self._script).in_call(self._running.scopes).variables))

    def has_other(self, then: Mapping[str, Change]) -> bool:
        """Whether the checkpoint has other values than `small_changes` once returned."""
        now = _small(self._reentry.changes) if self._reentry else then
        return fingerprints.of(now).result() != fingerprints.of(then).result()

    def end(self, *, finished: bool) -> None:
        """Keep what a later save needs, since the script goes on to change it."""
        running = self._running
        if running is None:  # a preemption has gone back to its save
            return
        try:
            if self._reentry is None or finished:
                with suppress(*() if finished else (ReproError,)):
                    self._keep(running, finished=finished)
            else:
                self._expected.append(self.made.pop())
        finally:
            self._running, self._script.selection.given = None, {}

    def _keep(self, running: _Running, *, finished: bool) -> None:
        call, meshes = running.call, self._registry.meshes
        state = self._in_call(running)
        call.progress = copy_of(call.progress, meshes)
        self._left = state._replace(variables=copy_of(state.variables, meshes)), self._fingerprint()
        if not finished:
            return
        call.saved["ended"], call.saved["generators"] = True, get_rng_state()
        for label, listener in self.listeners.items():
            with suppress(Unstorable):  # the state's refusal names it
                if change := Search(self._script.variables).change(label, listener, running.first[label]):
                    call.listeners[label] = copy_of(change, meshes)
        self._thin_out()

    def _thin_out(self) -> None:
        """Drop what the script cannot read any more, so that a loop over calls does not fill the checkpoints."""
        later: set[int] = set()
        for age, call in enumerate(reversed(self.made)):
            for label, change in list(call.listeners.items()):
                listener = call.references[label]() if label in call.references else None
                if (listener is None or id(listener) in later) and not signatures.is_within(change, signatures.SMALL):
                    del call.listeners[label]
                later.add(id(listener))
            if age > 1 and call.saved["targets"]:
                call.saved["generators"] = call.saved["epoch_generators"] = None

    def passed_over(self, call: Call) -> None:
        """The code after it draws what it drew the first time."""
        _fail_at_exit(self._unreached() if self._differences.checks else [])
        if self._running:
            self._left = self._ended_state(self._running), self._fingerprint()
            self._running, self._script.selection.given = None, {}
        if generators := call.saved["generators"]:
            with suppress(ReproError):  # they cover a layer that this launch is yet to make
                set_rng_state(generators)

    def _ended_state(self, running: _Running) -> ScriptState:
        state = Recording(self._script).in_call(running.scopes)
        return state._replace(variables=copy_of(state.variables, self._registry.meshes))

    # Saves

    def _fingerprint(self) -> str:
        """It leaves out what an evaluation changes, such as metrics."""
        found: list[object] = []
        for entry in self._registry.all_entries().values():
            if entry.is_saved_by_user() or entry.kind in ("array", "dict", "list"):
                found.append(entry.weights() if entry.is_model() else entry.state())
                found.append(entry.attributes.changed_numbers() if entry.attributes else None)
        return fingerprints.of(found).result()

    def _in_call(self, running: _Running) -> ScriptState:
        running.call.progress, undone = running.capture()
        return _skipping(Recording(self._script).in_call(running.scopes), undone)

    def state(self) -> ScriptState | None:
        """The script for a save, unless a loop of its own has taken the last step."""
        if self._reentry:
            state = ScriptState(self._reentry.moment, self._reentry.changes)
            is_changed = self._running or (self._reentry.undo and self._reentry.undo.is_due())
            return _skipping(state, ["all that the script has done since the resume"] if is_changed else [])
        if self._running:
            return self._in_call(self._running)
        if self._left is None:
            return None
        state, then = self._left
        return state if self._fingerprint() == then else _skipping(state, ["`state`, after fit() had returned"])

    def add_to(self, place: SavedPlace, state: ScriptState, *, is_own: bool) -> tuple[SavedPlace, ScriptState]:
        """Add the records to what a checkpoint holds. `is_own` says that the state is from `state`."""
        calls = [*self.made, *self._expected]
        if not calls:
            return place, state
        place = {**place, "calls": [call.saved.copy() for call in calls]}
        if is_own and state.moment:  # the loops around the last call are to make it again
            last = calls[-1].saved
            place.update({"call moment": state.moment, "epochs": last["epoch"], "shown epochs": last["loaders"]})
        records: Change = "value", [[call.progress, call.listeners] for call in calls]
        return place, state._replace(variables={**state.variables, LABEL: records})


def _fail_at_exit(problems: Sequence[str]) -> None:
    """For a script that never closes its run. It replaces what was said before."""
    before_exit("calls", functools.partial(_report, problems, getattr(sys, "last_value", None)))


def _report(problems: Sequence[str], last_error: object) -> None:
    if problems and last_error is getattr(sys, "last_value", None):
        print(f"dist_repro: the run is not finished. {problems[0]}", file=sys.stderr, flush=True)
        set_exit_status(1)


def without_calls(changes: Mapping[str, Change]) -> dict[str, Change]:
    return {label: change for label, change in changes.items() if label != LABEL}


def _small(changes: Mapping[str, Change]) -> dict[str, Change]:
    """Only a variable's label has no space."""
    own = {label: one for label, one in changes.items() if " " not in label and one[0] != "entry"}
    return {label: one for label, one in own.items() if signatures.is_within(one, signatures.SMALL)}


def _skipping(state: ScriptState, undone: Sequence[str]) -> ScriptState:
    assert state.moment is not None
    return state._replace(moment={**state.moment, "skipped": [*state.moment["skipped"], *undone]})
