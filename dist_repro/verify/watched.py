"""The root cause of a difference between two traces of a script that has no Run, and its smallest fix."""

from __future__ import annotations

from dist_repro.diff import causes
from dist_repro.diff.causes import Cause
from dist_repro.diff.report import Difference, Report
from dist_repro.trace import compare
from dist_repro.trace.segments import Follower, History
from dist_repro.verify.reports import Evidence, evidence_in

_SEEDING = {"torch": "torch.manual_seed", "numpy": "np.random.seed", "python": "random.seed"}

_OPTIMIZER = Cause(
    "optimizer",
    "The optimizer's state is not restored. Save optimizer.state_dict() with the weights, and load it when resuming.",
)
_SCHEDULER = Cause(
    "scheduler",
    "The learning rate's schedule is not restored, or is a step off. Save scheduler.state_dict() after the scheduler "
    "has been stepped, and load it after the optimizer's.",
)
_POSITION = Cause(
    "data position",
    "The resume reads other samples. Save the epoch and the position in it, skip that many batches of the same order, "
    "and call sampler.set_epoch(epoch). dist_repro.torch.DataLoader and dist_repro.Run do all that.",
)
_GENERATORS = Cause(
    "generators",
    "The random generators are not restored{}. Save dist_repro.gather_rng_state() and call "
    "dist_repro.restore_rng_state() last when resuming, or do so with torch.get_rng_state() and its like on each rank. "
    "In mid-epoch, a new loader iterator draws too and its workers start afresh: that needs dist_repro.Run.",
)
_SUMS = Cause(
    "order of sums",
    "Each rank's own gradients agree, but their sum does not: a new DistributedDataParallel groups its first step's "
    "gradients differently. Call dist_repro.torch.pin_reduction(model) right after wrapping it.",
)
_BUFFERS = Cause("buffers", "The model's buffers are not restored. Save its state_dict(), and make them persistent.")
_FORGOTTEN = Cause(
    "forgotten state",
    "Something that training changes is not in the checkpoint, such as a counter, a gradient scaler, a moving average "
    "or a generator of the script's own. Save it, and restore it when resuming.",
)


def _of_a_resume(found: compare.Mismatch, ours: Evidence, theirs: Evidence, apart: list[str]) -> Cause:
    names = found.values.keys()
    generators = Cause(_GENERATORS.name, _GENERATORS.explanation.format(f" ({', '.join(apart)})" if apart else ""))
    then, now = ours.get("loader") or {}, theirs.get("loader") or {}
    restarted = then.get("position") != now.get("position") and (
        then.get("indices") is None or then["indices"] != now.get("indices")
    )
    if found.kind == "before":
        if "optimizer" in names:
            return _OPTIMIZER
        return _FORGOTTEN if "weights" in names else _SCHEDULER
    if found.kind == "batch":
        if then.get("indices") is not None and then["indices"] == now.get("indices"):
            return generators
        return generators if apart and then.get("position", 0) <= 1 and not restarted else _POSITION
    if found.kind == "generators":
        return generators
    if "generators" not in ours and "weights" in names:  # Keras, whose batches we cannot see
        return _POSITION
    if found.kind in ("gradients", "logged") and apart:
        return generators
    return _BUFFERS if set(names) == {"buffers"} else _FORGOTTEN


def _of_a_rerun(found: compare.Mismatch, apart: list[str]) -> Cause:
    if apart:
        calls = ", ".join(f"{_SEEDING[name]}(0)" for name in apart if name in _SEEDING)
        fix = f"The generator of {' and '.join(apart)} has no fixed seed. Call dist_repro.init(0) first, or {calls}."
    elif found.kind == "before" and not found.step:
        fix = "The first weights differ. Call dist_repro.init(0), or the framework's own seeding, before building them."
    else:
        fix = (
            "The global generators agree. So the script draws from the clock or from a fresh np.random.default_rng(), "
            "or uses a nondeterministic kernel. Give that generator a seed, and call dist_repro.init(0) first."
        )
    return Cause("unseeded randomness", f"{fix} If the two runs are of different code or data, that is the cause.")


def _describe(found: compare.Mismatch) -> compare.Description:
    sort, names, text = compare.describe(found)
    if sort == "state":
        when = {"before": "before the update", "after": "after the update", "saved": "as the script ends"}[found.kind]
        text = f"the {' and the '.join(names)} {when}"
    return compare.Description(sort, names, text)


def difference(report: Report, ranks: list[int], left: History, right: History) -> Difference:
    """Describe and explain a report's mismatch, from both histories of a rank that has it."""
    found = report.mismatch
    assert found is not None
    step, then, now = found.step, left.about(found.step), right.about(found.step)
    ours, theirs = (evidence_in(Follower(side.events(step)).at(step) or {}) for side in (left, right))
    # The libraries that the script draws from, and whose generators stand elsewhere.
    drawn = sorted({name for _, record in left.events() for name in evidence_in(record).get("drawn", ())})
    apart = [name for name in drawn if ours.get("generators", {}).get(name) != theirs.get("generators", {}).get(name)]
    counts = then.get("ranks", 1), now.get("ranks", 1)
    cause = causes.of_the_setting(causes.Evidence(found.kind, step, (None, None), counts, report.environment))
    resumed = then.get("start") != now.get("start")
    if resumed and counts[0] > 2 and "reduced gradients" in found.values and step <= now["start"] + 1:
        cause = cause or _SUMS
    cause = cause or (_of_a_resume(found, ours, theirs, apart) if resumed else _of_a_rerun(found, apart))
    return Difference(step, ranks, *_describe(found), *cause)
