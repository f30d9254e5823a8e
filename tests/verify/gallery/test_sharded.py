"""`verify` on a sharded model with virtual ranks."""

from tests.harness.processes import ROOT


def test_the_example_is_exact_on_another_number_of_processes(preloaded, tmp_path):
    options = "--ranks=3:2", "--steps=4", "--kill-at=2", "--", "python", ROOT / "examples" / "sharded.py", "run"
    report = preloaded.report(tmp_path, "verify", *options)
    assert (report["verdict"], len(report["checks"]), report["notes"]) == ("exact", 4, []), report
