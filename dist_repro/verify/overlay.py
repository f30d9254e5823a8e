"""Gives a command mounts of its own, in which every file system is covered by an overlay that takes all writes."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import re
import signal
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dist_repro.verify.inside.shadow import SYSTEM, is_in
from dist_repro.verify.plan import View

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _MOVE, _RECURSIVE, _UNBINDABLE, _SLAVE = 0x1000, 0x2000, 0x4000, 0x20000, 0x80000
#: Seconds after which mounting is given up. A file server may have gone away.
_PATIENCE = 20
#: In the private folder: the overlays' files, and which folders are covered and which are not.
LAYERS, OUTCOME = "layers", "mounted.json"


def upper_layer(private: str, folder: str) -> Path:
    """Where the writes to a covered folder go."""
    return Path(private, LAYERS, hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])


def _mount_points() -> dict[str, bool]:
    """Each with whether it can be written to, outer ones first."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split()
        path = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4]))
        found[path] = b"rw" in fields[5].split(b",") and fields[fields.index(b"-") + 1] != b"autofs"
    return dict(sorted(found.items()))


class Mounter:
    """`enter` runs in the command's process, between fork and exec."""

    def __init__(self, view: View, wanted: Sequence[str]) -> None:
        """`wanted` are folders that the command is likely to write in."""
        self._view, self._wanted, self._root = view, wanted, os.path.join(view.private, "root")
        self._library = ctypes.CDLL(None, use_errno=True)
        self._as_user = False
        self._covered: list[str] = []
        self._uncovered: list[str] = []

    def _check(self, result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _mount(self, source: str, target: str, flags: int = 0, kind: str = "", options: str = "") -> None:
        words = map(os.fsencode, (source, target, kind))
        self._check(self._library.mount(*words, ctypes.c_ulong(flags), options.encode() or None))

    def _unshare(self) -> None:
        """Without privileges, that takes a user namespace. The user keeps their own ids in it."""
        user, group = os.geteuid(), os.getegid()
        self._as_user = bool(self._library.unshare(_NEW_MOUNTS))
        if self._as_user:
            self._check(self._library.unshare(_NEW_USERS | _NEW_MOUNTS))
            for name, text in ("uid_map", f"{user} {user} 1"), ("setgroups", "deny"), ("gid_map", f"{group} {group} 1"):
                Path("/proc/self", name).write_text(text)
        self._mount("none", "/", _RECURSIVE | _SLAVE)  # or the host would see what follows

    def _overlay(self, folder: str) -> None:
        upper = upper_layer(self._view.private, folder)
        work = upper.with_suffix(f".{os.urandom(4).hex()}")
        work.mkdir(parents=True)
        # In a user namespace, the kernel cannot copy up a folder that is another user's, so we make those on the way.
        inner = [Path(one) for one in self._wanted if self._as_user and is_in(one, folder) and os.path.isdir(one)]
        on_the_way = {above for one in inner for above in (one, *one.parents) if is_in(str(above), folder)}
        for original in sorted({Path(folder), *on_the_way}):
            with suppress(FileExistsError, FileNotFoundError, NotADirectoryError):
                (copy := upper / original.relative_to(folder)).mkdir()
                copy.chmod(stat.S_IMODE(original.stat().st_mode) | stat.S_IRWXU)
        descriptors = [os.open(path, os.O_PATH) for path in (folder, upper, work)]  # paths may hold commas
        try:
            options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(
                *descriptors
            )
            options += ",userxattr" if self._as_user else ",redirect_dir=on"
            self._mount("overlay", self._root + folder, kind="overlay", options=options)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _cover(self, folder: str, mounts: Sequence[str]) -> None:
        try:
            self._overlay(folder)
            self._covered.append(folder)
        except OSError:
            if os.access(folder, os.W_OK):
                self._uncovered.append(folder)
            # A user namespace may not cover a folder that has mounts in it, but may cover its other folders.
            if any(is_in(mount, folder) for mount in mounts if mount != folder):
                with suppress(OSError):
                    for entry in list(os.scandir(folder)):
                        if entry.is_dir(follow_symlinks=False) and entry.path not in (*mounts, *SYSTEM):
                            self._cover(entry.path, mounts)

    def enter(self) -> None:
        signal.alarm(_PATIENCE)
        self._unshare()
        mounts, root, view = _mount_points(), self._root, self._view
        os.makedirs(root, exist_ok=True)
        self._mount("/", root, _BIND | _RECURSIVE)
        self._mount("none", root, _UNBINDABLE)
        for mount, writable in mounts.items():
            if any(is_in(mount, folder) and mount != folder for folder in SYSTEM) or not os.path.exists(mount):
                continue
            if mount != "/":  # an overlay may have hidden it
                self._mount(mount, root + mount, _BIND | _RECURSIVE)
            if writable and mount not in SYSTEM:
                self._cover(mount, list(mounts))
        for folder in filter(os.path.isdir, SYSTEM):
            if folder not in mounts:
                self._mount(folder, root + folder, _BIND | _RECURSIVE)
        Path(view.private, OUTCOME).write_text(json.dumps([self._covered, self._uncovered, self._as_user]))
        self._mount(view.scratch, root + view.scratch, _BIND | _RECURSIVE)
        self._mount("tmpfs", root + view.private, kind="tmpfs")  # which also tells a process that it is inside
        os.chdir(root)
        self._mount(".", "/", _MOVE)
        os.chroot(".")
        os.chdir(view.working_directory)
        signal.alarm(0)
