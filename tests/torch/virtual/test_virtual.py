"""Virtual ranks give the same bits on any number of processes, and those of pinned DDP."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.torch import DataLoader, VirtualRanks
from dist_repro.torch.reduction import all_reduce
from dist_repro.torch.reduction.p2p import GroupChannel
from tests.harness import files
from tests.harness.pool import Pool
from tests.harness.processes import eventually, forking, torchrun
from tests.torch.training import Job, Noisy, bits, network
from tests.torch.virtual import loops as virtual
from tests.torch.virtual.loops import plain


def without_group(size):
    """Virtual ranks need no init_process_group."""
    return Pool(lambda: torchrun(size), size, lambda: dist_repro.init(0).rank, forking())


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return plain(tmp_path_factory.mktemp("straight"))


@pytest.mark.parametrize("pool", ["two", "three", "five"])
def test_8_virtual_ranks_on_fewer_processes(request, straight, tmp_path, pool):
    results = request.getfixturevalue(pool).run(lambda: plain(tmp_path, num_workers=2 * (pool == "three")))
    assert all(result == straight for result in results)


@pytest.mark.only_in("torch")
@pytest.mark.slow
def test_on_8_processes_flat_and_by_recursive_halving(straight, tmp_path):
    def case(group):
        with mock.patch.object(all_reduce, "GROUP", group):
            return plain(tmp_path / str(group))

    eight = without_group(8)
    assert eight.run(case, 8) == eight.run(case, 2) == [straight] * 8
    eight.close()


def test_the_control_stock_ddp_depends_on_the_process_count(two, three, tmp_path):
    def case():
        dist_repro.init(1)
        torch.manual_seed(0)
        model, batches = DistributedDataParallel(nn.Linear(8, 99)), torch.randn(6, 4, 8)
        for x in batches.tensor_split(dist.get_world_size())[dist.get_rank()]:
            (model(x).square().sum() * dist.get_world_size()).backward()
        return bits(model.module.weight.grad)

    assert two.run(case)[0] != three.run(case)[0]


@pytest.mark.only_in("torch")
@pytest.mark.slow
def test_killed_and_resumed_on_4_then_1_then_3(three, straight, tmp_path):
    for size, kill, saved in [(4, 5, 4), (1, 9, 8)]:
        with pytest.raises((EOFError, ConnectionError)):
            without_group(size).run(lambda kill=kill: plain(tmp_path, kill=kill))
        assert files.saved_steps(tmp_path)[-1] == saved
    assert three.run(lambda: plain(tmp_path)) == [straight] * 3


def ddp(path, stop=None):
    job = Job(path, save_every=2)
    del job.state["losses"]  # each rank's own, so no other layout could take them over
    job.run = Run(path, job.state, save_every=2)
    result = job.train_until("step", stop) if stop else job.train()
    return result and {**result, "model": bits(job.model.module)}


def test_pinned_ddp_equals_virtual_ranks_and_each_resumes_the_other(five, two, three, tmp_path):
    expected = five.run(ddp, tmp_path / "ddp")[0]
    assert plain(tmp_path / "virtual", 5) == expected
    path = tmp_path / "mixed"
    five.run(ddp, path, 3)
    two.run(lambda: plain(path, 5, stop=7))
    five.run(ddp, path, 11)
    assert files.saved_steps(path)[-1] == 10
    assert three.run(lambda: plain(path, 5)) == [expected] * 3


# torch 2.1's own DDP leaves the ranks with different gradients for a parameter that only a no_sync pass used.
@pytest.mark.parametrize("accumulated", [0, pytest.param(1, marks=pytest.mark.only_in("torch"))])
def test_ddp_with_accumulation_and_unused_parameters_equals_virtual_ranks(three, tmp_path, accumulated):
    def case(virtually):
        dist_repro.init(1)
        net = virtual.Odd()
        optimizer = torch.optim.Adam(net.parameters())
        ranks = VirtualRanks(3, net) if virtually else None
        model = net if virtually else DistributedDataParallel(net, find_unused_parameters=True)
        for _ in Run(tmp_path, {"model": model}).steps(4):
            optimizer.zero_grad()
            for _ in range(2):
                for _ in ranks.each() if virtually else [None]:
                    with torch.enable_grad() if virtually else model.no_sync():
                        for _ in range(accumulated):
                            model(torch.randn(4, 8)).square().sum().backward()
                    model(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()
        return bits(net)

    assert three.run(case, False)[0] == case(True)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("accumulation", "GAN") else pytest.mark.slow) for name in virtual.LOOPS],
)
def test_real_loops(two, five, tmp_path, name):
    alone = virtual.LOOPS[name](tmp_path / "1")
    assert two.run(lambda: virtual.LOOPS[name](tmp_path / "2")) == [alone] * 2
    if name != "torch.compile":  # every process would compile
        assert five.run(lambda: virtual.LOOPS[name](tmp_path / "5")) == [alone] * 5
    assert all(tensor.isfinite().all() for tensor in dist_repro.load(tmp_path / "1")["model0"].values())
    if name == "plateau":
        assert float(alone["optimizer0"]["param_groups"][1][0]["lr"]) < 0.01
    if name == "autocast and GradScaler" and alone["scaler"]:
        assert alone["scaler"]["scale"] == "16384.0"


def test_evaluation_between_steps_counts_each_sample_once(three):
    def case():
        dist_repro.init(1)
        ranks, total, noise = VirtualRanks(7, nn.Linear(1, 1)), [], []
        for batch in DataLoader(range(10), virtual_ranks=7, pad=False):
            mean = None
            for x in ranks.each(batch):
                mean, drawn = ranks.mean(x.sum()), ranks.mean(torch.rand(()))
            if mean is not None:  # a process may have had no turn
                total.append(float(mean))
                noise.append(float(drawn))
        return total, noise

    assert three.run(case)[0] == case()
    assert case()[0] == [3.0, 8.0] and len(set(case()[1])) == 2


def test_transfers_start_during_the_last_backward_pass(two):
    def case():
        dist_repro.init(1)
        model = nn.Sequential(*(nn.Linear(1100, 1100) for _ in range(4)))
        ranks, transfers, start = VirtualRanks(2, model), [], GroupChannel.start
        with mock.patch.object(GroupChannel, "start", lambda *args: transfers.append(1) or start(*args)):
            for step in range(3):
                transfers.clear()
                if step == 2:  # the last gradient is held back until the others are on their way
                    model[0].weight.register_hook(lambda _: eventually(lambda: len(transfers) >= 5, str) and None)
                for _ in ranks.each():
                    model(torch.ones(1, 1100)).sum().backward()
        return len(transfers)

    assert min(two.run(case)) > 5


def set_up(count=6):
    dist_repro.init(1, timeout=60)
    model = network()
    return model, VirtualRanks(count, model), torch.optim.SGD(model.parameters(), 0.1)


def leave_early(how, who):
    model, ranks, optimizer = set_up()
    for step in range(3):  # by the third, buckets are sent without asking
        before, loop = bits(list(model.parameters())), ranks.each()
        try:
            for _ in loop if how == "held" else ranks.each():
                model(torch.randn(4, 8)).sum().backward()
                if step == 2 and ranks.rank in who:
                    if how == "update":
                        optimizer.step()
                    break
            optimizer.step()
        except ReproError:
            assert bits(list(model.parameters())) == before
            raise


def in_ddp(order):
    model = network()
    wrapper = DistributedDataParallel(model) if order != "later" else None
    ranks = VirtualRanks(6, wrapper if order == "wrapper" else model)
    wrapper = DistributedDataParallel(model)
    list(ranks.each())


def backward_outside():
    model, _ranks, _ = set_up()
    model(torch.randn(4, 8)).sum().backward()


def sparse_on_one_rank():
    model, ranks, _ = set_up()
    for rank in ranks.each():
        nn.functional.embedding(torch.tensor([0]), model[0].weight, sparse=rank == 3).sum().backward()


def loader_with(count, path=None):
    model, ranks, _ = set_up()
    loader = DataLoader(Noisy(99), 4, virtual_ranks=count)
    Run(path, {"model": model, "loader": loader}) if path else list(ranks.each(next(iter(loader))))


BAD = {
    "more processes": (lambda _: set_up(2), "3 processes for 2 virtual ranks"),
    "more processes than the loader's": (lambda _: DataLoader(range(9), virtual_ranks=2), "3 processes for 2"),
    "counts that differ": (lambda _: set_up(6 + dist.get_rank()), "disagree on the number of virtual ranks"),
    "a loader with another count": (lambda _: loader_with(5), "as many virtual ranks"),
    "a loader with none": (lambda _: loader_with(None), "as many virtual ranks"),
    "such a loader in state": (lambda path: loader_with(5, path), "state['model'] has 6, state['loader'] has 5"),
    "a DDP model": (lambda _: in_ddp("wrapper"), "remove the DDP wrapper"),
    "a model inside DDP": (lambda _: in_ddp("inner"), "remove the DDP wrapper"),
    "DDP added later": (lambda _: in_ddp("later"), "remove the DDP wrapper"),
    "SyncBatchNorm": (lambda _: VirtualRanks(6, nn.SyncBatchNorm(2)), "Use BatchNorm or GroupNorm"),
    "a sparse embedding": (lambda _: VirtualRanks(6, nn.Embedding(2, 2, sparse=True)), "sparse=False"),
    "a sparse gradient on one rank": (lambda _: sparse_on_one_rank(), "On process 1: Virtual ranks do not take sparse"),
    "backward outside": (lambda _: backward_outside(), "outside its ranks.each() loop"),
    "break on all": (lambda _: leave_early("break", range(6)), "left early"),
    "break on one": (lambda _: leave_early("break", [2]), "On process 1: A ranks.each() loop was left early"),
    "break in a last turn": (lambda _: leave_early("break", [1]), "On process 0: A ranks.each() loop was left early"),
    "break from a held loop": (lambda _: leave_early("held", [4]), "On process 2: optimizer.step() was called before"),
    "an update inside": (lambda _: leave_early("update", [3]), "Call it after the loop"),
    "a bare mean": (lambda _: set_up()[1].mean(1.0), "needs a list with one value from each turn"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_one_error_on_all_processes(three, tmp_path, name):
    call, message = BAD[name]
    assert message in three.refusal(lambda: dist_repro.init(1) and call(tmp_path))


def test_a_changed_count_on_resume(three, tmp_path):
    plain(tmp_path, 8, stop=3)
    before = files.contents(tmp_path)
    assert "saved on 8 virtual ranks, and this run has 6 virtual ranks" in three.refusal(plain, tmp_path, 6)
    assert files.contents(tmp_path) == before


def test_state_that_differs_by_process_is_named_and_not_dealt_to_others(two, three, tmp_path):
    def case():
        model, ranks, _ = set_up()
        run = Run(tmp_path, {"model": model, "seen": list(ranks.each())})
        run.resume()
        return str(run.save())

    assert "state['seen'] differs between processes" in two.warned(case)[1]
    assert "state['seen'] differs between the 2 processes" in three.refusal(case)
    assert json.loads(files.file_of(tmp_path, 0, "manifest").read_text())["virtual_ranks"] == 6


def test_leaving_a_loop_fails_the_step_even_without_an_update(tmp_path):
    model, ranks, _ = set_up()
    run = Run(tmp_path, {"model": model}, save_every=1)
    with pytest.raises(ReproError, match="left early"), run.step():
        for _ in ranks.each():
            break
    assert files.saved_steps(tmp_path) == []
