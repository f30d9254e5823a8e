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
    if expected != "exact" and contender in ADVICE:
        assert "ReproCallback() to Lightning's callbacks" in report["first_difference"]["explanation"]


#: The changes that the advice asks for.
ADVICE = {
    "lightning": [
        ("pl.seed_everything(job.SEED, workers=True)", "import dist_repro.integrations.lightning; dist_repro.init(0)"),
        ("callbacks=[", "callbacks=[dist_repro.integrations.lightning.ReproCallback(), "),
    ],
    "hf_trainer": [
        ("save_every):", "save_every):\n    import dist_repro.integrations.transformers as ours, dist_repro; INIT"),
        ("INIT", "dist_repro.init(0)"),
        ("transformers.Trainer(", "ours.reproducible(transformers.Trainer)("),
    ],
}


@pytest.mark.parametrize(("contender", "every"), [("lightning", 18), ("hf_trainer", 7)])
def test_the_advice_for_a_trainer_leads_to_exact(preloaded, tmp_path, contender, every):
    source = (ROOT / "benchmarks/compare/contenders" / f"{contender}.py").read_text()
    source += f"\nimport pathlib, sys\ntrain(pathlib.Path(sys.argv[1]), 0, {every})\n"
    options = f"--kill-at={every + 3}", "--steps=24", "--ranks=1"
    report = preloaded.verify(edited(tmp_path, source, *ADVICE[contender]), *options, arguments=["{dir}"])
    assert report["verdict"] == "exact", report
