"""Texts in a torch.distributed store that can be looked for without waiting.

`get` blocks until its key exists, and torch 2.1 has no `check`. Its `compare_set` builds the result without the
GIL, which corrupts the heap beside any other thread. So a counter says that a text is there.
"""

from __future__ import annotations

from typing import Any


def post(store: Any, key: str, text: str) -> None:
    store.set(key, text)
    store.add(f"{key}!", 1)


def peek(store: Any, key: str) -> str | None:
    # Where there is a `check` it is used, because a FileStore appends to its file at every `add`.
    posted = store.check([f"{key}!"]) if hasattr(store, "check") else store.add(f"{key}!", 0)
    return str(store.get(key).decode()) if posted else None


def erase(store: Any, key: str) -> None:
    store.delete_key(f"{key}!")
    store.delete_key(key)
