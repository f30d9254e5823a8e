"""A small checkpoint as one string of bytes, to travel inside the user's or a trainer's own.

The bytes are a checksum of all that follows as 32 hex digits, the sizes of the manifest and the state file as
little-endian 64-bit numbers, and then the manifest, the state file and the tensor file. `run.state_dict()` holds them
in base64, under the key `rank N` or `all ranks`.
"""

from __future__ import annotations

import struct

from dist_repro.checkpoint import blobs
from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.gathering import Share
from dist_repro.checkpoint.manifest import Damaged, Manifest
from dist_repro.storage.folders import Folder

#: A checksum of all that follows, then the sizes of the manifest and the state file. The tensor file is the rest.
_SIZES = struct.Struct("<QQ")
_CHECKSUM = 32


def pack(manifest: Manifest, share: Share) -> bytes:
    """`share` is rank 0's, with nothing sharded."""
    assert share.state is not None
    manifest.files = share.files
    head = manifest.serialize()
    tensors = blobs.serialize(share.tensors[manifest.tensor_file.name])
    body = b"".join([_SIZES.pack(len(head), len(share.state)), head, share.state, *tensors])
    return blobs.checksum(body).encode() + body


def unpack(data: bytes, where: Folder, name: str | None = None) -> Checkpoint:
    """Messages call it by `name`, or else by its folder."""
    name = name or str(where.location)
    body = memoryview(data)[_CHECKSUM:]
    if data[:_CHECKSUM] != blobs.checksum(body).encode():
        raise Damaged(f"What dist_repro stored in {name} does not match its checksum. Use an earlier checkpoint.")
    with well_formed(name):
        head, state = _SIZES.unpack(body[: _SIZES.size])
        body = body[_SIZES.size :]
        manifest = manifests.parse(bytes(body[:head]), name)
        checkpoint = Checkpoint(where, manifest, body[head : head + state], blobs.parse(body[head + state :]))
    checkpoint.where = name
    return checkpoint
