"""Chooses, from the straight run, where to stop the job."""

from __future__ import annotations

from typing import NamedTuple

from dist_repro.verify.launches import Undecided
from dist_repro.verify.reports import Report

MID_EPOCH, EPOCH_END, ACCUMULATION, SIGTERM = (
    "in mid-epoch",
    "at an epoch's end",
    "inside an accumulation",
    "on SIGTERM",
)
#: By default a run takes the first number of steps, or up to the second if that covers more.
STEPS, MAX_STEPS = 40, 200


class Stop(NamedTuple):
    #: SIGKILL comes as this step begins, or SIGTERM while it runs.
    step: int
    what: str
    #: When to ask for a save. With None, the job saves by itself.
    save_at: int | None = None
    #: The one that other worker and process counts resume from.
    main: bool = False


def steps_wanted(report: Report, *, needs_checkpoint: bool) -> int:
    """How many steps to run: enough to stop at an epoch's end, and to go on past the start of the next."""
    saves = [count for count in report.own_saves if count + 3 < report.steps_done]
    if needs_checkpoint and not saves:
        return MAX_STEPS
    if len(report.pass_ends) >= 2 or not report.epoch_length:
        return STEPS
    epoch = report.pass_ends[0] if report.pass_ends else report.epoch_length
    return next((max(STEPS, count * epoch + 6) for count in (2, 1) if count * epoch + 6 <= MAX_STEPS), STEPS)


def _kind(report: Report, count: int) -> str:
    return EPOCH_END if count in report.pass_ends else MID_EPOCH


def _after_own_saves(report: Report, saves: list[int], wanted: int | None) -> list[Stop]:
    """The stops for a script that decides when to save: one soon after its first save of each kind."""
    done = report.steps_done
    if wanted is not None:
        earlier = [count for count in saves if count <= wanted]
        if not earlier:
            raise Undecided(f"The script first saves after step {saves[0]}. Raise --kill-at.")
        return [Stop(wanted, _kind(report, earlier[-1]), main=True)]
    firsts = {_kind(report, count): count for count in reversed(saves)}
    stops: list[Stop] = []
    for what, count in sorted(firsts.items(), key=lambda pair: pair[1]):
        following = min(later for later in [*saves, done] if later > count)
        stops.append(Stop(min(count + 2, following - 1), what, main=not stops))
    return stops


def _main(report: Report, wanted: int | None) -> Stop:
    """The main stop, for a job that saves when it is asked to.

    It comes late, and after the end of a pass if there is one, so that state which changes only then has changed. The
    save comes a little before the kill, so that the resume also has steps to repeat.
    """
    start, done = report.start or 0, report.steps_done
    kill_at = done - max(1, (done - start) // 4)
    if report.pass_ends and report.pass_ends[0] + 3 < done:
        kill_at = max(kill_at, report.pass_ends[0] + 3)
        followed = [end - 1 for end in report.pass_ends[1:] if end < done and end - 2 not in report.pass_ends]
        if followed and followed[-1] < kill_at - 1:
            kill_at = followed[-1]  # so that the resumed run sees an epoch begin
    if wanted is not None:
        kill_at = wanted
    possible = [count for count in report.savable if count <= kill_at]
    if not possible:
        raise Undecided(
            f"The command took {done - start} step(s), and no checkpoint can be saved before a kill at step "
            f"{kill_at}. Let it train for longer."
        )
    save_at = max(possible, key=lambda n: (n < kill_at, n not in report.pass_ends, n))
    return Stop(kill_at, _kind(report, save_at), save_at, main=True)


def _others(report: Report, main: Stop) -> list[Stop]:
    """The stops inside an accumulation and at an epoch's end. They come before the main stop, one after the other."""
    whole = [count for count in report.savable if not report.updates or count in report.updates]
    inside = [count for count in range((report.start or 0) + 1, report.steps_done) if count not in whole]
    stops: list[Stop] = []
    for what, counts in ((ACCUMULATION, inside[1:] or inside), (EPOCH_END, report.pass_ends)):
        for count in counts:
            saved = min((later for later in report.savable if later >= count), default=report.steps_done)
            is_free = count > (stops[-1].step if stops else 0) and saved + 1 < (main.save_at or 0)
            if is_free and what != main.what:
                stops.append(Stop(saved + 1, what, count))
                break
    return stops


def choose(report: Report, wanted: int | None) -> list[Stop]:
    """The stops, in order. With `wanted`, from --kill-at, there is only that one."""
    done = report.steps_done
    if wanted is not None and wanted >= done:
        raise Undecided(f"The command ended after {done} steps, before the kill point, step {wanted}. Lower --kill-at.")
    saves = sorted({count for count in report.own_saves if 0 < count < done})
    if report.own_checkpoints and not saves:
        raise Undecided(
            f"The script wrote no checkpoint into {{dir}} before the last of its {done} steps. Have it save more "
            "often, or raise --steps."
        )
    if report.watched or (saves and not report.periodic):
        stops = _after_own_saves(report, saves, wanted)
        handles_sigterm = report.handles_sigterm and report.watched
    else:
        main = _main(report, wanted)
        stops = [*(_others(report, main) if wanted is None else []), main]
        handles_sigterm = report.handles_sigterm
    last = stops[-1].step + (1 if report.watched else 0)
    return [*stops, Stop(last, SIGTERM)] if handles_sigterm and wanted is None and last + 1 < done else stops


def not_covered(report: Report, made: list[Stop]) -> list[str]:
    kinds = {stop.what for stop in made}
    accumulates = len(report.savable) < report.steps_done or 0 < len(report.updates) < report.steps_done
    expected = [MID_EPOCH, EPOCH_END, SIGTERM] if report.epoch_length else [MID_EPOCH, SIGTERM]
    if accumulates and not report.own_checkpoints:
        expected.append(ACCUMULATION)
    found = [f"a resume from a save {what}" for what in expected if what not in kinds]
    if report.epoch_length and not any(made[0].step <= end < report.steps_done for end in report.pass_ends):
        found.append("the start of an epoch after a resume")
    return found
