"""Replaces a function of a framework for as long as a script is watched."""

from __future__ import annotations

import functools
from typing import Any, Callable

from dist_repro.verify.inside.session import Session


def patch(session: Session, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace `owner.name` until the session stops. The replacement gets the stock function as its first argument."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    def undo() -> None:
        if getattr(owner, name) is patched:
            setattr(owner, name, stock)

    if session.active:
        setattr(owner, name, patched)
        session.undo.append(undo)
