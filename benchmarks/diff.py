"""`dist-repro diff` on long traces that part at their last step: its time, its memory, and the traces' size."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dist_repro.trace import lines

RANKS = 3


def write(home, steps):
    """Lines as a DDP job writes them when it logs its loss."""
    choose = random.Random(0)
    for rank in range(RANKS):
        folder = home / lines.FOLDER / lines.rank_folder(rank)
        folder.mkdir(parents=True)
        with open(folder / f"{lines.segment(1, 0)}.steps", "wb") as file:
            file.write(lines.seal({"version": lines.VERSION, "seed": "0", "ranks": RANKS, "start": 0}))
            file.writelines(lines.step_line(step, record(choose)) for step in range(steps - 1))


def record(choose):
    text = choose.randbytes(28).hex()
    generators = {"torch": text[:8], "numpy": text[8:16], "python": text[16:24]}
    return {
        "batch": {"": text[24:40]},
        "generators": generators,
        "gradients": {"": text[40:]},
        "logged": {"loss": choose.random()},
    }


def timed(*arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "dist_repro", "diff", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 1
    return f"{time.perf_counter() - start:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def main():
    for steps in (1000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            a, b = Path(folder, "a"), Path(folder, "b")
            write(a, steps)
            shutil.copytree(a, b)
            for seed, home in enumerate((a, b)):
                for path in home.rglob("*.steps"):
                    with open(path, "ab") as file:
                        file.write(lines.step_line(steps - 1, record(random.Random(seed))))
            size = path.stat().st_size / steps
            with_page = timed(a, b, "--html", Path(folder, "page.html"))
            print(f"{steps:,} steps on {RANKS} ranks, {size:.0f} bytes each: {timed(a, b)}; with --html {with_page}")


if __name__ == "__main__":
    main()
