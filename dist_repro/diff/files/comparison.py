"""Walks two files' values side by side. Time is linear in their size, also where they share parts or have cycles."""

from __future__ import annotations

import itertools
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import xxhash

from dist_repro.diff import arrays
from dist_repro.diff.files.numpy_values import SCALAR
from dist_repro.diff.files.rebuilding import Ordered, rebuild
from dist_repro.diff.files.values import Flat, Object, Tensor

#: A path, and the value that each file has there.
_Pair = tuple[str, object, object]

_MISSING = object()
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, bytearray, type})
#: How far into a key or a set's member we look to find its partner. Partners are then compared in full.
_KEY_DEPTH = 12
#: How often one container is flattened. Any limit ends a cycle.
_REPEATS = 16
_SHOWN = 60


def _exact(value: object) -> tuple[type, object]:
    """A plain value in a form that tells 1 from True and 0.0 from -0.0, and takes a NaN for itself."""
    return type(value), struct.pack("d", value) if type(value) is float else value


def _text(value: Any, depth: int = 2) -> str:
    if isinstance(value, Tensor):
        if value.kind == SCALAR and (number := arrays.numbers(value.read(), value.dtype)) is not None:
            return f"{value.dtype}({number.item()!r})"
        if value.kind == SCALAR and value.dtype.startswith("<U"):
            return f"str_({value.read().tobytes().decode('utf-32-le', 'replace')!r:.{_SHOWN}})"
        return f"{value.dtype} {value.shape}"
    if isinstance(value, (type, Object)):
        arguments = value.parts.get("(arguments)") if isinstance(value, Object) and depth else None
        return f"{value.name}{_text(arguments, depth) if arguments else ''}"  # type: ignore[union-attr]
    if type(value) is tuple and depth and len(value) <= 8:
        return f"({', '.join(_text(rebuild(item), depth - 1) for item in value)})"
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        return f"a {'dict' if isinstance(value, dict) else type(value).__name__} of {len(value):,}"
    text = hex(value) if isinstance(value, int) and value.bit_length() > 1000 else repr(value)
    if len(text) <= _SHOWN:
        return text
    return f"{text[: _SHOWN // 2]}... (hash {xxhash.xxh3_64_hexdigest(ascii(text).encode())})"


def _join(path: str, key: object) -> str:
    name = key if isinstance(key, str) else _text(rebuild(key))
    return f"{path}.{name}" if path and name else path or name


def _flattened(value: object) -> dict[str, object] | None:
    """Name the values in nested dicts and lists as a flat format would. None if that takes two for one."""
    found: dict[str, object] = {}
    waiting, seen = [("", value)], Counter[int]()
    while waiting:
        path, held = waiting.pop()
        inner = rebuild(held)
        if inner and (isinstance(inner, dict) or type(inner) is list) and seen[id(held)] < _REPEATS:
            seen[id(held)] += 1
            children = inner.items() if isinstance(inner, dict) else enumerate(inner)
            waiting += reversed([(_join(path, key), child) for key, child in children])
        elif path in found:
            return None
        else:
            found[path] = held
    return found


class Comparison:
    def __init__(self, advance: Callable[[int], None]) -> None:
        """`advance` is told the bytes of each piece of a tensor that has been compared."""
        self._advance = advance
        #: These hold on to the values whose ids they go by.
        self._seen: dict[tuple[int, int], tuple[object, object]] = {}
        self._digests: dict[tuple[int, int], tuple[object, bytes]] = {}
        #: The path and description of each difference.
        self.found: list[tuple[str, str]] = []
        #: The metadata that only one file has.
        self.left_out: list[str] = []

    def run(self, ours: Any, theirs: Any) -> None:
        pairs: list[_Pair] = [("", ours, theirs)]
        if isinstance(ours, Flat) != isinstance(theirs, Flat):
            pairs = [("", _flattened(ours) or ours, _flattened(theirs) or theirs)]
        left, right = (side.metadata if isinstance(side, Flat) else {} for side in (ours, theirs))
        pairs += [(f"__metadata__.{name}", left[name], right[name]) for name in left if name in right]
        self.left_out = sorted(left.keys() ^ right.keys())
        waiting = [iter(pairs)]
        while waiting:
            if (pair := next(waiting[-1], None)) is None:
                waiting.pop()
            else:
                waiting.append(iter(self._compare(*pair)))

    def _compare(self, path: str, ours: Any, theirs: Any) -> Iterable[_Pair]:
        """Note how two values differ in themselves, and return the pairs of their parts."""
        if ours is _MISSING or theirs is _MISSING:
            return self._differ(path, f"only in {'B' if ours is _MISSING else 'A'}")
        if type(ours) in _PLAIN and type(theirs) in _PLAIN:
            if _exact(ours) == _exact(theirs):
                return ()
            return self._differ(path, f"{_text(ours)} against {_text(theirs)}")
        if (id(ours), id(theirs)) in self._seen:
            return ()
        self._seen[id(ours), id(theirs)] = ours, theirs
        ours, theirs = rebuild(ours), rebuild(theirs)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return self._mappings(path, ours, theirs)
        if type(ours) is type(theirs):
            if isinstance(ours, Tensor):
                return self._tensors(path, ours, theirs)
            if isinstance(ours, Object) and ours.name == theirs.name:
                return self._mappings(path, ours.parts, theirs.parts)
            if type(ours) in (list, tuple):
                return self._sequences(path, ours, theirs)
            if type(ours) in (set, frozenset):
                return self._mappings(path, dict.fromkeys(ours), dict.fromkeys(theirs))
            if type(ours) in _PLAIN:
                return [(path, ours, theirs)]
        return self._differ(path, f"{_text(ours)} against {_text(theirs)}")

    def _differ(self, path: str, detail: str) -> Iterable[_Pair]:
        self.found.append((path, detail))
        return ()

    def _tensors(self, path: str, ours: Tensor, theirs: Tensor) -> Iterable[_Pair]:
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return self._differ(path, f"{_text(ours)} against {_text(theirs)}")
        if ours.kind and theirs.kind and ours.kind != theirs.kind:
            return self._differ(path, f"a {ours.kind} against a {theirs.kind}")
        if not (detail := arrays.difference(ours.read(), theirs.read(), ours.dtype, self._advance)):
            return ()
        a, b = _text(ours), _text(theirs)
        return self._differ(path, f"{a}, {detail}" if a == b else f"{a} against {b}")

    def _sequences(self, path: str, ours: Iterable[object], theirs: Iterable[object]) -> Iterator[_Pair]:
        for index, (left, right) in enumerate(itertools.zip_longest(ours, theirs, fillvalue=_MISSING)):
            if type(left) not in _PLAIN or _exact(left) != _exact(right):
                yield _join(path, str(index)), left, right

    def _mappings(self, path: str, ours: dict[Any, object], theirs: dict[Any, object]) -> Iterator[_Pair]:
        left, right = self._by_digest(ours), self._by_digest(theirs)
        is_ordered = isinstance(ours, Ordered) and isinstance(theirs, Ordered)
        if is_ordered and left.keys() == right.keys() and list(left) != list(right):
            self._differ(path, "the same keys in another order")
        for digest, (key, _) in {**left, **right}.items():
            (our_key, our_value), (their_key, their_value) = (
                side.get(digest, (key, _MISSING)) for side in (left, right)
            )
            where = _join(path, key)
            if type(key) not in _PLAIN and digest in left and digest in right:
                yield f"{where} (the key)", our_key, their_key
            yield where, our_value, their_value

    def _by_digest(self, mapping: dict[Any, object]) -> dict[object, tuple[object, object]]:
        """Keys that look alike, as two objects with equal attributes do, are paired in their order."""
        found: dict[object, tuple[object, object]] = {}
        counts: Counter[object] = Counter()
        for key, value in mapping.items():
            digest = _exact(key) if type(key) in _PLAIN else self._digest(key, _KEY_DEPTH)
            counts[digest] += 1
            found[digest, counts[digest]] = key, value
        return found

    def _digest(self, held: Any, depth: int) -> bytes:
        if type(held) in _PLAIN:
            return xxhash.xxh3_128_digest(ascii(_text(held)).encode())
        if not depth:
            return b""
        if (id(held), depth) not in self._digests:
            self._digests[id(held), depth] = held, self._digest_anew(rebuild(held), depth - 1)
        return self._digests[id(held), depth][1]

    def _digest_anew(self, value: Any, depth: int) -> bytes:
        digest = xxhash.xxh3_128(ascii(_text(value, 0)).encode())
        items = value.parts if isinstance(value, Object) else value
        parts: Iterable[bytes] = ()
        if isinstance(value, Tensor):
            parts = (piece.tobytes() for piece in arrays.pieces(value.read(), order="C"))
        elif isinstance(items, dict):
            parts = sorted(self._digest(key, depth) + self._digest(item, depth) for key, item in items.items())
        elif isinstance(value, (set, frozenset)):
            parts = sorted(self._digest(member, depth) for member in value)
        elif isinstance(value, (list, tuple)):
            parts = (self._digest(item, depth) for item in value)
        for part in parts:
            digest.update(part)
        return digest.digest()
