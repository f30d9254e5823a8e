"""Names of random streams. Frozen: any change here changes every user's results."""

from __future__ import annotations

import functools
import hashlib
import re
from typing import Union

from dist_repro.errors import ReproError, as_integer

Part = Union[int, str, bytes]

MAX_SEED_BITS = 1024

_EMPTY = hashlib.blake2b(digest_size=32, person=b"dist_repro/1")


def _encode(*parts: Part) -> bytes:
    encoded = b""
    for part in parts:
        if isinstance(part, str):
            tag, data = b"s", part.encode("utf-8", "surrogatepass")
        elif isinstance(part, bytes):
            tag, data = b"b", part
        else:
            tag, data = b"i", b"%x" % part
        encoded += tag + len(data).to_bytes(8, "little") + data
    return encoded


_encode_names = functools.lru_cache(maxsize=1024)(_encode)
_BEFORE_A_KEY = _encode(bytes(32))[:-32]


def key(*parts: Part) -> bytes:
    """BLAKE2b-256 of the parts. Each carries its type and length, so no two paths share an encoding."""
    digest = _EMPTY.copy()
    digest.update(_encode(*parts))
    return digest.digest()


def branch(stream: bytes, *names: str) -> bytes:
    """`key(stream, *names)`, quicker, for a stream that is itself a key and for names that come again and again."""
    digest = _EMPTY.copy()
    digest.update(_BEFORE_A_KEY + stream + _encode_names(*names))
    return digest.digest()


def integer(stream: bytes, bits: int) -> int:
    """The low bits of a key, read as a little-endian number."""
    return int.from_bytes(stream, "little") & ((1 << bits) - 1)


def check_part(value: object) -> Part:
    if isinstance(value, (str, bytes)):
        return value
    number = as_integer(value)
    if number is None:
        raise ReproError(f"{value!r} cannot name a random stream. Use integers, strings or bytes.")
    return number


def check_seed(value: object, origin: str) -> int:
    """Any integer, or its decimal text as environment variables and config files give it."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,400}\s*", value):
        value = int(value)
    seed = as_integer(value)
    if seed is None:
        raise ReproError(
            f"{origin} is {value!r:.80} ({type(value).__name__}), which is not an integer. "
            "Use a whole number such as 1234."
        )
    if seed.bit_length() > MAX_SEED_BITS:
        raise ReproError(f"{origin} has {seed.bit_length()} bits. Use a seed of at most {MAX_SEED_BITS}.")
    return seed
