"""Takes hooks off torch's tensors, modules and optimizers."""

from __future__ import annotations

from torch.utils.hooks import RemovableHandle


def remove(*lists: list[RemovableHandle]) -> None:
    """Remove the hooks of these handles, and empty the lists."""
    for handles in lists:
        while handles:
            handles.pop().remove()
