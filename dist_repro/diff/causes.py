"""The likely cause of a difference, from the circumstances in which it arose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dist_repro.errors import name_ranks
from dist_repro.startup import provenance as provenances
from dist_repro.trace import lines


class Evidence(NamedTuple):
    #: The kind of record that differs first, and at which step.
    kind: str
    step: int
    seeds: tuple[str | None, str | None]
    rank_counts: tuple[int, int]
    environment: Mapping[str, tuple[object, object]]
    #: The step at which one run, but not the other, had last been resumed.
    resumed_at: int | None = None
    #: The warnings of either run, by the cause that they point to.
    notes: Mapping[str, str] = {}
    #: The ranks that differ here, if their weights leave the others' in one of the runs.
    drifting: Sequence[int] = ()
    #: Objects that training was seen to change, and that are not in `state`.
    forgotten: Sequence[str] = ()
    #: How the runs' config, data, commit and command line differ.
    provenance: provenances.Changes = {}  # noqa: RUF012


class Cause(NamedTuple):
    name: str
    explanation: str


HASH_SEED = Cause(
    "hash seed",
    "The result depends on PYTHONHASHSEED, which decides the order of a set of strings and what hash() returns. "
    "Sort the set, or start the job with `dist-repro run -- COMMAND`.",
)

_BY_KIND = {
    "batch": Cause(
        "data",
        "The data differs: a file has changed or is listed in another order, the loader has other arguments, or "
        "the dataset takes randomness from the clock or from a fresh np.random.default_rng().",
    ),
    "generators": Cause(
        "reseeding",
        "A global generator was seeded again inside the step, from the time or another value that changes, or it "
        "was drawn from a different number of times. Remove the seeding: each step has its own stream already.",
    ),
    "logged": Cause(
        "logged value",
        "Nothing that is traced before it differs. It may be a timing, which does not belong in run.log(), or it "
        "is computed with randomness that no seed reaches.",
    ),
    "after": Cause(
        "update",
        "Nothing that is traced before it differs, so the update itself does: the optimizer's settings, the order "
        "in which ranks' gradients are added, or randomness that no seed reaches.",
    ),
}
_UNSEEDED = Cause(
    "unseeded randomness",
    "The batch and the global generators agree, so the step uses randomness that no seed reaches, such as a fresh "
    "np.random.default_rng() or the clock, or a nondeterministic operation, or the weights were already apart. "
    "Seed a generator with dist_repro.derive_seed(...), and put it in `state`.",
)


def drift(ranks: Sequence[int]) -> Cause:
    return Cause(
        "drift",
        f"The weights on {name_ranks(ranks)} have drifted from the other replicas'. Reduce every gradient, and make "
        "any other change to the weights on all ranks alike.",
    )


def rank_count(then: int | None, now: int | None) -> Cause:
    return Cause(
        "rank count",
        f"One run has {then} ranks and the other {now}, and the bits depend on that count. With "
        "dist_repro.torch.VirtualRanks they are the same on any number of processes.",
    )


def _of_the_inputs(evidence: Evidence, *parts: str) -> Cause | None:
    for part in parts:
        if changed := evidence.provenance.get(part):
            listed = [
                f"{provenances.label(part, n)} is {a!r} in one run and {b!r} in the other"
                for n, (a, b) in changed.items()
            ]
            name = {"git": "code", "command": "command line"}.get(part, part)
            return Cause(name, f"The {'; the '.join(listed[:4])}. Use the same for both.")
    return None


def of_the_setting(evidence: Evidence) -> Cause | None:
    if evidence.seeds[0] != evidence.seeds[1]:
        return Cause(
            "seed",
            "The runs have different seeds, {} and {}. Pass init() a fixed number, not one from the time or from "
            "the process.".format(*evidence.seeds),
        )
    if evidence.rank_counts[0] != evidence.rank_counts[1]:
        return rank_count(*evidence.rank_counts)
    if cause := _of_the_inputs(evidence, "config", "data", "git"):
        return cause
    changed = {name: f"{name} is {a} in one run and {b} in the other" for name, (a, b) in evidence.environment.items()}
    threads = [changed.pop(name) for name in list(changed) if "thread" in name]
    if threads and evidence.kind not in ("batch", "generators"):  # fetching uses one thread
        return Cause("threads", f"Sums change with the thread count, and {threads[0]}. Pass init(threads=...).")
    if list(changed) == ["PYTHONHASHSEED"]:
        return HASH_SEED
    if changed:
        return Cause("environment", f"{'; '.join(list(changed.values())[:4])}. Use the same for both.")
    # A resume often has a flag of its own.
    return _of_the_inputs(evidence, "command") if evidence.resumed_at is None else None


def _of_the_resume(evidence: Evidence) -> Cause:
    at = f"One run was resumed at step {evidence.resumed_at}"
    if evidence.kind in lines.EARLY and evidence.step == evidence.resumed_at:
        return Cause(
            "change between steps",
            f"{at} with another state than the other run had there. Code that runs between steps was skipped "
            "or repeated. Make each run.save() the last statement of its loop's body.",
        )
    if evidence.forgotten:
        return Cause(
            "forgotten state",
            f"{at}, and training changes what is not in `state`: {', '.join(evidence.forgotten)}. Add it there.",
        )
    if evidence.kind == "batch":
        return Cause(
            "data position",
            f"{at}, and reads other data since. Use a dist_repro loader, put it in `state`, and loop with "
            "`for epoch in run.epochs(total)`. Or the data itself has changed.",
        )
    return Cause(
        "forgotten state",
        f"{at}, so probably something that training changes is not in `state`: an optimizer, scheduler, scaler, "
        "generator or counter.",
    )


def explain(evidence: Evidence) -> Cause:
    if cause := of_the_setting(evidence):
        return cause
    if evidence.drifting:
        return drift(evidence.drifting)
    if evidence.resumed_at is not None:
        if evidence.notes and not evidence.forgotten and evidence.kind not in ("batch", "before"):
            name, message = next(iter(evidence.notes.items()))
            return Cause(name, message)
        return _of_the_resume(evidence)
    if evidence.kind in ("saved", "before") and evidence.step == 0:
        return Cause(
            "set-up",
            "The runs differ before their first step: the set-up code has changed, reads other files, runs before "
            "init(), or uses randomness that no seed reaches.",
        )
    cause = _BY_KIND.get("logged" if evidence.kind == "between" else evidence.kind, _UNSEEDED)
    if evidence.forgotten and cause in (_UNSEEDED, _BY_KIND["after"]):
        return _UNSEEDED._replace(
            explanation=f"{_UNSEEDED.explanation} These change and are not in `state`: {', '.join(evidence.forgotten)}."
        )
    return cause
