"""Turns a path or URL, as a user writes it, into a folder."""

from __future__ import annotations

import json
import os
import re
import urllib.parse
from contextlib import suppress
from pathlib import Path

from dist_repro.errors import ReproError
from dist_repro.process import overrides
from dist_repro.storage.folders import Folder, PathLike
from dist_repro.storage.local import LocalFolder


def folder_at(path: PathLike) -> Folder:
    """The folder at a path or URL. A local path is made absolute, so that a later chdir does not move the run."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ReproError(f"{path!r} is not a path. Pass a directory as a str or a Path.")
    if url := re.match(r"file://(localhost)?(?=/)|file:(?=/[^/])", text):  # a Path turns file:/// into file:/
        text = urllib.parse.unquote(text[url.end() :])
    text = text.removeprefix("file://")
    if re.match(r"\w\w+://", text):
        from dist_repro.storage.remote import RemoteFolder

        return RemoteFolder(text)
    if re.match(r"(s3a?|gc?s|abfs|az|hdfs):/", text):
        raise ReproError(f"{text} looks like a URL that has lost a slash, as it does in a Path. Pass it as a str.")
    return LocalFolder(Path(os.path.expanduser(text)).absolute())


#: Under `verify`, the scratch directory that stands for each run directory of the script.
_replaced: dict[str, Path] = {}


def to_write(path: PathLike) -> Folder:
    """The folder that a run at a path is kept in. Under `verify`, that is a scratch directory."""
    folder, asked = folder_at(path), overrides.current()
    if asked is None or Path(asked.scratch) in Path(folder.location).parents:
        return folder
    if not folder.remote and str(folder.location) not in _replaced:
        with suppress(OSError):
            os.makedirs(folder.location, exist_ok=True)  # the script may write files of its own there
        with open(Path(asked.scratch, overrides.RUNS), "a") as file:
            print(json.dumps(os.path.realpath(folder.location)), file=file)
    return LocalFolder(_replaced.setdefault(str(folder.location), Path(asked.scratch, str(len(_replaced)))))


def to_read(path: PathLike) -> Folder:
    """The folder to read a run from.

    Under `verify`, the script's own runs are in the scratch directory. Any other, such as a pretrained one, is read
    where it is.
    """
    folder = folder_at(path)
    text = str(folder.location)
    for original, replacement in _replaced.items():
        if text == original or text.startswith(f"{original}/checkpoints/"):
            return LocalFolder(Path(f"{replacement}{text[len(original) :]}"))
    return folder
