"""What the trace holds of torch jobs, on real ranks."""

import copy
import json
import pickle

import pytest
import torch
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from dist_repro.torch import DataLoader, VirtualRanks
from dist_repro.torch.trace import probe, tensor_fingerprints
from dist_repro.trace import fingerprints
from tests.harness.cli import COMMAND, diff, found
from tests.harness.device import gpu_paths
from tests.harness.processes import Process, by_hand, free_port
from tests.torch.training import Job, Noisy, network


def train(path, fault=None, **options):
    job = Job(path, **options)
    layer = getattr(job.model, "module", job.model)[1]

    def at(point, step):
        if fault and (point, step, dist_repro.current().rank) == ("step", 6, 2):
            fault(layer)

    return job.train(at)


def nudge_output(layer):
    layer.eps *= 1.5


def nudge_gradient(layer):
    layer.bias.register_hook(lambda gradient: gradient * 1.001)


def test_a_difference_is_traced_to_its_rank_and_module(three, tmp_path):
    def launch():
        results = [train(tmp_path / "off", trace=False), train(tmp_path / "default", workers=1)]
        results.append(train(tmp_path / "detailed", trace=range(5, 8)))
        train(tmp_path / "output", nudge_output, trace=range(6, 7))
        train(tmp_path / "gradient", nudge_gradient, trace=range(6, 7))
        return results

    assert all(off == default == detailed for off, default, detailed in three.run(launch))
    assert diff(tmp_path / "default", tmp_path / "detailed")["verdict"] == "identical"
    assert found(diff(tmp_path / "default", tmp_path / "output"))[:3] == (6, [2], "gradients")
    for name, expected in [
        ("output", ("module", "model.1 (BatchNorm1d)")),
        ("gradient", ("gradients", "model.1.bias")),
    ]:
        first = diff(tmp_path / "detailed", tmp_path / name)["first_difference"]
        assert (first["step"], first["ranks"], first["what"], *first["names"]) == (6, [2], *expected)
    (steps,) = tmp_path.glob("default/trace/rank-00001/*.steps")
    assert max(map(len, steps.read_bytes().splitlines()[1:])) < 200


def test_replicas_that_drift_are_stopped_and_diff_finds_where(three, tmp_path):
    def launch():
        train(tmp_path / "b", lambda layer: layer.bias.data.add_(1e-6), save_every=4)

    assert "state['model'] have drifted apart: after 8 steps its weights on rank 2" in three.refusal(launch)
    three.run(lambda: train(tmp_path / "a", save_every=4))
    assert found(diff(tmp_path / "a", tmp_path / "b")) == (6, [2], "gradients", "drift")
    values = diff(*(next(tmp_path.glob(f"{name}/checkpoints/*step-*8*")) for name in "ab"))["values"]
    assert values[0]["path"] == "state['model']['0.weight']" and values[0]["detail"].startswith("float32 (67, 8), ")


def test_virtual_ranks_compare_with_ddp_and_across_process_counts(three, two, tmp_path):
    def virtual(path, odd_rank=None):
        dist_repro.init(77)
        with dist_repro.shared("setup"):
            model = network()
        ranks, optimizer = VirtualRanks(3, model), torch.optim.AdamW(model.parameters(), lr=0.01)
        torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)  # which adds initial_lr to its state, as in Job
        loader = DataLoader(Noisy(57), batch_size=4, shuffle=True, virtual_ranks=3)
        run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": loader}, save_every=2)
        for batch in run.steps(loader):
            optimizer.zero_grad()
            for x, y in ranks.each(batch):
                loss = torch.nn.functional.cross_entropy(model(x), y)
                run.log(loss=loss + (ranks.rank == odd_rank and run.steps_done == 3))
                loss.backward()
            optimizer.step()

    three.run(lambda: train(tmp_path / "ddp", save_every=2))
    two.run(virtual, tmp_path / "two")
    virtual(tmp_path / "one")
    virtual(tmp_path / "odd", 1)
    for other in ("ddp", "one"):
        report = diff(tmp_path / "two", tmp_path / other)
        assert (report["first_difference"], report["steps"], report["ranks"]) == (None, 5, [0, 1, 2])
    assert found(diff(tmp_path / "two", tmp_path / "odd"))[:3] == (3, [1], "logged")


def test_the_gradients_of_loose_and_just_thawed_parameters_are_traced(tmp_path):
    def train(path, odd=None):
        dist_repro.init(1)
        net, loose = torch.nn.Linear(2, 1).requires_grad_(False), torch.nn.Parameter(torch.ones(1))
        net.counts = torch.nn.Parameter(torch.ones(1, dtype=torch.int64), requires_grad=False)
        for step in dist_repro.Run(path, {"net": net, "loose": loose}).steps(4):
            assert net.bias.requires_grad == (step > 2) and not net.weight.requires_grad
            net.bias.requires_grad_(step >= 2)
            weights = [2.0 if (name, step) == (odd, 2) else 1.0 for name in ("thawed", "loose")]
            (weights[0] * net.bias + weights[1] * loose).sum().backward()
        return path

    plain = train(tmp_path / "plain")
    for odd in ("thawed", "loose"):
        assert found(diff(plain, train(tmp_path / odd, odd)))[:3] == (2, [0], "gradients")


def test_a_traced_model_can_be_copied_and_pickled(tmp_path):
    job = Job(tmp_path, trace=range(9))
    for x, y in job.run.steps(job.loader):
        copies = [copy.deepcopy(job.model), pickle.loads(pickle.dumps(job.model))]
        job.update(x, y)
    assert torch.equal(*(model.eval()(x) for model in copies))


def test_the_fingerprint_for_devices_sees_every_bit(device="cpu"):
    for dtype, size in [(torch.float32, 1024), (torch.bfloat16, 7), (torch.uint8, 1)]:
        tensor = torch.arange(size + 1, device=device).to(dtype)[1:]
        variants = [tensor, tensor.clone()]
        for index in range(0, size * tensor.element_size(), 37):
            variants.append(tensor.clone())
            variants[-1].view(torch.uint8)[index] ^= 1 << index % 8
        first, same, *others = [late.result() for late in list(map(tensor_fingerprints.on_device, variants))]
        assert first == same and first not in others
    loss = torch.tensor(0.1, device=device)
    late = [tensor_fingerprints.late_scalar(value) for value in (loss, torch.tensor([2**60], device=device))]
    expected = [loss.item(), 2**60]
    loss.zero_()
    assert [value.result() for value in late] == expected


@pytest.mark.only_in("torch")
@pytest.mark.slow
def test_doctor_shows_how_ranks_differ():
    port = free_port()
    odd = [{}, {}, {"OMP_NUM_THREADS": 2, "MKL_DYNAMIC": "true"}]
    ranks = [Process([*COMMAND, "doctor", "--json"], {**by_hand(rank, 3, port), **odd[rank]}) for rank in range(3)]
    outputs = [rank.finish(succeeds=False) for rank in ranks]
    report = json.JSONDecoder().raw_decode(outputs[0][outputs[0].index("{\n") :])[0]
    assert report["differences"]["torch.threads"] == [{"value": 1, "ranks": [0, 1]}, {"value": 2, "ranks": [2]}]
    assert [found["ranks"] for found in report["findings"] if found["level"] == "problem"] == [[2]]
    assert report["streams_distinct"] and "verdict" not in outputs[1]


class Tied(torch.nn.Module):
    """Its gradients are dense, sparse, strided and large, and one arrives twice in a backward pass."""

    def __init__(self):
        super().__init__()
        self.rows, self.twice = torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 4)
        self.strided, self.large = torch.nn.Parameter(torch.randn(4, 4).t()), torch.nn.Linear(4, 5000)

    def forward(self, x):
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(self.twice, x + self.rows(torch.tensor([1, 2])), use_reentrant=True)
        return self.large(x @ self.strided)


def test_small_gradients_that_are_read_late_have_the_same_fingerprints(three, tmp_path):
    def train(path, make):
        dist_repro.init(1)
        with dist_repro.shared("setup"):
            model = make()
        for step in dist_repro.Run(path, {"model": model}).steps(4):
            model.zero_grad(set_to_none=step < 2)
            for _ in range(2):
                model(torch.randn(2, 4)).square().sum().backward()
            for parameter in model.parameters():
                parameter.grad.mul_(0.5)

    def both(name, make):
        train(tmp_path / name / "late", make)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(probe, "_LARGE", 0)
            train(tmp_path / name / "at once", make)

    both("tied", Tied)
    for name, views in ("ddp", False), ("views", True):
        three.run(both, name, lambda v=views: DistributedDataParallel(torch.nn.Linear(4, 4), gradient_as_bucket_view=v))
    for name in ("tied", "ddp", "views"):
        report = diff(tmp_path / name / "late", tmp_path / name / "at once")
        assert (report["verdict"], report["steps"]) == ("identical", 4)


def test_a_worker_sends_a_finished_fingerprint_of_a_batch_on_a_device(launch):
    def script():
        def collate(numbers):
            return fingerprints.of(torch.tensor(numbers))

        with gpu_paths():
            here, there = (
                next(iter(torch.utils.data.DataLoader(range(8), 8, collate_fn=collate, num_workers=count)))
                for count in (0, 1)
            )
            return [type(one.parts[0]) is bytes for one in (here, there)], here.result() == there.result()

    assert launch(1, script)[0].value == ([False, True], True)
