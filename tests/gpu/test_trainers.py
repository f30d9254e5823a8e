"""The trainers, which move their tensors between the host and the device as they like."""

import importlib

import pytest

from tests.harness.device import DEVICE

for needed in ("lightning", "transformers", "accelerate"):
    pytest.importorskip(needed, reason=f"The trainers are not covered: {needed} is not installed")
jobs = importlib.import_module("tests.integrations.jobs")


def test_lightning_resumes_from_a_step_and_from_a_save_after_fit(alone, tmp_path):
    def train(name, **options):
        return jobs.lightning(tmp_path / name, accelerator=DEVICE, **options)[0]

    def case():
        train("short", max_epochs=2, after_fit=lambda trainer: trainer.save_checkpoint(tmp_path / "end.ckpt"))
        straight = train("a")
        return [
            train(path.stem, ckpt_path=path) == straight for path in (tmp_path / "a/step=4.ckpt", tmp_path / "end.ckpt")
        ]

    assert alone.run(case) == [[True, True]]


@pytest.mark.parametrize("optimizer", ["adamw_torch", "adamw_torch_fused"])
def test_the_hugging_face_trainer_resumes(alone, tmp_path, optimizer):
    def train(name, **options):
        return jobs.hugging_face(tmp_path / name, use_cpu=DEVICE == "cpu", optim=optimizer, **options)[0]

    (straight,) = alone.outcomes(train, "a")
    if DEVICE == "cuda" and straight.error and "cannot make transformers" in straight.error[1]:
        pytest.skip(f"The Hugging Face Trainer is not covered. {straight.error[1]}")
    assert not straight.error, straight.error[2]
    assert alone.run(lambda: train("b", resume=tmp_path / "a" / "checkpoint-4")) == [straight.value]
