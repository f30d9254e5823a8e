"""The trainers' modules are imported only on newer Pythons, whose syntax the oldest may lack."""

from tests.harness.processes import ROOT


def test_this_python_can_compile_every_module():
    compiled = [compile(path.read_bytes(), path, "exec") for path in ROOT.glob("dist_repro/**/*.py")]
    assert any(code.co_filename.endswith("trainer_state.py") for code in compiled)
