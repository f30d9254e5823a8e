"""The file that commits a checkpoint: what it is, and the size and checksum of each other file."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dist_repro.checkpoint.blobs import checksum
from dist_repro.errors import ReproError
from dist_repro.job import Scalar

NAME = "manifest.json"
FORMAT = "dist_repro.checkpoint"
#: Each version adds keys to the state file. An older reader would ignore them, and resume with less.
VERSION = 3

#: Enough for the shard files of 100,000 ranks.
MAX_SIZE = 1 << 24
MAX_DEPTH = 16

#: The names of a checkpoint's other files. A manifest can point at nothing else.
DATA_FILE = re.compile(r"state-[0-9a-f]{16}\.jsonl|(tensors|shard)-[0-9a-f]{16}\.safetensors")

# The first line holds the checksum of all bytes after it, in this and every later version.
_FIRST_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{32})",\n')
#: The fields that are written only where they have something to say.
_OPTIONAL = ("doubt", "non_finite", "origin")

#: Why training must not go on from a checkpoint.
SWAPPED, INSIDE_STEP, BETWEEN_STEPS = "swapped", "inside step", "between steps"
CUT_SHORT, LEFT_EPOCH, REFUSED, WENT_BACK = "cut short", "left epoch", "refused", "went back"


class Damaged(ReproError):
    """A checkpoint's files are not the ones that were written."""


class Record(NamedTuple):
    """One file. Named by its checksum, it can wait beside the file it replaces until the manifest switches."""

    name: str
    size: int
    checksum: str

    @classmethod
    def of(cls, pattern: str, size: int, covered: bytes) -> Record:
        digest = checksum(covered)
        return cls(pattern.format(digest[:16]), size, digest)


@dataclass
class Manifest:
    step: int
    seed: int
    world_size: int
    virtual_ranks: int | None
    environment: dict[str, Scalar]
    tags: list[str] = field(default_factory=list)
    #: Saved from inside a step that was not seen to finish.
    inside_step: bool = False
    #: The state file, the tensor file, and then the files that ranks wrote for themselves.
    files: list[Record] = field(default_factory=list)
    #: If training must not go on from it, the reason.
    doubt: str | None = None
    #: How many of the weights are NaN or infinite, on the rank that has the most.
    non_finite: int = 0
    #: For a run that began with `resume(source=...)`: digests of that request, and of the checkpoint that it found.
    origin: list[str] = field(default_factory=list)

    @property
    def logical_ranks(self) -> int:
        """The number of ranks that the bits depend on."""
        return self.virtual_ranks or self.world_size

    @property
    def state_file(self) -> Record:
        return self.files[0]

    @property
    def tensor_file(self) -> Record:
        return self.files[1]

    @property
    def shard_files(self) -> list[Record]:
        return self.files[2:]

    def serialize(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, **vars(self), "seed": str(self.seed)}
        fields = {name: value for name, value in fields.items() if value or name not in _OPTIONAL}
        fields["files"] = [record._asdict() for record in self.files]
        rest = json.dumps(fields, indent=1).encode().removeprefix(b"{\n") + b"\n"
        data = b'{"checksum": "%s",\n' % checksum(rest).encode() + rest
        if len(data) > MAX_SIZE:
            raise ReproError(f"The manifest would have more than {MAX_SIZE:,} bytes. Use shorter tags.")
        return data


def nesting(text: bytes) -> int:
    """How deep JSON text nests, found without parsing it."""
    characters = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = characters[~np.logical_xor.accumulate(characters == ord('"'))] | 0x20  # which turns [] into {}
    brackets = outside[(outside == ord("{")) | (outside == ord("}"))]
    return int(np.where(brackets == ord("{"), np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0))


def _well_formed(manifest: Manifest) -> bool:
    counts = [manifest.step, manifest.world_size - 1, manifest.virtual_ranks or 0, manifest.non_finite]
    counts += [record.size for record in manifest.files]
    return (
        all(type(count) is int and count >= 0 for count in counts)
        and isinstance(manifest.environment, dict)
        and isinstance(manifest.tags, list)
        and isinstance(manifest.origin, list)
        and all(isinstance(text, str) for text in [*manifest.tags, *manifest.origin, manifest.doubt or ""])
        and 2 <= len(manifest.files) == len({record.name for record in manifest.files})
        and all(DATA_FILE.fullmatch(record.name) for record in manifest.files)
    )


def parse(data: bytes, where: str) -> Manifest:
    sealed = _FIRST_LINE.match(data)
    if sealed and sealed[1].decode() != checksum(data[sealed.end() :]):
        raise Damaged(f"{where} does not match its checksum")
    if nesting(data) > MAX_DEPTH:
        raise Damaged(f"{where} is nested more than {MAX_DEPTH} deep")
    fields: Any = None
    with suppress(ValueError):
        fields = json.loads(data.decode())
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ReproError(
            f"{where} has checkpoint format {version}, and this release of dist_repro reads up to "
            f"{VERSION}. Upgrade dist_repro to use it."
        )
    if sealed and version in range(1, VERSION + 1):
        with suppress(LookupError, TypeError, ValueError):
            names = [name for name in Manifest.__dataclass_fields__ if name in fields or name not in _OPTIONAL]
            manifest = Manifest(**{name: fields[name] for name in names})
            manifest.seed = int(fields["seed"][:400])
            manifest.files = [Record(**record) for record in fields["files"]]
            if _well_formed(manifest):
                return manifest
    raise Damaged(f"{where} is not a whole manifest")
