"""`verify` on Keras 2. It has a file of its own, since a pool of idle Horovod ranks would take the processor."""

from tests.harness.cli import verify
from tests.harness.processes import ROOT, mpirun


def test_the_example_that_reads_records_on_3_ranks(tmp_path):
    report = verify("--steps=6", "--kill-at=4", "--", *mpirun(3), ROOT / "examples" / "horovod_records.py", tmp_path)
    assert report["verdict"] == "exact"
