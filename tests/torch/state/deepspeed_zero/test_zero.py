"""DeepSpeed's ZeRO stages in a `Run`."""

import pickle

import pytest
import torch

import dist_repro
from tests.harness.pool import Pool
from tests.harness.processes import forking, torchrun
from tests.torch.state.deepspeed_zero import jobs


@pytest.fixture(scope="module")
def three():
    yield (ranks := Pool(lambda: torchrun(3), 3, jobs.join_group, forking()))
    ranks.close()


@pytest.mark.parametrize(("stage", "bf16"), [(1, False), (2, False), (3, False), (2, True), (3, True)])
def test_it_resumes_from_the_update_after_a_due_save_with_nothing_unpickled(three, tmp_path, stage, bf16):
    def launch():
        _, straight = jobs.train(tmp_path / "a", stage, bf16=bf16)
        jobs.train(tmp_path / "b", stage, bf16=bf16, stop=5)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "load", None), patch.setattr(pickle, "load", None)
            start, resumed = jobs.train(tmp_path / "b", stage, bf16=bf16, workers=1)
        return start, resumed == straight

    assert three.run(launch) == [(4, True)] * 3
    assert len(list(max(tmp_path.glob("b/checkpoints/step-*")).glob("shard-*"))) == 3


def test_control_its_own_checkpoint_differs(three, tmp_path):
    def train(resume):
        engine = jobs.engine_of(2)
        if resume:
            engine.load_checkpoint(tmp_path)
        for step in range(2 * resume, 6):
            jobs.update(engine, torch.arange(32.0).view(4, 8).add(step).sin())
            if step == 1:
                engine.save_checkpoint(tmp_path)
        return jobs.result(engine)

    assert three.run(lambda: train(False) == train(True)) == [False] * 3


def test_what_is_refused_and_told(three, tmp_path):
    def start(stage, part=lambda engine: engine):
        dist_repro.Run(tmp_path / "a", {"part": part(jobs.engine_of(stage))})

    assert "ZeRO stage 1, 2 or 3" in three.refusal(lambda: start(0))
    assert "only the DeepSpeedEngine" in three.refusal(lambda: start(1, lambda engine: engine.optimizer))
    three.run(jobs.train, tmp_path / "b", 2)
    assert "state['engine'] config" in three.refusal(lambda: jobs.train(tmp_path / "b", 2, reduce_bucket_size=500))


def test_a_users_subclass_of_a_scheduler_resumes_and_one_of_a_partitioned_part_is_refused(three, tmp_path):
    def train(folder, steps):
        from deepspeed.runtime.lr_schedules import WarmupLR

        dist_repro.init(3)
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
        scheduler = type("Mine", (WarmupLR,), {"__module__": __name__})(optimizer)
        with dist_repro.Run(tmp_path / folder, {"scheduler": scheduler}, save_every=1) as run:
            start = run.resume()
            for _ in run.steps(range(start, steps)):
                scheduler.step()
        return start, scheduler.last_batch_iteration

    def start(part):
        target = part(jobs.engine_of(1))
        object.__setattr__(target, "__class__", type("Mine", (type(target),), {"__module__": __name__}))
        dist_repro.Run(tmp_path / "b", {"part": target})

    assert three.run(lambda: (train("a", 2), train("a", 4))) == [((0, 1), (2, 3))] * 3
    assert "only the DeepSpeedEngine" in three.refusal(lambda: start(lambda engine: engine))
    assert "only the DeepSpeedEngine" in three.refusal(lambda: start(lambda engine: engine.optimizer))
