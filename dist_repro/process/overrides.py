"""What `dist-repro verify` changes in a script that it launches. Outside `verify/`, nothing else is known of it."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

#: Holds a launch's whole plan as JSON, so that it travels through any launcher.
VARIABLE = "DIST_REPRO_VERIFY_PLAN"
#: In a launch's scratch folder: the run directories that the script has named, a line of JSON each.
RUNS = "runs.jsonl"


class Overrides(NamedTuple):
    #: Takes the place of the script's run directories: the nth that it names becomes `<scratch>/<n>`.
    scratch: str
    #: The number of workers of every loader.
    workers: int | None
    #: A PYTHONHASHSEED that stands for a random one, because the user has set none.
    hash_seed: str | None


def current() -> Overrides | None:
    """Return the overrides, or None if `verify` has not launched this process."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    plan = json.loads(text)
    return Overrides(*(plan[name] for name in Overrides._fields))


def users_hash_seed() -> str | None:
    """Return PYTHONHASHSEED, unless `verify` has set it."""
    overrides, value = current(), os.environ.get("PYTHONHASHSEED")
    return None if overrides and value == overrides.hash_seed else value
