"""Turns a user's command into one that starts a given number of ranks."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence

from dist_repro.errors import ReproError

_LAUNCHING_MODULES = re.compile(r"torch\.distributed\.(run|launch)|accelerate\..*|deepspeed.*|horovod\.runner.*")


def _is_plain_python(command: Sequence[str]) -> bool:
    if not re.fullmatch(r"python[0-9.]*t?(\.exe)?", os.path.basename(command[0])):
        return False
    return not any(flag == "-m" and _LAUNCHING_MODULES.fullmatch(name) for flag, name in zip(command, command[1:]))


def with_ranks(command: Sequence[str], ranks: int | None) -> list[str]:
    command = list(command)
    if command[0].endswith(".py") and shutil.which(command[0]) is None:
        command.insert(0, sys.executable)
    if shutil.which(command[0]) is None:
        raise ReproError(f"There is no program {command[0]!r}. Pass a command such as `-- python train.py`.")
    if ranks is None:
        return command
    inner = command
    if os.path.basename(command[0]) == "dist-repro" and command[1:2] == ["run"]:
        inner = command[3:] if command[2:3] == ["--"] else command[2:]
    if not inner or not _is_plain_python(inner):
        raise ReproError(
            "--ranks starts a plain `python train.py` under torchrun. Leave it out for a command with a launcher of "
            "its own, which runs as given."
        )
    # After `--`, torchrun does not take the script's options for abbreviations of its own.
    options = ["--standalone", f"--nproc-per-node={ranks}", "--monitor-interval=0.1", "--no-python", "--"]
    return [*command[: -len(inner)], inner[0], "-m", "torch.distributed.run", *options, *inner]
