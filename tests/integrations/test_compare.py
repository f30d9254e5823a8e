"""`scripts/compare`, whose table in the README must be what it prints."""

import sys

from tests.harness.processes import ROOT, Process


def columns(text):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:2] == "| "]
    first = next(index for index, row in enumerate(rows) if "dist_repro" in row)
    last = next(index for index, row in enumerate(rows) if row[0] == "Lines added")
    return {column[0]: column[1:] for column in zip(*rows[first : last + 1])}


def test_the_readme_has_what_it_prints():
    printed = columns(Process([sys.executable, "-m", "benchmarks.compare", "--only", "plain", "ours"]).finish())
    published = columns((ROOT / "README.md").read_text())
    assert printed == {name: published[name] for name in ("", "PyTorch", "dist_repro")}
