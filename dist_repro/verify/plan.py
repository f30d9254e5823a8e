"""What `dist-repro verify` asks of one launch. It travels in an environment variable, through any launcher."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from dist_repro.process.overrides import VARIABLE

#: For scripts, which may then turn their trackers off.
PUBLIC_VARIABLE = "DIST_REPRO_VERIFY"

#: Holds the directory of `dist-repro run --trace`, which watches a launch without a plan.
TRACE = "DIST_REPRO_WATCH"


class View(NamedTuple):
    """Where the launches' private view of the user's files is made."""

    #: The folder that holds the launches' own, and one on this host that no other needs to see.
    scratch: str
    private: str
    working_directory: str


class Plan(NamedTuple):
    """It includes the fields of `Overrides`, which are described there."""

    scratch: str
    #: The ranks wait to be killed when this step would begin.
    stop_at: int
    #: The only periodic save falls due when this many steps are done.
    save_at: int | None = None
    workers: int | None = None
    hash_seed: str | None = None
    #: The job is sent SIGTERM in this step.
    terminate_at: int | None = None
    #: For a script with no Run: what `{dir}` stands for, and the trace in which a resume finds its step.
    folder: str | None = None
    straight: str | None = None
    #: The steps done before the kill that this launch resumes from.
    killed_at: int = 0
    #: How many updates at a launch's start only warm up, and are undone.
    warm_up: int = 0
    #: Where the ranks copy the newest files that they have saved, as the launch ends.
    kept: str | None = None
    #: The fields of a `View`.
    view: Sequence[str] = ()

    def as_variables(self) -> dict[str, str]:
        hashing = {} if self.hash_seed is None else {"PYTHONHASHSEED": self.hash_seed}
        return {VARIABLE: json.dumps(self._asdict()), PUBLIC_VARIABLE: "1", **hashing}


def current() -> Plan | None:
    text = os.environ.get(VARIABLE)
    return Plan(**json.loads(text)) if text else None
