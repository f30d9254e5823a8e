"""What a comparison has found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from dist_repro.errors import name_ranks
from dist_repro.startup import environments
from dist_repro.startup import provenance as provenances
from dist_repro.trace.compare import Mismatch, RankOutcome


@dataclass
class Difference:
    #: Zero-based.
    step: int
    ranks: list[int]
    #: One of batch, generators, module, gradients, logged and state.
    what: str
    names: list[str]
    description: str
    cause: str
    explanation: str


@dataclass
class Value:
    """One value in which two checkpoints differ."""

    path: str
    ranks: list[int]
    detail: str


@dataclass
class Report:
    a: str
    b: str
    #: "traces", "checkpoints", "files" or "folders".
    compared: str
    ranks: list[int]
    steps: int = 0
    first_difference: Difference | None = None
    #: As decimal text: a seed may be too large for another program's JSON parser.
    seeds: tuple[str | None, str | None] = (None, None)
    environment: environments.Changes = field(default_factory=dict)
    provenance: provenances.Changes = field(default_factory=dict)
    values: list[Value] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    by_rank: dict[int, RankOutcome] = field(default_factory=dict)
    mismatch: Mismatch | None = None
    #: The steps that each run has done, as far as its trace shows.
    lengths: tuple[int, int] | None = None

    @property
    def verdict(self) -> str:
        return "different" if self.first_difference else "identical"

    @property
    def has_steps(self) -> bool:
        return self.compared in ("traces", "checkpoints")

    def scope(self) -> str:
        """What was compared."""
        if not self.has_steps:
            return f"the {self.compared}' values"
        if self.compared == "checkpoints":
            return f"the checkpoints' state on {name_ranks(self.ranks)}"
        scope = f"{self.steps:,} shared steps on {name_ranks(self.ranks)}"
        if self.lengths and set(self.lengths) != {self.steps}:
            return f"{scope}, of {self.lengths[0]:,} steps in A and {self.lengths[1]:,} in B"
        return scope

    def settings(self) -> dict[str, tuple[object, object]]:
        """All that differs in seed, config, data, code and environment."""
        inputs = {
            provenances.label(part, n): pair for part, pairs in self.provenance.items() for n, pair in pairs.items()
        }
        return {**({"seed": self.seeds} if self.seeds[0] != self.seeds[1] else {}), **inputs, **self.environment}

    def as_json(self) -> dict[str, object]:
        fields = {name: value for name, value in vars(self).items() if name not in ("by_rank", "mismatch")}
        fields["first_difference"] = self.first_difference and asdict(self.first_difference)
        return {"verdict": self.verdict, **fields, "values": [asdict(value) for value in self.values]}
