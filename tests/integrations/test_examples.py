"""The longer examples, on 3 ranks: a run that has lost its last checkpoints ends on the same weights."""

import importlib
import shutil

import pytest

import dist_repro

EXAMPLES = {
    "gpt": (["--iterations=20", "--layers=1"], [], "checkpoints/step-*20"),
    "classifier": (["--epochs=3", "--workers=0"], ["--workers=1"], "checkpoints/step-*50"),
    "finetune": (["--tiny", "--steps=10"], [], "checkpoint-10"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_resumes_exactly(three, tmp_path, name):
    options, changes, newest = EXAMPLES[name]

    def launch(*more):
        return importlib.import_module(f"examples.{name}").main([str(tmp_path), *options, *more])

    straight = three.run(launch)
    (lost,) = tmp_path.glob(newest)
    shutil.rmtree(lost)
    assert three.run(launch, *changes) == straight
    assert len(list(tmp_path.glob("trace/rank-00000/*.steps"))) == 2 and lost.exists()
    if name == "gpt":
        assert dist_repro.load(tmp_path, tag="best")["best"]["loss"] < 5.5
