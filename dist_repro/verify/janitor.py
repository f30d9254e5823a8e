"""Ends a command's processes and removes its private files, also after `verify` itself has been killed."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dist_repro.verify import processes


def remove(folder: Path) -> None:
    """The script may have made folders that cannot be written to, and an overlay makes one that cannot be read."""
    subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True, check=False)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def removing(folders: Sequence[Path], tag: str) -> Iterator[None]:
    """Remove the folders on exit. If this process dies first, one that waits for its pipe to close does that."""
    command = ["sh", "-c", 'read _; exec "$@"', "sh", sys.executable, "-B", "-m", __name__, tag, *map(str, folders)]
    silent = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True) as heir:
        try:
            yield
        finally:
            for folder in folders:
                remove(folder)
            heir.kill()


if __name__ == "__main__":
    processes.kill_all(sys.argv[1])
    for name in sys.argv[2:]:
        remove(Path(name))
