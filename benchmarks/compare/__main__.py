"""Train the same digits job with each tool, break it in each way, and print a Markdown table of what stayed exact."""

import argparse
import sys
import tempfile

from benchmarks.compare import launching
from benchmarks.compare.contenders import CONTENDERS


def main():
    parser = argparse.ArgumentParser("scripts/compare", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="the columns to fill")
    contenders = parser.parse_args().only
    launching.preload(contenders)
    from benchmarks.compare.checks import ROWS, Checks  # after --help, because it imports torch

    table = {row: [] for row in ROWS}
    with tempfile.TemporaryDirectory() as scratch:
        for contender in contenders:
            checks = Checks(contender, scratch)
            for row, check in ROWS.items():
                table[row].append(check(checks))
                print(f"{contender}: {row}: {table[row][-1]}", file=sys.stderr, flush=True)
    print("| |", " | ".join(map(CONTENDERS.get, contenders)), "|")
    print("|---" * (len(contenders) + 1) + "|")
    for row, cells in table.items():
        print("|", " | ".join([row, *cells]), "|")


if __name__ == "__main__":
    main()
