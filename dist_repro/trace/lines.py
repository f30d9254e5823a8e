"""The lines of a trace: JSON, a space, and a CRC-32 of that JSON."""

from __future__ import annotations

import json
import re
import zlib
from typing import Any, TypedDict

from dist_repro.errors import ReproError
from dist_repro.job import Scalar

FORMAT = "dist_repro.trace"
VERSION = 1

FOLDER = "trace"
RANK = re.compile(r"rank-([0-9]{5,})")
SEGMENT = re.compile(r"([0-9]{6,})-([0-9]{12})\.steps")

#: By name, fingerprints or plain JSON. A kind of record that has a single value names it "".
Values = dict[str, Any]
#: What is known of one step on one rank, by kind. There is no fixed set of kinds, since a save's tags are part of one.
Record = dict[str, Values]

#: The kinds that every step has, in the order of a line of a `.steps` file. The others go to `.events`.
EVERY_STEP = ("batch", "generators", "gradients", "logged")
#: The kinds that are compared, in the order in which they arise. "saved" is followed by the save's tags.
COMPARED = ("between", "saved", "before", "batch", "generators", "outputs", "backward", "gradients", "logged", "after")
#: The kinds that arise before their step begins.
EARLY = ("between", "saved", "before")

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Header(TypedDict, total=False):
    """The first line of a `.steps` file: the circumstances of one start of a run."""

    format: str
    version: int
    #: As decimal text. A script with no Run has none.
    seed: str | None
    #: The steps done at this start.
    start: int
    #: The ranks that decide the bits, which may be virtual, and the processes that ran them.
    ranks: int
    processes: int
    environment: dict[str, Scalar]
    provenance: dict[str, dict[str, Scalar]]
    #: Whether the script has no Run, and was traced by the watcher.
    watched: bool


def rank_folder(rank: int) -> str:
    return f"rank-{rank:05d}"


def segment(attempt: int, first_step: int) -> str:
    return f"{attempt:06d}-{first_step:012d}"


def seal(value: object) -> bytes:
    text = _encode(value).encode()
    return b"%s %08x\n" % (text, zlib.crc32(text))


def unseal(line: bytes) -> Any:
    """A ValueError if the line is not as it was written."""
    if line[-10:] != b" %08x\n" % zlib.crc32(line[:-10]):
        raise ValueError("a line does not match its checksum")
    try:
        return json.loads(line[:-10].decode())
    except RecursionError:
        raise ValueError("a line is nested too deeply") from None


def step_line(step: int, record: Record) -> bytes:
    batch, generators, gradients, logged = [record.get(kind, {}) for kind in EVERY_STEP]
    return seal([step, batch.get(""), generators, gradients.get(""), logged])


def parse_step(step: int, line: bytes) -> Record:
    try:
        number, batch, generators, gradients, logged = unseal(line)
        if number != step:
            raise ValueError("a line is missing")
        single = {kind: {"": value} for kind, value in (("batch", batch), ("gradients", gradients)) if value}
        return {**single, "generators": dict(generators), "logged": dict(logged)}
    except (TypeError, ValueError) as error:
        raise ReproError(f"The trace is damaged at step {step}: {error}. Compare checkpoints instead.") from None
