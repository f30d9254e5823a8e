"""What `verify` and `replay` have found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from dist_repro.diff.report import Difference

EXACT, NOT_EXACT, UNDECIDED, NOT_RUN = "exact", "not exact", "could not tell", "not run"


@dataclass
class Check:
    name: str
    title: str
    verdict: str = NOT_RUN
    detail: str = ""
    first_difference: Difference | None = None


@dataclass
class Finding:
    """Something that repeats exactly, but is wrong."""

    cause: str
    explanation: str


@dataclass
class Result:
    checks: list[Check]
    #: Why it could not tell.
    reason: str | None = None
    forgotten: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)

    @property
    def first_difference(self) -> Difference | None:
        return next((check.first_difference for check in self.checks if check.first_difference), None)

    @property
    def verdict(self) -> str:
        if self.first_difference:
            return NOT_EXACT
        return EXACT if all(check.verdict == EXACT for check in self.checks) else UNDECIDED

    def as_json(self) -> dict[str, object]:
        first = self.first_difference
        return {"verdict": self.verdict, "first_difference": first and asdict(first), **asdict(self)}
