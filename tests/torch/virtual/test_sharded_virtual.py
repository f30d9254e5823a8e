"""FSDP2 with the same bits on any number of processes."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from dist_repro import ReproError
from dist_repro.torch import VirtualRanks, clip_grad_norm_, materialize
from tests.harness.cli import diff
from tests.torch import transformer
from tests.torch.sharded import whole
from tests.torch.training import bits
from tests.torch.transformer import on_all, train

pytestmark = [pytest.mark.only_in("torch", "newest-torch"), pytest.mark.slow]


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    path = tmp_path_factory.mktemp("unsharded")
    return path, train(path, (), trace=range(2, 4))


@pytest.mark.only_in("torch")
def test_every_layout_equals_the_unsharded_run_and_its_trace(one, two, three, four, unsharded, tmp_path):
    layouts = [(one, (1,)), (two, (2,)), (three, (3,)), (four, (4,)), (four, (2, 2))]
    for ranks, mesh in layouts:
        results = ranks.run(lambda mesh: train(tmp_path / str(mesh), mesh, trace=range(2, 4)), mesh)
        assert results == [unsharded[1]] * math.prod(mesh), mesh
        report = diff(unsharded[0], tmp_path / str(mesh))
        assert (report["verdict"], report["steps"], len(report["ranks"])) == ("identical", 6, 8), report


def test_killed_and_resumed_on_one_mesh_after_another(one, three, four, unsharded, tmp_path):
    train(tmp_path, (), stop=1)
    for stop, (ranks, mesh) in enumerate([(four, (4,)), (one, (1,)), (four, (2, 2)), (three, (3,))], 2):
        ranks.run(lambda mesh, stop: train(tmp_path, mesh, stop=stop), mesh, stop)
    assert train(tmp_path, ()) == unsharded[1]


def test_with_activation_checkpointing_and_with_mixed_precision(one, three, four, unsharded, tmp_path):
    assert three.run(lambda: on_all(tmp_path / "a", recompute=True))[0] == unsharded[1]
    mixed = [
        ranks.run(lambda mesh: train(tmp_path / str(mesh), mesh, count=5, mixed=True), mesh)[0]
        for ranks, mesh in [(one, (1,)), (three, (3,)), (four, (2, 2))]
    ]
    assert mixed == [mixed[0]] * 3


def test_a_pinned_model_equals_as_many_virtual_ranks_and_a_stock_one_does_not(three, four, tmp_path):
    for ranks, mesh, hows in [(three, (3,), ["pinned", "stock"]), (four, (2, 2), ["pinned"])]:
        expected, _ = train(tmp_path / str(mesh), (), count=(count := math.prod(mesh)))
        for how in hows:
            options = {"count": count, "how": how}
            weights, _ = ranks.run(lambda *args, o=options: train(*args, **o), tmp_path / f"{how}{mesh}", mesh)[0]
            assert (weights == expected) == (how == "pinned"), (how, mesh)


def small(count):
    from torch.distributed.fsdp import fully_shard

    dist_repro.init(1)
    with dist_repro.shared("setup"):
        model = nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.3), nn.Linear(5, 5))
    for part in (model[0], model):
        fully_shard(part)
    return model, VirtualRanks(count, model)


def test_several_passes_in_a_turn_and_ranks_without_a_batch(one, three):
    def launch():
        model, ranks = small(5)
        loader, means = dist_repro.torch.DataLoader(torch.arange(35.0).view(7, 5), 1, virtual_ranks=5, pad=False), []
        for batch in loader:
            for x in ranks.each(batch):
                model(x).sum().backward()
                (loss := model[0](model(x)).square().sum()).backward()
                mean = ranks.mean(loss)
            means += [mean, ranks.mean([float(rank) for rank in ranks.each()])]
        return bits([whole({name: p.grad for name, p in model.named_parameters()}), means])

    assert three.run(launch) == one.run(launch) * 3


def test_what_is_refused(one, three):
    def skipping():
        model, ranks = small(3)
        for rank in ranks.each():
            if rank != 1:
                model(torch.ones(5)).sum().backward()

    def outside():
        model, _ranks = small(3)
        model(torch.ones(5)).sum().backward()

    def updating(name, options):
        model, _ranks = small(3)
        getattr(torch.optim, name)(model.parameters(), **options).step()

    def updating_matrices():
        model, _ranks = small(3)
        torch.optim.Muon([parameter for parameter in model.parameters() if parameter.ndim == 2]).step()

    assert "same backward passes" in one.refusal(skipping)
    assert "outside its ranks.each()" in one.refusal(outside)
    assert "a fused AdamW depends on where" in three.refusal(lambda: updating("AdamW", {"fused": True}))
    assert "the Adafactor depends on where" in three.refusal(lambda: updating("Adafactor", {}))
    assert "the Muon depends on where" in three.refusal(updating_matrices)
    assert "not managed by fully_shard" in three.refusal(lambda: VirtualRanks(3, small(3)[0], nn.Linear(1, 1)))


def test_sgd_on_16_bit_shards_is_refused_and_on_float32_is_not(one):
    def update(dtype):
        from torch.distributed.fsdp import fully_shard

        dist_repro.init(1)
        _ranks = VirtualRanks(3, model := fully_shard(nn.Linear(5, 5, dtype=dtype)))
        torch.optim.SGD(model.parameters()).step()

    assert "rounds 16-bit weights" in one.refusal(lambda: update(torch.bfloat16))
    one.run(update, torch.float32)


@pytest.mark.parametrize("value", [0.0, 1e-30, 1.0, 1e30, math.inf, math.nan])
def test_the_norm_is_torchs_and_the_same_when_sharded(three, value):
    def clip(function, sharded=False):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        generator = torch.Generator().manual_seed(0)
        gradients = [torch.randn(shape, generator=generator) for shape in [(700, 401), (1,), (5, 3)]]
        gradients = [one * value for one in gradients] if math.isfinite(value) else gradients
        gradients[-1][-1, -1] = value
        if sharded:
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            gradients = [distribute_tensor(one, mesh, [Shard(0)]) for one in gradients]
        parameters = [nn.Parameter(one.clone()) for one in gradients]
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        exact = math.sqrt(math.fsum(whole(one).double().square().sum().item() for one in gradients))
        return function(parameters, 1.0), [whole(one) for one in gradients], exact

    norm, gradients, exact = clip(clip_grad_norm_)
    assert three.run(lambda: repr(clip(clip_grad_norm_, True)[0].item())) == [repr(norm.item())] * 3
    assert repr(norm.item()) == repr(torch.tensor(exact).item())
    if not math.isfinite(value):
        stock = clip(torch.nn.utils.clip_grad_norm_)[1]
        assert bits([one.nan_to_num(7) for one in gradients]) == bits([one.nan_to_num(7) for one in stock])


def test_materialize_takes_a_function_keeps_what_is_made_and_names_what_is_left():
    def build(init=None):
        dist_repro.init(11)
        with torch.device("meta"):
            model = transformer.Transformer()
            model.extra = nn.Parameter(torch.empty(3))
        model.register_buffer("table", torch.arange(3), persistent=False)
        materialize(model, "cpu", init)
        return model

    with pytest.raises(ReproError, match="Nothing has initialised extra"):
        build()
    model = build(lambda name, tensor: name == "extra" and tensor.fill_(2))
    assert (model.extra.tolist(), model.table.tolist(), model.norm.running_var.tolist()) == (
        [2] * 3,
        [0, 1, 2],
        [1] * 5,
    )
    assert model.head.weight is model.embed.weight
    assert len({bits(block.linear1.weight) for block in model.blocks}) == 2


def adversaries(path, sharded, stop=None):
    """Two models, with a frozen parameter, `no_sync`, a moving average, an evaluation, and check steps."""
    from torch.distributed.fsdp import fully_shard

    dist_repro.init(1)
    with dist_repro.shared("setup"):
        maker, judge = nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.2), nn.Linear(7, 5)), nn.Linear(5, 2)
    maker[0].bias.requires_grad_(False)
    for part in (maker[0], maker, judge) if sharded else ():
        fully_shard(part)
    synchronise = judge.set_requires_gradient_sync if sharded else id
    ranks, scores = VirtualRanks(5, maker, judge), []
    first, second = torch.optim.Adam(maker.parameters()), torch.optim.SGD(judge.parameters(), 0.1, 0.9)
    average = {name: parameter.detach().clone() for name, parameter in maker.named_parameters()}
    state = {"maker": maker, "judge": judge, "first": first, "second": second, "average": average, "scores": scores}
    with contextlib.suppress(SystemExit), dist_repro.Run(path, state) as run:
        run.resume()
        for step in run.steps(6):
            second.zero_grad()
            for _ in ranks.each():
                for last in (False, True):
                    synchronise(last)
                    judge(torch.randn(2, 5)).square().mean().backward()
            second.step(), first.zero_grad(), second.zero_grad()
            for _ in ranks.each():
                judge(maker(torch.randn(2, 4))).mean().backward()
            first.step()
            for name, parameter in maker.named_parameters():
                average[name].lerp_(parameter.detach(), 0.1)
            with torch.no_grad():
                scores.append(ranks.mean([judge(maker(torch.randn(2, 4))).mean() for _ in ranks.each()]).item())
            if step == stop:
                run.stop()
        return bits([whole(maker.state_dict()), whole(judge.state_dict()), whole(average), scores])


def test_a_sharded_and_an_unsharded_gan_resume_each_other(three, tmp_path):
    expected = adversaries(tmp_path / "straight", False)
    assert three.run(adversaries, tmp_path / "a", True, 1) == [None] * 3 and not adversaries(tmp_path / "b", False, 1)
    assert [adversaries(tmp_path / "a", False)] * 3 == three.run(adversaries, tmp_path / "b", True) == [expected] * 3


def test_virtual_ranks_resume_a_pinned_run_on_its_mesh(three, tmp_path):
    three.run(lambda: on_all(tmp_path / "a", count=3, how="pinned", stop=2))
    assert three.run(lambda: on_all(tmp_path / "a", count=3))[0][0] == train(tmp_path / "b", (), count=3)[0]
