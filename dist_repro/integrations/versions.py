"""An integration leans on its trainer's private parts, so it says when it meets a release that it does not know."""

from __future__ import annotations

import re

from dist_repro.errors import ReproError, warn


def require(library: str, version: str, oldest: tuple[int, int], newest_major: int) -> None:
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if found < oldest:
        raise ReproError(f"dist_repro cannot make {library} {version} exact. Install {oldest[0]}.{oldest[1]} or later.")
    if found[0] > newest_major:
        warn(f"dist_repro has not been tested with {library} {version}. Check your job with `dist-repro verify`.")
