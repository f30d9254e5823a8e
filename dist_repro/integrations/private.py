"""What both trainers' `private.py` build on: a release that we cannot drive is a clear error."""

from __future__ import annotations

import re

from dist_repro.errors import ReproError, warn
from dist_repro.frameworks import PrivateNames


def require_version(library: str, version: str, oldest: tuple[int, int], newest_major: int) -> None:
    """Refuse a release that is too old, and warn of one so new that its private parts may have changed."""
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if found < oldest:
        raise ReproError(f"dist_repro cannot make {library} {version} exact. Install {oldest[0]}.{oldest[1]} or later.")
    if found[0] > newest_major:
        warn(f"dist_repro has not been tested with {library} {version}. Check your job with `dist-repro verify`.")


def _unsupported(name: str) -> ReproError:
    return ReproError(
        f"dist_repro needs {name}, which this release of the trainer does not have. Upgrade dist_repro, or use a "
        "version that docs/guarantees.md lists as tested."
    )


need = PrivateNames(_unsupported).need
