"""Importing dist_repro beside importing NumPy, each in a new interpreter. Our names are imported on first use."""

import os
import subprocess
import sys
from functools import partial

from benchmarks.timing import alternate, report

PROGRAMS = ["import dist_repro", "from dist_repro import init, worker_init", "from dist_repro import *"]


def main():
    compiled = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = partial(subprocess.run, check=True, env=compiled)
    contenders = {code: partial(start, [sys.executable, "-c", code]) for code in ["import numpy", *PROGRAMS]}
    seconds = alternate(contenders, rounds=30)
    for code in PROGRAMS:
        report(f"{code} / import numpy", seconds[code], seconds["import numpy"])


if __name__ == "__main__":
    main()
