"""The checkpoints of one run: which there are, committing one, and pruning."""

from __future__ import annotations

import abc
import itertools
import re
from contextlib import suppress

from dist_repro.checkpoint.format import manifest as manifests
from dist_repro.checkpoint.format import verified_read
from dist_repro.checkpoint.format.manifest import Damaged, Manifest
from dist_repro.errors import ReproError
from dist_repro.storage import locks
from dist_repro.storage.folders import Folder

_STEP = re.compile(r"step-([0-9]{12})")
_SET_ASIDE = re.compile(r"(damaged|superseded)-step-[0-9]{12}-[0-9]+")
_TAGGED = re.compile(r"tagged-step-([0-9]{12})-([0-9]+)")
_EMPTY_TENSOR_FILE = 16
#: In an object store, marks a folder that is being written or removed. Without a manifest it is no checkpoint.
UNFINISHED = ".unfinished"


def is_ours(name: str) -> bool:
    return name in (manifests.NAME, UNFINISHED) or bool(manifests.DATA_FILE.fullmatch(name))


def step_name(step: int) -> str:
    return f"step-{step:012d}"


class Store(abc.ABC):
    """A run's checkpoints. One rank commits and prunes, and the others only write their files into a staging folder."""

    def __init__(self, home: Folder) -> None:
        self.home = home
        self.path = home.location
        self.root = home / "checkpoints"
        self._lock = locks.Lock()
        #: The steps that pruning has found to be tagged, and need not read again.
        self._tagged: set[int] = set()

    def folder(self, step: int) -> Folder:
        return self.root / step_name(step)

    def claim(self) -> None:
        """Make the directory if need be, and keep other jobs out for as long as this object lives."""
        try:
            self._create(self.home)
            self._lock = locks.acquire(self.home)
        except OSError as error:
            raise ReproError(
                f"Cannot write in the run directory {self.path} ({error}). Choose a writable directory."
            ) from error

    def release(self) -> None:
        lock, self._lock = self._lock, locks.Lock()
        lock.leave()

    def _matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        try:
            return [match for match in map(pattern.fullmatch, self.root.names()) if match]
        except OSError as error:
            raise ReproError(f"Cannot list {self.root.location} ({error}). Make it readable and try again.") from error

    def steps(self) -> list[int]:
        """The committed checkpoints, oldest first."""
        return [int(match[1]) for match in self._matches(_STEP)]

    def set_aside_names(self) -> list[str]:
        return [match[0] for match in self._matches(_SET_ASIDE)]

    def tags(self, step: int) -> list[str] | None:
        """A checkpoint's tags. None if its manifest is damaged or missing."""
        with suppress(Damaged):
            return verified_read.manifest(self.folder(step)).tags
        return None

    def begin(self, step: int) -> str:
        """Clear what dead saves have left, and return the name of the folder to write a step's data files in."""
        self._lock.confirm()
        return self._stage(step)

    def commit(self, staging: str, manifest: Manifest) -> None:
        """Write the manifest, and so make the staged files the step's checkpoint, in place of any other."""
        self._lock.confirm()
        self._settle_tags(manifest)
        self._tagged.discard(manifest.step)
        (self.root / staging).write(manifests.NAME, lambda: [manifest.serialize()])
        self._publish(staging, manifest)
        target, needed = self.folder(manifest.step), {manifests.NAME, *(record.name for record in manifest.files)}
        with suppress(OSError):  # it is committed, whatever happens now
            for name in filter(is_ours, set(target.names()) - needed):
                target.remove(name)

    def _settle_tags(self, new: Manifest) -> None:
        """Keep the tags of the checkpoint that a save replaces.

        If the weights are the same, the new checkpoint gets the tags. Otherwise the old one is kept as a tagged copy.
        """
        try:
            old = verified_read.manifest(self.folder(new.step))
        except Damaged:
            return
        if not (tags := set(old.tags) - set(new.tags)):
            return
        has_arrays = new.tensor_file.size > _EMPTY_TENSOR_FILE or new.shard_files
        if (old.tensor_file, old.shard_files) == (new.tensor_file, new.shard_files) and (
            has_arrays or old.state_file == new.state_file
        ):
            new.tags = sorted({*new.tags, *tags})
        else:
            old.tags = sorted(tags)
            number = max((n for step, n in self._tagged_copies() if step == new.step), default=0) + 1
            self._copy(old, f"tagged-{step_name(new.step)}-{number}")

    def _tagged_copies(self) -> list[tuple[int, int]]:
        return sorted((int(match[1]), int(match[2])) for match in self._matches(_TAGGED))

    def tagged_copies(self) -> list[tuple[int, Folder]]:
        """The tagged checkpoints that a later save of the same step has replaced, oldest first, each with its step."""
        return [(step, self.root / f"tagged-{step_name(step)}-{number}") for step, number in self._tagged_copies()]

    def prune(self, keep: int, newest: int) -> None:
        """Remove all but the last `keep` checkpoints up to step `newest`.

        One that is tagged, is unreadable or holds a user's files stays.
        """
        for step in [step for step in self.steps() if step <= newest][:-keep]:
            if step in self._tagged:
                continue
            with suppress(ReproError):
                if tags := self.tags(step):
                    self._tagged.add(step)
                elif tags == [] and all(map(is_ours, self.folder(step).names())):
                    self._remove(step)

    def set_aside(self, step: int, why: str) -> None:
        """Rename a checkpoint out of the way."""
        taken = self.set_aside_names()
        names = (f"{why}-{step_name(step)}-{number}" for number in itertools.count(1))
        self._rename(step, next(name for name in names if name not in taken))

    @abc.abstractmethod
    def abandon(self, staging: str) -> None:
        """Give up a save. It never fails: the next save clears what is left."""

    @abc.abstractmethod
    def _create(self, folder: Folder) -> None: ...

    @abc.abstractmethod
    def _stage(self, step: int) -> str: ...

    @abc.abstractmethod
    def _publish(self, staging: str, manifest: Manifest) -> None: ...

    @abc.abstractmethod
    def _remove(self, step: int) -> None: ...

    @abc.abstractmethod
    def _rename(self, step: int, name: str) -> None: ...

    @abc.abstractmethod
    def _copy(self, manifest: Manifest, name: str) -> None:
        """Make a second checkpoint of a step's files, with this manifest."""
