"""The root cause of a difference between two traces of a script that has no Run, and its smallest fix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dist_repro.diff import causes
from dist_repro.diff.causes import Cause
from dist_repro.diff.report import Difference, Report
from dist_repro.trace import compare
from dist_repro.trace.segments import Follower, History
from dist_repro.verify.reports import SCHEDULE, Draw, Evidence, evidence_in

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
    "The resume reads other samples. Save the epoch and the position in it, begin at that epoch, and skip that many of "
    "its batches.",
)
_ORDER = Cause(
    "data position",
    "The resume reads the epoch in another order. Begin at the saved epoch, and make the order depend on its number "
    "alone: call sampler.set_epoch(epoch), or loader.generator.manual_seed(epoch), before each epoch's loop.",
)
_SHUFFLE = Cause(
    "shuffle",
    "The loader draws from torch's global generator as an epoch begins, and a resume in mid-epoch draws again. Give it "
    "generator=torch.Generator(), and call loader.generator.manual_seed(epoch) before each epoch's loop.",
)
_AUGMENTATION = Cause(
    "augmentation",
    "The dataset draws random numbers, and gets others after the resume. Call dist_repro.init(0), wrap the loader with "
    "dist_repro.torch.DataLoader.from_loader(loader), and make run = dist_repro.Run(None, dict(model=model, "
    "optimizer=optimizer, loader=loader)). Loop over run.epochs(total) and run.steps(loader), skip nothing, and save "
    "and load run.state_dict() with the rest.",
)
_IN_KERAS = (
    "Keras's own checkpoints hold neither its generators nor the position in an epoch. Call dist_repro.init(0) first. "
    "In place of model.fit(...) and its backup, make run = dist_repro.Run(folder, dict(model=model)), and call "
    "run.resume() and dist_repro.tensorflow.fit(run, model, ...)."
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


def _lines(draws: Sequence[Draw], name: str) -> Counter[str]:
    """The lines that have moved a library's generators after the first of these draws."""
    pairs = zip(draws, draws[1:])
    return Counter(now["line"] for then, now in pairs if then["positions"][name] != now["positions"][name])


def _stray_lines(ours: Evidence, theirs: Evidence, name: str) -> list[str] | None:
    """The lines whose draws differ since the resume restored a library's generators. None if it has not."""
    straight, resumed = ([one for one in side.get("draws", []) if name in one["positions"]] for side in (ours, theirs))
    positions = [one["positions"][name] for one in straight]
    for index, draw in enumerate(resumed):
        if (position := draw["positions"][name]) in positions:
            then, now = _lines(straight[positions.index(position) :], name), _lines(resumed[index:], name)
            if draw["line"] not in then:  # or it has got there from the seed, by repeating the first epoch's draws
                return list((then - now) + (now - then) or then)
    return None


def _of_the_generators(ours: Evidence, theirs: Evidence, apart: list[str]) -> Cause:
    stray = {name: _stray_lines(ours, theirs, name) for name in apart}
    if not stray or None in stray.values():
        lost = ", ".join(name for name, lines in stray.items() if lines is None)
        return Cause(
            "generators",
            f"The random generators are not restored{f' ({lost})' if lost else ''}. Save "
            "dist_repro.gather_rng_state(), and pass it to dist_repro.restore_rng_state() last when resuming. "
            "Every rank must call both, and dist_repro.init(0) at the top of the script.",
        )
    loader = theirs.get("loader") or {}
    if loader.get("position") and loader.get("samples_draw"):
        return _AUGMENTATION
    if loader.get("position") and loader.get("order_draws"):
        return _SHUFFLE
    places = " and ".join(dict.fromkeys(line for lines in stray.values() for line in lines or ()))
    return Cause(
        "stray draws",
        f"The random generators are restored, but between the save and the next step only one of the runs draws at "
        f"{places}. A DataLoader draws as each loop over it begins. Put each such statement inside "
        "`with dist_repro.isolate_rng():`, which undoes its draws.",
    )


def _of_the_batch(ours: Evidence, theirs: Evidence, apart: list[str]) -> Cause:
    then, now = ours.get("loader") or {}, theirs.get("loader") or {}
    if then.get("indices") is not None and then["indices"] == now.get("indices"):
        return _of_the_generators(ours, theirs, apart) if apart else _AUGMENTATION if _draws(ours) else _FORGOTTEN
    if then.get("position") != now.get("position"):
        return _POSITION
    if then.get("position") and then.get("order_draws"):
        return _SHUFFLE
    if apart and (not then or then.get("order_draws") or then.get("samples_draw")):
        return _of_the_generators(ours, theirs, apart)
    if not then and (ahead := ours.get("ahead")):
        return Cause(
            "batch drawn ahead",
            f"`{ahead[0]}` holds the next step's batch when the script saves, and the resume fetches another. Save it "
            "and what is fetched with it, and assign them just before the loop when resuming.",
        )
    return _ORDER if then else _POSITION


def _draws(evidence: Evidence) -> bool:
    loader = evidence.get("loader") or {}
    return bool(loader.get("samples_draw") or loader.get("has_workers"))


def _of_a_resume(found: compare.Mismatch, ours: Evidence, theirs: Evidence, apart: list[str]) -> Cause:
    names = found.values.keys()
    if any(name.startswith(SCHEDULE) for name in names):
        return _SCHEDULER
    if found.kind == "before":
        if "optimizer" in names:
            return _OPTIMIZER
        return _FORGOTTEN if "weights" in names else _SCHEDULER
    if "generators" not in ours and (found.kind == "generators" or "weights" in names):  # Keras shows no batches
        return Cause("generators" if found.kind == "generators" else "data position", _IN_KERAS)
    if found.kind == "batch":
        return _of_the_batch(ours, theirs, apart)
    if found.kind == "generators" or (found.kind in ("gradients", "logged") and apart):
        return _of_the_generators(ours, theirs, apart)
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
        when = {"before": "before the update", "after": "after the update", "saved": "at the end"}[found.kind]
        text = f"the {' and the '.join(names)} {when}".replace("the `", "`")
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
