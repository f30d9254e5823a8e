"""`verify` on the stock scripts of `scripts/compare`, whose verdicts stand in the README."""

import pytest

from tests.harness.cli import edited
from tests.harness.processes import ROOT

SCRIPT = """
import importlib, pathlib, sys

contender = importlib.import_module(f"benchmarks.compare.contenders.{sys.argv[1]}")
contender.train(pathlib.Path(sys.argv[2]), 0, int(sys.argv[3]))
"""
COLUMNS = {"plain": 2, "lightning": 4, "hf_trainer": 6}
#: For each row of the README's table, the steps between saves.
ROWS = {"Resume at an epoch's end": 18, "Resume in mid-epoch": 7}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("contender", COLUMNS)
def test_the_verdict_agrees_with_the_comparison(preloaded, tmp_path, contender, row):
    line = next(line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith(f"| {row} |"))
    expected = {"exact": "exact", "differs": "not exact"}[line.split("|")[COLUMNS[contender]].strip()]
    options = f"--kill-at={ROWS[row] + 3}", "--steps=24", "--ranks=1"
    report = preloaded.verify(edited(tmp_path, SCRIPT), *options, arguments=[contender, "{dir}", ROWS[row]])
    assert report["verdict"] == expected, report
