"""Takes hooks off torch's tensors, modules and optimizers."""

from __future__ import annotations

from typing import Any


def remove(*lists: list[Any]) -> None:
    """Remove the hooks of these handles, and empty the lists."""
    for handles in lists:
        while handles:
            handles.pop().remove()
