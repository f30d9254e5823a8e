"""What a run puts into its trace, and when."""

from __future__ import annotations

import enum
import os
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from dist_repro import errors
from dist_repro.cluster.group import Cluster
from dist_repro.data import sharding
from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.process import overrides, secrets
from dist_repro.process.shutdown import before_exit
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.state.registry import Digests, Registry
from dist_repro.storage.folders import Folder
from dist_repro.trace import fingerprints
from dist_repro.trace.lines import Header, Record
from dist_repro.trace.recorder import PROBES, Recorder
from dist_repro.trace.segments import History

VARIABLE = "DIST_REPRO_TRACE"
_EVERY_STEP = range(1 << 62)
#: Kinds of event that are not compared.
_COMMITTED, _ACCEPTED = "checkpoint", "accepted"


def detailed_steps(option: object) -> range | None:
    """The steps to trace in detail, or None for no trace. The variable lets an unchanged script choose."""
    if not isinstance(option, (bool, range)):
        raise ReproError(
            f"trace={option!r} is not valid. Pass True, False, or the steps to trace in detail, as in range(100, 110)."
        )
    if overrides.current() is not None:
        return _EVERY_STEP
    text = os.environ.get(VARIABLE, "").strip().lower()
    span = re.fullmatch(r"([0-9]{1,18})\s*:\s*([0-9]{1,18})", text)
    if span and int(span[1]) < int(span[2]):
        return range(int(span[1]), int(span[2]))
    if text not in ("", "on", "off"):
        raise ReproError(f"{VARIABLE} is {text!r}. Set it to on, off, or the steps to trace in detail, as in 100:110.")
    if text == "off" or (option is False and text != "on"):
        return None
    return option if isinstance(option, range) else range(0)


class Moment(enum.Enum):
    """When a state was captured. Only those of one moment are compared, since code between steps may change them."""

    BEFORE = "before"
    #: As the loop asks for the step's batch.
    HEAD = "before fetching"
    AFTER = "after"
    BY_HAND = "saved"


class Repeats(NamedTuple):
    """How many of the coming steps have a record already: on every rank, and on the rank that has the most."""

    least: int = 0
    most: int = 0


class _Start(NamedTuple):
    attempt: int
    steps_done: int
    #: By rank, the earlier records that the coming steps should equal.
    earlier: dict[int, History]
    #: Whether its records wait until the resume has been checked, and whether the user has waived that check.
    holds: bool
    accepted: bool


class Tracer(Observer):
    def __init__(
        self, cluster: Cluster, home: Folder, registry: Registry, detailed: range | None, check_steps: int
    ) -> None:
        #: So many steps after each save and each start also record the weights, since a resume may repeat them.
        self._check_steps, self._weights_until = check_steps, 0
        self.repeats = Repeats()
        self._cluster, self._home, self._registry, self._detailed = cluster, home, registry, detailed
        self._ranks = sharding.choose(virtual_ranks=registry.virtual_ranks).ranks
        targets = {name: entry.target for name, entry in registry.entries.items()}
        makers = PROBES.active() if detailed is not None else []
        self._probes = [probe for make in makers if (probe := make(targets))]
        self._recorder: Recorder | None = None
        self._start: _Start | None = None
        #: Whether the last step was left, and so may be half of one. It is written only if the run goes on.
        self._unconfirmed = False
        self._noted = errors.suspicions.copy()
        self.enabled = detailed is not None
        #: Entries whose state this rank does not record.
        self.left_out: set[str] = set()

    def start(
        self, call: str, steps_done: int, *, checks: bool = False, repeats: bool = False, accepted: bool = False
    ) -> None:
        """Collective. With `checks`, nothing is written until `release`.

        `repeats` says that the steps from here on should equal any earlier record of them.
        """
        if self._detailed is None:
            return
        _flush_all()  # an earlier run of this process may still hold records
        histories: dict[int, History] = {}
        repeats = repeats and checks

        def look() -> list[int]:
            with suppress(OSError):  # writing will fail too, and say so
                histories.update({rank: History(self._home, rank) for rank in self._ranks})
            counts = [self._recorded(history, steps_done) if repeats else 0 for history in histories.values()] or [0]
            return [max((one.last_attempt for one in histories.values()), default=0), min(counts), max(counts)]

        def merged(by_rank: list[list[int]]) -> list[int]:
            attempts, least, most = zip(*by_rank)
            return [max(attempts), min(least), max(most)]

        attempt, *counts = self._cluster.agree(call, look, merged)
        self.repeats, self._recorder = Repeats(*counts), None
        self._start = _Start(attempt + 1, steps_done, histories if repeats else {}, checks, accepted)
        self._weights_until = steps_done + self._check_steps if steps_done else 0

    def _recorded(self, history: History, start: int) -> int:
        with suppress(OSError, ReproError):
            if _same_run(history, start, self._header(start)):
                return sum(1 for index, (step, _) in enumerate(history.steps(start)) if step == start + index)
        return 0

    def difference(self) -> str | None:
        """How a repeated step has differed from its first record, if one has. It waits for the devices."""
        if self._recorder is not None and not self._unconfirmed:
            self._recorder.write(wait=True)
        return self._recorder.difference if self._recorder else None

    def release(self) -> None:
        """Write the records that have waited for the resume to be checked."""
        if self._recorder is not None:
            self._recorder.hold(False)
            self._recorder.write(wait=True)

    def discard(self) -> None:
        """Write nothing more, so that the first record stays as it is."""
        if recorder := self._open():
            recorder.discard()

    def last_saved(self) -> int | None:
        """The newest step that this rank's trace shows to have been saved."""
        with suppress(OSError, ReproError):
            events = History(self._home, self._ranks[0]).events()
            return max((record[_COMMITTED][""] for _, record in events if _COMMITTED in record), default=None)
        return None

    def _header(self, start: int) -> Header:
        return {
            "seed": str(current().seed),
            "start": start,
            "ranks": self._registry.virtual_ranks or self._cluster.world_size,
            "processes": self._cluster.world_size,
            "environment": self._registry.environment(),
            "provenance": self._registry.provenance,
        }

    def _open(self) -> Recorder | None:
        """As late as possible, when the GPU has started and is part of the environment."""
        if self._start is not None:
            (attempt, start, histories, holds, accepted), self._start = self._start, None
            about = self._header(start)
            self._recorder = Recorder(self._home, self._ranks, attempt, about, self._registry.suspects)
            self._recorder.check_against({r: h for r, h in histories.items() if _same_run(h, start, about)}, start)
            self._recorder.hold(holds)
            if accepted:
                self._recorder.event(start, {_ACCEPTED: {"": "The resume was not required to be exact."}})
            _unflushed.add(self)
            before_exit("traces", _flush_all)
        return self._recorder

    def before_step(self, step: Step) -> None:
        if recorder := self._open():
            assert self._detailed is not None
            detailed = step.number in self._detailed
            if detailed:
                self._add_state(step.number, Moment.BEFORE, self._registry.digests(gather=True))
            if self._unconfirmed:
                self.write()
            recorder.begin(step, detailed=detailed, gradients=bool(self._probes))
            for probe in self._probes:
                probe.begin(recorder)

    def after_step(self, step: Step) -> None:
        for probe in self._probes:
            probe.end()
        if (recorder := self._recorder) is None or step.outcome is Outcome.RAISED:
            return
        if recorder.saw_gradients():
            step.work.add("backward pass")
        recorder.end()
        if errors.suspicions != self._noted:
            self._noted = errors.suspicions.copy()
            recorder.event(step.number, {"notes": dict(self._noted)})
        self._unconfirmed = True
        if step.outcome is Outcome.FINISHED:
            if recorder.detailed:
                self._add_state(step.number, Moment.AFTER, self._registry.digests(gather=True))
            if step.number < self._weights_until and self._records_state:
                recorder.event(step.number, {"after weights": self._kept(self._registry.fingerprints())})
            # An object store gets the first steps after a save at once, so that a kill leaves some to repeat.
            self.write(wait=self._home.remote and step.number < self._weights_until)

    def log(self, steps_done: int, values: Mapping[str, object], *, in_step: bool) -> None:
        if recorder := self._open():
            loggable = {name: fingerprints.loggable(_without_secret(name, value)) for name, value in values.items()}
            if in_step:
                for name, value in loggable.items():
                    recorder.add("logged", name, value)
            else:
                recorder.event(steps_done, {"between": loggable})
                if not self._unconfirmed:
                    self.write()

    def saved(self, steps_done: int, moment: Moment, tags: Sequence[str], digests: Digests, *, committed: bool) -> None:
        """`committed` is false while the run's first checkpoint is still being written."""
        step = steps_done - 1 if moment is Moment.AFTER else steps_done
        self._weights_until = steps_done + self._check_steps
        if committed and (recorder := self._open()):
            recorder.event(step, {_COMMITTED: {"": steps_done}})
        self._add_state(step, moment, digests, tags if moment is Moment.BY_HAND else ())
        self.write_all()

    def expect_repeats(self, steps_done: int) -> None:
        """A trainer has saved, so a resume may repeat the coming steps."""
        self._weights_until = steps_done + self._check_steps
        self.write_all()

    def record_end(self, steps_done: int) -> None:
        """The state as the script ends."""
        self._add_state(steps_done, Moment.BY_HAND, self._registry.digests(), ["end"])
        self.write_all()

    @property
    def _records_state(self) -> bool:
        # With virtual ranks, only process 0 records the state. It is equal everywhere, and the other processes would
        # file it under a virtual rank that changes with their number.
        return self._cluster.rank == 0 or not self._registry.virtual_ranks

    def _kept(self, by_entry: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in by_entry.items() if name not in self.left_out}

    def _add_state(self, step: int, moment: Moment, digests: Digests, tags: Sequence[str] = ()) -> None:
        if (recorder := self._open()) and self._records_state:
            record: Record = {" ".join([moment.value, *tags]): self._kept(digests.entries)}
            recorder.event(step, {**record, "weights": digests.weights} if moment is Moment.AFTER else record)

    def write_all(self) -> None:
        self.write(wait=True)

    def write(self, *, wait: bool = False) -> None:
        self._unconfirmed = False
        if self._recorder is not None:
            self._recorder.write(wait=wait)

    def flush(self) -> None:
        if not self._unconfirmed and self._cluster.pid == os.getpid():
            self.release()

    def __del__(self) -> None:
        """On a GPU the last steps are still on their way when a script drops its run."""
        if (recorder := getattr(self, "_recorder", None)) and recorder.is_waiting() and not sys.is_finalizing():
            self.flush()

    def close(self) -> None:
        self.flush()
        self._recorder = self._start = None


def _without_secret(name: str, value: object) -> object:
    return secrets.MASK if isinstance(value, str) and secrets.is_secret(name, value, secrets.known()) else value


def _same_run(history: History, start: int, about: Header) -> bool:
    with suppress(OSError, ReproError):
        then = history.about(start) if history.segments else {}
        return (then.get("seed"), then.get("ranks")) == (about["seed"], about["ranks"])
    return False


_unflushed: weakref.WeakSet[Tracer] = weakref.WeakSet()


def _flush_all() -> None:
    for tracer in list(_unflushed):
        tracer.flush()
