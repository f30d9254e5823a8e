"""The file that commits a checkpoint: what it is, and the size and checksum of each other file."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from dist_repro.checkpoint.blobs import checksum
from dist_repro.errors import ReproError

NAME = "manifest.json"
FORMAT = "dist_repro.checkpoint"
VERSION = 1

#: The names of a checkpoint's other files. A manifest can point at nothing else.
DATA_FILE = re.compile(r"state-[0-9a-f]{16}\.json|tensors-[0-9a-f]{16}\.safetensors")

# The first line holds the checksum of all bytes after it, in this and every later version.
_FIRST_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{32})",\n')


class Damaged(ReproError):
    """A checkpoint's files are not the ones that were written."""


@dataclass
class Manifest:
    step: int
    seed: int
    world_size: int
    virtual_ranks: int | None
    environment: dict[str, Any]
    tags: list[str] = field(default_factory=list)
    #: Saved from inside a step that was not seen to finish.
    inside_step: bool = False
    #: "state" and "tensors", each with `name`, `size` and `checksum`.
    files: dict[str, dict[str, Any]] = field(default_factory=dict)

    def serialize(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, **asdict(self), "seed": str(self.seed)}
        rest = json.dumps(fields, indent=1).encode().removeprefix(b"{\n") + b"\n"
        return b'{"checksum": "%s",\n' % checksum(rest).encode() + rest


def parse(data: bytes, where: str) -> Manifest:
    sealed = _FIRST_LINE.match(data)
    if sealed and sealed[1].decode() != checksum(data[sealed.end() :]):
        raise Damaged(f"{where} does not match its checksum")
    fields: Any = None
    with suppress(ValueError, RecursionError):
        fields = json.loads(data)
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ReproError(
            f"{where} has checkpoint format {version}, and this release of dist_repro reads up to "
            f"{VERSION}. Upgrade dist_repro to use it."
        )
    if sealed and version == VERSION:
        with suppress(LookupError, TypeError, ValueError):
            manifest = Manifest(**{name: fields[name] for name in Manifest.__dataclass_fields__})
            manifest.seed = int(manifest.seed)
            if all(DATA_FILE.fullmatch(manifest.files[role]["name"]) for role in ("state", "tensors")):
                return manifest
    raise Damaged(f"{where} is not a whole manifest")
