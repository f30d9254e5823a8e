"""Turns a path or URL, as a user writes it, into a folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from dist_repro.errors import ReproError
from dist_repro.storage.folders import Folder, PathLike
from dist_repro.storage.local import LocalFolder


def folder_at(path: PathLike) -> Folder:
    """A local path is made absolute, so that a later chdir does not move the run."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ReproError(f"{path!r} is not a path. Pass a directory as a str or a Path.")
    text = text.removeprefix("file://")
    if re.match(r"\w\w+://", text):
        from dist_repro.storage.remote import RemoteFolder

        return RemoteFolder(text)
    if re.match(r"(s3a?|gc?s|abfs|az|hdfs):/", text):
        raise ReproError(f"{text} looks like a URL that has lost a slash, as it does in a Path. Pass it as a str.")
    return LocalFolder(Path(os.path.expanduser(text)).absolute())
