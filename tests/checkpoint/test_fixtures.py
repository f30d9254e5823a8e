"""What each format version stored inside a user's or a trainer's checkpoint opens. Never write a fixture again."""

import json
from pathlib import Path

import pytest

from tests.harness.numpy_job import new_run, train

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.mark.usefixtures("any_environment")
def test_an_embedded_checkpoint_of_version_2_resumes():
    """It is `run.state_dict()` after 2 steps. tests/integrations/test_release.py opens the trainers' of version 1."""
    run, state = new_run(None)
    run.load_state_dict(json.loads((FIXTURES / "embedded-2.json").read_text()))
    assert run.steps_done == 2 and state["counters"] == {"seen": 2}
    assert train(run, state, 5) == train(*new_run(None), 5)
