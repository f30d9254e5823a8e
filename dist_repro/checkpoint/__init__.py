"""Checkpoints: the encoding, the files, and moving them between ranks.

docs/reference.md outlines the format. Each part is described in full by the module that writes it:

    manifest.py      the manifest               contents.py    the lines of the state file
    records.py       the keys of a rank's tree  encoding.py    values
    packing.py       graphs of objects          blobs.py       tensor and shard files
    store_kinds.py   committing                 embedded.py    a checkpoint inside the user's or a trainer's
"""
