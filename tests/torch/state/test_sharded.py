"""FSDP2 and DTensor state."""

import pickle
import types

import pytest
import torch
import torch.distributed as dist

import dist_repro
from tests.harness import files
from tests.harness.cli import diff
from tests.run.with_torch.test_faults import full_disk
from tests.torch.sharded import Sharded, loaded, whole
from tests.torch.training import bits

pytestmark = pytest.mark.only_in("torch")


@pytest.mark.parametrize("background", [False, True])
def test_fsdp_resumes_exactly_with_nothing_unpickled(three, tmp_path, background):
    def launch():
        straight = Sharded(tmp_path / "straight").train(12)
        Sharded(tmp_path / "run", save_every=3, background=background).train(8)
        job = Sharded(tmp_path / "run")
        with pytest.MonkeyPatch.context() as patch:
            for name in ("load", "loads", "Unpickler"):
                patch.delattr(pickle, name)
            start = job.run.resume()
        control = Sharded(tmp_path / "control", trace=False)
        control.run.resume(source=tmp_path / "run", exact=False)
        control.optimizer.state.clear()
        control.run.resume = lambda: None
        return start, job.train(12) == straight, control.train(12) == straight

    assert three.run(launch) == [(6, True, False)] * 3
    assert len(list(tmp_path.glob("run/checkpoints/step-*6/shard-*"))) == 3
    assert diff(tmp_path / "run", tmp_path / "straight")["verdict"] == "identical"


def test_a_save_waits_for_gradients_that_fsdp_is_accumulating(three, tmp_path):
    def launch(path, stop=None):
        job = Sharded(path, save_every=3)
        start = job.run.resume()
        for step in job.run.steps(stop or 8):
            job.model.set_requires_gradient_sync(step % 4 == 3)
            job.model(torch.randn(4, 8)).square().mean().backward()
            if step % 4 == 3:
                job.optimizer.step()
                job.optimizer.zero_grad()
        return start, bits(whole(job.model.state_dict()))

    three.run(launch, tmp_path / "a", 7)
    straight = three.run(launch, tmp_path / "b")[0][1]
    assert three.run(launch, tmp_path / "a") == [(4, straight)] * 3


def save_after_4(path, **options):
    job = Sharded(path, save_every=2, **options)
    state = job.train(4)
    job.run.save()
    return state


def test_another_world_size_is_an_inexact_resume(three, two, tmp_path):
    state = three.run(save_after_4, tmp_path)[0]
    assert loaded(tmp_path) == state
    assert "exact=False" in two.refusal(lambda: Sharded(tmp_path).train(0))
    assert two.run(lambda: Sharded(tmp_path).train(0, exact=False)) == [state] * 2
    assert Sharded(tmp_path / "alone").train(0, source=tmp_path, exact=False) == state
    assert two.run(lambda: Sharded(tmp_path).train(6, exact=False)) != [state] * 2


@pytest.mark.parametrize("damage", [files.remove, files.flip_bit])
def test_a_damaged_shard_sends_all_ranks_back(three, tmp_path, damage):
    state = three.run(save_after_4, tmp_path)
    damage(victim := files.file_of(tmp_path, 4, "shard"))
    resumed, said = three.warned(lambda: Sharded(tmp_path).train(4))
    assert resumed == state and victim.name in said and "step 2 is used" in said


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
def test_one_ranks_write_error_reaches_all(three, tmp_path, background):
    def launch():
        job = Sharded(tmp_path, trace=False)
        job.train(5, exact=False)  # it was saved after a `break`, and has no trace to clear that
        with full_disk(2):
            job.run.save(background=background)
            job.run.save()

    three.run(save_after_4, tmp_path)
    before = files.contents(tmp_path / "checkpoints")
    assert three.refusal(launch).startswith("On rank 2: Cannot write")
    assert files.contents(tmp_path / "checkpoints") == before


@pytest.mark.slow
def test_storage_that_is_not_shared_is_refused_at_the_start(three, tmp_path):
    assert "all hosts share" in three.refusal(lambda: Sharded(tmp_path / str(dist.get_rank())))


@pytest.mark.slow
def test_replicated_shards_are_stored_once_and_checked(four, tmp_path):
    state = four.run(lambda: save_after_4(tmp_path, mesh=(2, 2)))
    assert len(list(tmp_path.glob("checkpoints/step-*4/shard-*"))) == 2
    assert four.run(lambda: Sharded(tmp_path, mesh=(2, 2)).train(0)) == state
    assert "another mesh" in four.refusal(lambda: Sharded(tmp_path, mesh=(1, 4)).train(0))
    assert four.run(lambda: Sharded(tmp_path, mesh=(1, 4)).train(0, exact=False)) == state
    assert "shared(" in four.refusal(lambda: Sharded(tmp_path / "new", mesh=(2, 2), same_start=False).train(1))


@pytest.mark.slow
def test_the_2x2_example_has_the_right_streams_and_resumes(four, tmp_path):
    def launch(path, epochs):
        from examples import tensor_parallel

        net, optimizer, loader, run = tensor_parallel.build(path)
        seen = {}
        net.up.register_forward_pre_hook(lambda _, inputs: seen.update(batch=bits(inputs[0])), prepend=True)
        for name in ("split_dropout", "whole_dropout"):
            getattr(net, name).register_forward_pre_hook(
                lambda *_, n=name: seen.update({n: bits(torch.get_rng_state())})
            )
        start = run.resume()
        tensor_parallel.train(net, optimizer, loader, run, epochs)
        return start, seen, bits({name: value.full_tensor() for name, value in net.state_dict().items()})

    straight = four.run(launch, tmp_path / "straight", 2)
    for name, groups in [("batch", [0, 0, 2, 2]), ("whole_dropout", [0, 0, 2, 2]), ("split_dropout", [0, 1, 2, 3])]:
        values = [seen[name] for _, seen, _ in straight]
        assert list(map(values.index, values)) == groups
    four.run(launch, tmp_path / "run", 1)
    assert four.run(launch, tmp_path / "run", 2) == [(10, *rest) for _, *rest in straight]
    net = torch.nn.ModuleDict({"up": torch.nn.Linear(64, 128)})
    assert not net.load_state_dict(dist_repro.load(tmp_path / "run")["model"], strict=False).missing_keys


def test_dtensors_generator_is_set_up_without_a_draw_on_accelerators(monkeypatch):
    from torch.distributed.tensor import _random

    from dist_repro.torch.state import dtensor

    dist_repro.init(1)
    seeded, before = [], torch.get_rng_state()
    monkeypatch.setattr(_random, "manual_seed", lambda seed, mesh: seeded.append(torch.manual_seed(seed)))
    for kind in ("cpu", "cuda"):
        mesh = types.SimpleNamespace(device_type=kind, get_coordinate=lambda: [0])
        dtensor.start_generator(mesh)
    assert len(seeded) == 1 and torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_a_sharded_model_is_told_if_nccl_came_first(three, tmp_path):
    def case():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("dist_repro.torch.settings._nccl_came_first", True)
            Sharded(tmp_path)

    assert "before init_process_group()" in three.warned(case)[1]


def test_a_restored_shard_does_not_pass_through_the_meshs_device(three, tmp_path):
    def case():
        from dist_repro.checkpoint.encoding import Decoder, Encoder

        weight = next(Sharded(tmp_path).model.parameters()).detach()
        node = (encoder := Encoder()).encode(weight, "")
        decoder = Decoder(encoder.blobs)
        decoder.meshes = encoder.meshes
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(weight.device_mesh), "device_type", "meta", raising=False)
            return torch.equal(decoder.decode(node)._local_tensor, weight._local_tensor)

    assert three.run(case) == [True] * 3
