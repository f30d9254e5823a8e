"""The checkpoint directories of one run on disk: atomic writes, verified reads and pruning."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Union

import xxhash

from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.blobs import checksum
from dist_repro.checkpoint.manifest import Damaged, Manifest
from dist_repro.cluster.transport import Data
from dist_repro.errors import ReproError

PathLike = Union[str, "os.PathLike[str]"]

_STEP = re.compile(r"step-([0-9]{12})")
_SET_ASIDE = re.compile(r"(damaged|superseded)-step-[0-9]{12}-[0-9]+")
_LEFTOVER = re.compile(r"\.(writing|removing)-[0-9a-f]{16}")


def resolve(path: PathLike) -> Path:
    """An absolute path, so that a later chdir does not move the run."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ReproError(f"{path!r} is not a path. Pass a directory as a str or a Path.")
    if re.match(r"\w\w+://", text):
        raise ReproError(f"{text} is a URL. Pass a directory on a local or mounted file system.")
    return Path(os.path.expanduser(text)).absolute()


def _read(path: Path) -> bytes:
    # Other errors, such as a lack of permission, say nothing about the checkpoint and must not disown it.
    try:
        return path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise Damaged(f"{path} is missing") from None
    except OSError as error:
        raise ReproError(f"Cannot read {path} ({error}). Make it readable and try again.") from error


def read_manifest(folder: Path) -> Manifest:
    path = folder / manifests.NAME
    return manifests.parse(_read(path), str(path))


def read_files(folder: Path) -> tuple[Manifest, bytes, bytes]:
    """A checkpoint's manifest, state and tensors, each checked against its checksum."""
    manifest = read_manifest(folder)

    def verified(role: str) -> bytes:
        record = manifest.files[role]
        path = folder / record["name"]
        data = _read(path)
        if len(data) != record["size"]:
            raise Damaged(f"{path} has {len(data)} bytes instead of {record['size']}")
        if checksum(data) != record["checksum"]:
            raise Damaged(f"{path} does not match its checksum")
        return data

    return manifest, verified("state"), verified("tensors")


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write_file(path: Path, pieces: Iterable[Data]) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
        return {"size": file.tell(), "checksum": digest.hexdigest()}


def _write_data(folder: Path, stem: str, suffix: str, pieces: Iterable[Data]) -> dict[str, Any]:
    """Named by its checksum, so that it can wait beside the file it replaces until the manifest switches."""
    record = _write_file(folder / stem, pieces)
    name = f"{stem}-{record['checksum'][:16]}{suffix}"
    os.rename(folder / stem, folder / name)
    return {"name": name, **record}


class Store:
    def __init__(self, path: PathLike) -> None:
        self.path = resolve(path)
        self._root = self.path / "checkpoints"

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:012d}"

    def create(self) -> None:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ReproError(
                f"Cannot make the run directory {self.path} ({error}). Choose a writable directory."
            ) from error

    def _matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        try:
            names = os.listdir(self._root)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [match for match in map(pattern.fullmatch, sorted(names)) if match]

    def steps(self) -> list[int]:
        """The committed checkpoints, oldest first."""
        return [int(match[1]) for match in self._matches(_STEP)]

    def set_aside_names(self) -> list[str]:
        return [match[0] for match in self._matches(_SET_ASIDE)]

    def tags(self, step: int) -> list[str] | None:
        """None if the manifest is damaged or missing."""
        with suppress(Damaged):
            return read_manifest(self.folder(step)).tags
        return None

    def write(self, manifest: Manifest, state: bytes, tensors: Iterable[Data]) -> None:
        """Commit by one rename: of the directory or, if the step has one already, of its manifest."""
        self.create()
        for leftover in self._matches(_LEFTOVER):
            shutil.rmtree(self._root / leftover[0], ignore_errors=True)
        target = self.folder(manifest.step)
        manifest.tags = sorted({*manifest.tags, *(self.tags(manifest.step) or ())})
        staging = self._scratch("writing")
        try:
            staging.mkdir()
            manifest.files = {
                "state": _write_data(staging, "state", ".json", [state]),
                "tensors": _write_data(staging, "tensors", ".safetensors", tensors),
            }
            _write_file(staging / manifests.NAME, [manifest.serialize()])
            if target.exists():
                self._replace(staging, target, [record["name"] for record in manifest.files.values()])
            else:
                _sync_folder(staging)
                os.rename(staging, target)
                _sync_folder(self._root)
        except OSError as error:
            raise ReproError(
                f"Cannot write {target} ({error}). Earlier checkpoints are unharmed. Free some space or "
                "fix the permissions, then save or resume again."
            ) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    @staticmethod
    def _replace(staging: Path, target: Path, names: list[str]) -> None:
        for name in names:
            os.replace(staging / name, target / name)
        _sync_folder(target)
        os.replace(staging / manifests.NAME, target / manifests.NAME)
        _sync_folder(target)
        for name in os.listdir(target):
            if manifests.DATA_FILE.fullmatch(name) and name not in names:
                os.unlink(target / name)

    def prune(self, keep: int) -> None:
        """Remove all but the newest, sparing any that is tagged, unreadable or holds a user's files."""
        for step in self.steps()[:-keep]:
            folder = self.folder(step)
            with suppress(ReproError):
                if self.tags(step) == [] and all(
                    name == manifests.NAME or manifests.DATA_FILE.fullmatch(name) for name in os.listdir(folder)
                ):
                    doomed = self._scratch("removing")
                    os.rename(folder, doomed)  # so that a kill never leaves half a checkpoint in view
                    shutil.rmtree(doomed, ignore_errors=True)

    def set_aside(self, step: int, why: str) -> None:
        """Rename a checkpoint out of the way. Ranks that share a file system may race to do it."""
        folder = self.folder(step)
        targets = (self._root / f"{why}-{folder.name}-{number}" for number in itertools.count(1))
        with suppress(FileNotFoundError):
            os.rename(folder, next(target for target in targets if not target.exists()))

    def _scratch(self, purpose: str) -> Path:
        return self._root / f".{purpose}-{os.urandom(8).hex()}"
