"""Chooses, from the straight run, where to stop the job, and says what that leaves untried."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dist_repro.verify.launches import Undecided
from dist_repro.verify.reports import Report

MID_EPOCH, EPOCH_END, EVALUATION, ACCUMULATION, SIGTERM = (
    "in mid-epoch",
    "at an epoch's end",
    "next to an evaluation",
    "inside an accumulation",
    "on SIGTERM",
)
#: By default a run takes the first number of steps, or up to the second if that covers more.
STEPS, MAX_STEPS = 40, 200
#: How many of a script's own saves are resumed from.
_MAX_SAVES = 5
#: How many steps ranks may need to agree that a signal has come.
_SIGNAL_STEPS = 5


class Stop(NamedTuple):
    #: SIGKILL comes as this step begins, or SIGTERM while it runs.
    step: int
    #: When to ask for a save. With None, the job saves by itself.
    save_at: int | None = None
    by_sigterm: bool = False
    #: The one that other worker and process counts resume from.
    main: bool = False


#: The stops of one job, which is resumed after each.
Job = list[Stop]


class Resume(NamedTuple):
    """One that has been made."""

    stop: Stop
    #: The steps done when it began and when it ended.
    start: int
    end: int
    is_second: bool


def steps_wanted(report: Report, *, needs_checkpoint: bool) -> int:
    """How many steps to run: enough to follow each resume into the next epoch."""
    saves = [count for count in report.own_saves if count + 3 < report.steps_done]
    if needs_checkpoint and len(saves) < 2:
        return MAX_STEPS
    if len(report.pass_ends) >= 3 or not report.epoch_length:
        return STEPS
    epoch = report.pass_ends[0] if report.pass_ends else report.epoch_length
    return next((max(STEPS, count * epoch + 6) for count in (3, 2, 1) if count * epoch + 6 <= MAX_STEPS), STEPS)


def _has_epochs(report: Report) -> bool:
    return bool(report.epoch_length or report.pass_ends)


def _kinds(report: Report, count: int) -> list[str]:
    """The places at which a save after that many steps stands."""
    kinds = [EPOCH_END if count in report.pass_ends else MID_EPOCH] if _has_epochs(report) else []
    if count in report.evaluations:
        kinds.append(EVALUATION)
    if report.updates and count not in report.updates:
        kinds.append(ACCUMULATION)
    return kinds


def _next_epoch(report: Report, count: int) -> int | None:
    """The steps that a resume from `count` must get done to have begun another epoch, if the run is that long."""
    return next((end + 1 for end in report.pass_ends if count < end < report.steps_done), None)


def _spread(report: Report, saves: list[int]) -> list[int]:
    """The first save, the last, the first at each kind of place, and then those that are farthest from them."""
    chosen = {saves[0], saves[-1]}
    chosen.update({kind: count for count in reversed(saves) for kind in _kinds(report, count)}.values())
    while len(chosen) < min(_MAX_SAVES, len(saves)):
        chosen.add(max(saves, key=lambda count: min(abs(count - other) for other in chosen)))
    return sorted(chosen)


def _after_own_saves(report: Report, saves: list[int]) -> list[Job]:
    """The stops for a script that decides when to save. Each comes before the next save replaces the one to try.

    A second job takes the saves whose stops would cut an earlier resume short of the next epoch.
    """
    first, second, followed = Job(), Job(), 0
    for count in _spread(report, saves):
        latest = min(later for later in [*saves, report.steps_done] if later > count) - 1
        if followed <= latest:
            first.append(Stop(max(followed, min(count + 2, latest)), main=not first))
            followed = _next_epoch(report, count) or 0
        else:
            second.append(Stop(latest))
    jobs = [first, second] if second else [first]
    if report.handles_sigterm and report.watched and saves[0] + 2 < report.steps_done:
        jobs.append([Stop(saves[0], by_sigterm=True)])
    return jobs


def _main(report: Report, wanted: int | None) -> Stop:
    """The main stop, for a job that saves when it is asked to.

    It comes late, and after the end of a pass if there is one, so that state which changes only then has changed. The
    save comes a little before the kill, so that the resume also has steps to repeat.
    """
    start, done = report.start or 0, report.steps_done
    kill_at = done - max(1, (done - start) // 4)
    if report.pass_ends and report.pass_ends[0] + 3 < done:
        kill_at = max(kill_at, report.pass_ends[0] + 3)
        ends = [end - 1 for end in report.pass_ends[1:] if end < done and end - 2 not in report.pass_ends]
        if ends:
            kill_at = ends[-2:][0]  # so that this resume, and one after it, each see an epoch begin
    if wanted is not None:
        kill_at = wanted
    possible = [count for count in report.savable if count <= kill_at]
    if not possible:
        raise Undecided(
            f"The command took {done - start} step(s), and no checkpoint can be saved before a kill at step "
            f"{kill_at}. Let it train for longer."
        )
    save_at = max(possible, key=lambda n: (n < kill_at, n not in report.pass_ends, n))
    return Stop(kill_at, save_at, main=True)


def _on_request(report: Report) -> list[Job]:
    """The stops for a job that saves when it is asked to: the main one, and one at each other kind of place."""
    main, done = _main(report, None), report.steps_done
    whole = [count for count in report.savable if not report.updates or count in report.updates]
    inside = [count for count in range((report.start or 0) + 1, done) if count not in whole]
    wanted = [main]
    for counts in (inside[1:] or inside, report.pass_ends, report.evaluations):
        if counts and not any(stop.save_at in counts for stop in wanted):
            saved = min((later for later in report.savable if later >= counts[0]), default=done)
            wanted += [Stop(saved + 1, counts[0])] if saved + 1 < done else []
    job, followed = Job(), 0
    for stop in sorted(wanted):
        if not job or (stop.save_at or 0) >= job[-1].step or stop.step > followed:
            job.append(stop._replace(step=max(stop.step, followed)))
            followed = max(job[-1].step, min(_next_epoch(report, stop.save_at or 0) or 0, done - 1))
    if not report.handles_sigterm or done <= 2:
        return [job]
    if followed + (_SIGNAL_STEPS if report.world_size > 1 else 1) < done:
        return [[*job, Stop(followed, by_sigterm=True)]]
    return [job, [Stop(report.start or 0, by_sigterm=True)]]


def choose(report: Report, wanted: int | None) -> list[Job]:
    """The jobs to stop and resume. With `wanted`, from --kill-at, there is only that one stop."""
    done = report.steps_done
    if wanted is not None and wanted >= done:
        raise Undecided(f"The command ended after {done} steps, before the kill point, step {wanted}. Lower --kill-at.")
    saves = sorted({count for count in report.own_saves if 0 < count < done})
    if report.own_checkpoints and not saves:
        raise Undecided(
            f"The script wrote no checkpoint before the last of its {done} steps. Have it save more often, or raise "
            "--steps. If the command has a {dir}, the checkpoints must go there."
        )
    if not report.watched and (report.periodic or not saves):
        return _on_request(report) if wanted is None else [[_main(report, wanted)]]
    if wanted is None:
        return _after_own_saves(report, saves)
    if wanted < saves[0]:
        raise Undecided(f"The script first saves after step {saves[0]}. Raise --kill-at.")
    return [[Stop(wanted, main=True)]]


def _places(report: Report, resume: Resume) -> list[str]:
    late = resume.stop.save_at not in (None, *report.savable)  # it was asked for where no save can be made
    return [SIGTERM] * resume.stop.by_sigterm + [ACCUMULATION] * late + _kinds(report, resume.start)


def _is_followed(report: Report, resume: Resume) -> bool:
    return any(resume.start < end < resume.end for end in report.pass_ends)


def covered(report: Report, made: Sequence[Resume]) -> list[str]:
    found = []
    for resume in made:
        places = " and ".join(dict.fromkeys(_places(report, resume)))
        where = f"a save {places}" if places else "a save"
        again = "a further" if resume.is_second else "a"
        found.append(f"{again} resume from {where} (steps {resume.start} to {resume.end - 1})")
    return found


def not_covered(report: Report, made: Sequence[Resume]) -> list[str]:
    tried = {place for resume in made for place in _places(report, resume)}
    followed = {place for resume in made if _is_followed(report, resume) for place in _places(report, resume)}
    expected = [MID_EPOCH, EPOCH_END] * _has_epochs(report) + [EVALUATION] * bool(report.evaluations) + [SIGTERM]
    accumulates = len(report.savable) < report.steps_done or 0 < len(report.updates) < report.steps_done
    if accumulates and not report.own_checkpoints:
        expected.append(ACCUMULATION)
    found = [f"a resume from a save {place}" for place in expected if place not in tried]
    if not _has_epochs(report):
        found.append("where in an epoch a save stands, since no data loader shows that")
    if cut_short := [place for place in (MID_EPOCH, EPOCH_END, EVALUATION) if place in tried - followed]:
        found += [f"the next epoch after a save {' or '.join(cut_short)}"] * _has_epochs(report)
    if not any(resume.is_second for resume in made):
        found.append("a second resume of one job")
    saves = {count for count in report.own_saves if 0 < count < report.steps_done}
    if (report.watched or not report.periodic) and (others := saves - {resume.start for resume in made}):
        found.append(f"{len(others)} of the script's {len(saves)} saves (--kill-at tries one)")
    return found
