"""The checkpoints of one run: which there are, committing one, and pruning."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint import verified_read
from dist_repro.checkpoint.manifest import Damaged, Manifest
from dist_repro.errors import ReproError
from dist_repro.storage import locks
from dist_repro.storage.folders import Folder

_CHECKPOINT = re.compile(r"step-([0-9]{12})|(tagged|extra)-step-([0-9]{12})-([0-9]+)")
_SET_ASIDE = re.compile(r"(damaged|superseded)-step-[0-9]{12}-[0-9]+")
_EMPTY_TENSOR_FILE = 16
#: In an object store, marks a folder that is being written or removed. Without a manifest it is no checkpoint.
UNFINISHED = ".unfinished"

#: A step has one main checkpoint. Beside it there may be tagged ones that it has replaced, and extra ones: saves that
#: can be read, but that training does not go on from.
MAIN, TAGGED, EXTRA = "", "tagged", "extra"


class Saved(NamedTuple):
    """One checkpoint's place in a store."""

    step: int
    kind: str = MAIN
    number: int = 0

    @property
    def name(self) -> str:
        name = f"step-{self.step:012d}"
        return name if self.kind == MAIN else f"{self.kind}-{name}-{self.number}"


def is_ours(name: str) -> bool:
    return name in (manifests.NAME, UNFINISHED) or bool(manifests.DATA_FILE.fullmatch(name))


def _same_arrays(left: Manifest, right: Manifest) -> bool:
    """Whether two checkpoints have the same arrays or, if they have none, the same values."""
    if (left.tensor_file, left.shard_files) != (right.tensor_file, right.shard_files):
        return False
    return left.tensor_file.size > _EMPTY_TENSOR_FILE or bool(left.shard_files) or left.state_file == right.state_file


def _last_finite(found: dict[Saved, Manifest]) -> tuple[Saved, Manifest] | None:
    """Some models always hold a few values that are not finite. So this is the newest among those with the fewest."""
    usable = [(saved, manifest) for saved, manifest in found.items() if not manifest.doubt]
    return min(reversed(usable), key=lambda pair: pair[1].non_finite, default=None)


class Store(abc.ABC):
    """A run's checkpoints. One rank commits and prunes, and the others only write their files into a staging folder."""

    def __init__(self, home: Folder) -> None:
        self.home = home
        self.path = home.location
        self.root = home / "checkpoints"
        self._lease: locks.Lease | None = None
        #: The manifests that pruning has read, and need not read again.
        self._known: dict[Saved, Manifest] = {}

    def folder(self, saved: Saved) -> Folder:
        return self.root / saved.name

    def is_listed_by(self, rank: int) -> bool:
        """Whether a rank reads and tidies the listing. Each host may have its own, but not in an object store."""
        return rank == 0 or not self.home.remote

    def claim(self) -> None:
        """Make the directory if need be, and keep other jobs out for as long as this object lives."""
        try:
            self._create(self.home)
            self._lease = locks.acquire(self.home)
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> ReproError:
        return ReproError(f"Cannot write in the run directory {self.path} ({error}). Choose a writable directory.")

    def release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.leave()

    def _confirm_lease(self) -> None:
        if self._lease is not None:
            self._lease.confirm()

    # Listing

    def _matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        try:
            return [match for match in map(pattern.fullmatch, self.root.names()) if match]
        except OSError as error:
            raise ReproError(f"Cannot list {self.root.location} ({error}). Make it readable and try again.") from error

    def listing(self) -> list[Saved]:
        """The committed checkpoints of all kinds, by step."""
        matches = self._matches(_CHECKPOINT)
        return sorted(Saved(int(one[1])) if one[1] else Saved(int(one[3]), one[2], int(one[4])) for one in matches)

    def steps(self) -> list[int]:
        """The steps that have a main checkpoint, oldest first."""
        return [saved.step for saved in self.listing() if saved.kind == MAIN]

    def set_aside_names(self) -> list[str]:
        return [match[0] for match in self._matches(_SET_ASIDE)]

    def manifest(self, saved: Saved) -> Manifest | None:
        """None if it is damaged or missing."""
        with suppress(Damaged):
            return verified_read.manifest(self.folder(saved), saved.step)
        return None

    def unused(self, step: int, kind: str) -> Saved:
        """The place for a step's next tagged or extra checkpoint."""
        numbers = [saved.number for saved in self.listing() if (saved.step, saved.kind) == (step, kind)]
        return Saved(step, kind, max(numbers, default=0) + 1)

    # Committing

    def begin(self, saved: Saved) -> str:
        """Clear what dead saves have left, and return the name of the folder to write a checkpoint's data files in."""
        self._confirm_lease()
        self._clear_leftovers()
        return self._stage(saved)

    def commit(self, staging: str, saved: Saved, manifest: Manifest) -> None:
        """Write the manifest, and so make the staged files the checkpoint at that place, instead of any other."""
        self._confirm_lease()
        self._settle_tags(saved, manifest)
        self._known.pop(saved, None)
        (self.root / staging).write(manifests.NAME, lambda: [manifest.serialize()])
        self._publish(staging, saved, manifest)
        target, needed = self.folder(saved), {manifests.NAME, *(record.name for record in manifest.files)}
        with suppress(OSError):  # it is committed, whatever happens now
            for name in filter(is_ours, set(target.names()) - needed):
                target.remove(name)

    def _settle_tags(self, saved: Saved, new: Manifest) -> None:
        """Keep the tags of the checkpoint that a save replaces.

        If the weights are the same, the new checkpoint gets the tags. Otherwise the old one is kept as a tagged copy.
        """
        old = self.manifest(saved)
        if old is None or not (tags := set(old.tags) - set(new.tags)):
            return
        if _same_arrays(old, new):
            new.tags = sorted({*new.tags, *tags})
        else:
            self._copy(saved, self.unused(saved.step, TAGGED), dataclasses.replace(old, tags=sorted(tags)))

    def _copy(self, source: Saved, target: Saved, manifest: Manifest) -> None:
        staging = self._stage(target)
        for record in manifest.files:
            self._copy_file(source, record.name, staging)
        self.commit(staging, target, manifest)

    def keep_as_extra(self, saved: Saved) -> None:
        manifest = verified_read.manifest(self.folder(saved), saved.step)
        self._copy(
            saved, self.unused(saved.step, EXTRA), dataclasses.replace(manifest, tags=[], doubt=manifests.SWAPPED)
        )

    def promote(self, saved: Saved) -> None:
        """Let training go on from a checkpoint that was in doubt. An extra one is copied, so its path stays good."""
        self._confirm_lease()
        manifest = verified_read.manifest(self.folder(saved), saved.step)
        manifest.doubt = None
        if saved.kind == MAIN:
            self._known.pop(saved, None)
            self.folder(saved).write(manifests.NAME, lambda: [manifest.serialize()])
        else:
            self._copy(saved, Saved(saved.step), dataclasses.replace(manifest, tags=[]))

    # Removing

    def _manifests(self, newest: int) -> dict[Saved, Manifest]:
        """The checkpoints up to a step whose manifests can be read."""
        listed = [saved for saved in self.listing() if saved.step <= newest and saved.kind != TAGGED]
        for saved in listed:
            with suppress(ReproError):
                if saved not in self._known and (manifest := self.manifest(saved)):
                    self._known[saved] = manifest
        return {saved: self._known[saved] for saved in listed if saved in self._known}

    def last_finite(self, newest: int) -> tuple[Saved, Manifest] | None:
        """Up to a step, the newest checkpoint to go on from whose weights had not yet turned NaN or infinite."""
        return _last_finite(self._manifests(newest))

    def prune(self, keep: int, newest: int) -> None:
        """Of the checkpoints up to step `newest`, remove all but the last `keep`, and likewise of those in doubt.

        One that is tagged, is unreadable or holds a user's files stays, and so does the last finite one.
        """
        found = self._manifests(newest)
        finite, _ = _last_finite(found) or (None, None)
        sound = [saved for saved, manifest in found.items() if not manifest.doubt]
        in_doubt = [saved for saved, manifest in found.items() if manifest.doubt]
        outdated = [saved for saved in in_doubt if len(sound) >= keep and saved.step < sound[-keep].step]
        for saved in sorted({*sound[:-keep], *in_doubt[:-keep], *outdated}):
            if saved != finite and not found[saved].tags:
                self._discard(saved)

    def remove_replaced(self, new: Saved, tags: Collection[str]) -> None:
        """Remove the step's earlier extra checkpoints that a save with these tags takes the place of."""
        for saved in self.listing():
            if (saved.step, saved.kind) == (new.step, EXTRA) and saved != new and (old := self.manifest(saved)):
                replaced = set(old.tags) <= set(tags) if old.tags else not tags
                if replaced:
                    self._discard(saved)

    def _discard(self, saved: Saved) -> None:
        if all(map(is_ours, self.folder(saved).names())):
            self._known.pop(saved, None)
            self._remove(saved)

    def set_aside(self, saved: Saved, why: str) -> None:
        """Rename a checkpoint out of the way."""
        self._confirm_lease()
        taken = self.set_aside_names()
        names = (f"{why}-{Saved(saved.step).name}-{number}" for number in itertools.count(1))
        self._known.pop(saved, None)
        self._rename(saved, next(name for name in names if name not in taken))

    # What each kind of store provides

    @abc.abstractmethod
    def abandon(self, staging: str) -> None:
        """Give up a save. It never fails: the next save clears what is left."""

    @abc.abstractmethod
    def _create(self, folder: Folder) -> None: ...

    @abc.abstractmethod
    def _clear_leftovers(self) -> None: ...

    @abc.abstractmethod
    def _stage(self, saved: Saved) -> str: ...

    @abc.abstractmethod
    def _copy_file(self, source: Saved, name: str, staging: str) -> None: ...

    @abc.abstractmethod
    def _publish(self, staging: str, saved: Saved, manifest: Manifest) -> None: ...

    @abc.abstractmethod
    def _remove(self, saved: Saved) -> None: ...

    @abc.abstractmethod
    def _rename(self, saved: Saved, name: str) -> None: ...
