"""Swapped, spoilt and drifted weights of torch models, and the end of a job on several ranks."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist

import dist_repro
from dist_repro import ReproError, ReproWarning
from tests.harness import files
from tests.torch.training import Job, Stop, bits


def through_data(parameter, value):
    parameter.data.copy_(value)


def by_pointer(parameter, value):
    parameter.data = value


@contextlib.contextmanager
def swapped(parameters, swap):
    kept = [parameter.detach().clone() for parameter in parameters]
    for parameter in parameters:
        swap(parameter, torch.full_like(parameter, 0.5))
    yield
    for parameter, value in zip(parameters, kept):
        swap(parameter, value)


def export(path, swap, which, *, killed):
    job = Job(path, save_every=3)

    def at(point, step):
        if (point, step) == ("epoch end", 5):
            with swapped(list(job.model.parameters())[which], swap):
                job.run.save(tag="average")
                if killed == "while swapped":
                    raise Stop
        if (point, step) == ("step", 5):
            raise Stop

    with pytest.raises(Stop):
        job.train(at)
    again = Job(path)
    return again.run.resume(), again.train() == Job(path.with_name("straight")).train()


@pytest.mark.parametrize("swap", [through_data, by_pointer])
@pytest.mark.parametrize("which", [slice(None), slice(-1, None)], ids=["all", "one bias"])
@pytest.mark.parametrize(("killed", "start"), [("while swapped", 3), ("in the next step", 5)])
def test_training_never_goes_on_from_swapped_weights(tmp_path, swap, which, killed, start):
    assert export(tmp_path / "a", swap, which, killed=killed) == (start, True)
    assert dist_repro.load(tmp_path / "a", tag="average")["model"]["4.bias"].tolist() == [0.5] * 4


def test_nor_if_one_rank_of_three_has_swapped_them(three, tmp_path):
    def script():
        which = slice(None) if dist.get_rank() == 1 else slice(0)
        return export(tmp_path / "a", through_data, which, killed="in the next step")

    assert three.run(script) == [(5, True)] * 3


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("when", ["before the update", "after it"])
def test_ctrl_c_that_the_script_catches_before_it_saves(tmp_path, block, when):
    job = Job(tmp_path / "a", save_every=2)

    def interrupt(now):
        if now == when and job.run.steps_done == 3:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        for x, y in job.loader if block else job.run.steps(job.loader):
            interrupt("before the update")
            with job.run.step() if block else contextlib.nullcontext():
                job.update(x, y)
            interrupt("after it")
    job.run.save()
    assert Job(tmp_path / "a").train() == Job(tmp_path / "b").train()


def test_an_average_that_is_updated_between_steps_raises_no_doubt(tmp_path):
    job = Job(None)
    average = copy.deepcopy(job.model)
    run = dist_repro.Run(tmp_path, {"model": job.model, "optimizer": job.optimizer, "average": average})
    for _ in run.steps(2):
        job.update(torch.randn(4, 8), torch.arange(4))
    average.load_state_dict(job.model.state_dict())
    assert run.save().name == "step-000000000002"


@pytest.mark.parametrize("spoilt", ["0.weight", "1.running_var"])
def test_nan_on_one_rank_keeps_the_last_finite_checkpoint(three, tmp_path, spoilt):
    def script():
        job = Job(tmp_path, save_every=2, keep=1, per_rank=["model"])

        def at(point, step):
            if step >= 6 and dist.get_rank() == 2:
                job.model.module.state_dict()[spoilt].view(-1)[0] = torch.nan

        job.model.broadcast_buffers = False
        job.train(at)
        job.run.close()
        with pytest.warns(ReproWarning, match=r"resume\(step=6\)"):
            Job(tmp_path, per_rank=["model"]).run.resume()

    three.run(script)
    assert files.saved_steps(tmp_path) == [6, 15]


@pytest.mark.parametrize("how", ["at a save", "early", "without a directory"])
def test_replicas_that_drift_apart_stop_all_ranks(three, tmp_path, how):
    def script():
        job = Job(None if how == "without a directory" else tmp_path, **{"save_every": 1} if how == "at a save" else {})
        job.model = job.model.module  # so no gradient is reduced
        with pytest.raises(ReproError, match=r"replicas of state\['model'\] have drifted apart: after 1 steps"):
            for _ in job.run.steps(job.loader if how == "early" else 5):
                job.update(torch.randn(4, 8), torch.arange(4))

    three.run(script)
    assert files.checkpoints(tmp_path) == ["extra-step-000000000001-1"] * (how == "at a save")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["even", "uneven", "after the group is destroyed"])
def test_closing_saves_on_three_ranks(launch, tmp_path, ending):
    def script():
        dist.init_process_group("gloo")
        job = Job(tmp_path)
        with job.run:
            job.train()
            if ending == "uneven":
                list(job.run.steps(15 + dist.get_rank()))
            elif ending != "even":
                dist.destroy_process_group()
        return bits(job.optimizer)

    legs = launch(3, script)
    assert [(leg.error, leg.warnings) for leg in legs] == [("", ())] * 3
    assert bits(dist_repro.load(tmp_path)["optimizer"]) == legs[0].value
    assert files.checkpoints(tmp_path) == ["extra-step-000000000017-1" if ending == "uneven" else "step-000000000015"]
