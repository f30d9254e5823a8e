"""Waits for what cannot be blocked on, or not with a deadline."""

import time
from collections.abc import Iterator


def polls(seconds: float, longest_pause: float) -> Iterator[None]:
    """Yields at once, and then less and less often until the time is up."""
    deadline, pause = time.monotonic() + seconds, 2e-5
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(longest_pause, pause * 1.3)
        yield
