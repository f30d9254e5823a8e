"""Faults that only a GPU would show, each reproduced with what a CPU has."""

import gc
import threading

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import dist_repro
from dist_repro import Run
from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.encoding import Decoder, Encoder
from dist_repro.cluster.backends import torch_distributed
from dist_repro.cluster.backends.torch_distributed import broadcast_edges
from dist_repro.state.entries import adapt
from dist_repro.state.registry import Registry
from dist_repro.torch import devices, settings
from dist_repro.torch.reduction import all_reduce, ddp_hook, p2p
from dist_repro.torch.state import tensors
from dist_repro.trace import fingerprints
from tests.harness.cli import diff
from tests.torch.training import bits
from tests.torch.virtual import loops as virtual


def test_a_tensors_device_is_no_difference():
    host = Encoder().encode({"device": torch.ones(2)}, "")
    moved = {**host, "items": [["device", {**host["items"][0][1], "device": "cuda"}]]}
    assert tree_diff.digest(tree_diff.on_host(moved)) == tree_diff.digest(host) != tree_diff.digest(moved)
    assert not list(tree_diff.differences(host, moved, ""))


def test_bucket_views_are_aligned_alike_in_every_step(three):
    def case(pin, views):
        dist_repro.init(1)
        net = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 10))
        model, offsets = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=views), set()
        if pin:
            dist_repro.torch.pin_reduction(model)
        for step in range(4):
            model.zero_grad(set_to_none=step == 1)
            model(torch.randn(3, 8)).square().sum().backward()
            offsets |= {parameter.grad.data_ptr() % 16 for parameter in net.parameters()}
        return offsets, bits([parameter.grad for parameter in net.parameters()])

    assert three.run(case, True, True) == three.run(case, True, False)
    assert three.run(case, False, True)[0][0] != {0}


def test_scratch_shrinks_to_two_buckets(three):
    def case():
        dist_repro.init(1)
        net = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(64)))
        model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.25)
        dist_repro.torch.pin_reduction(model)
        scratch, sizes = ddp_hook._pinned[model]._exchange.scratch, []
        for _ in range(3):
            model(torch.ones(128)).sum().backward()
            sizes.append(sum(block.numel() for block in scratch._free))
        return sizes

    # DDP's first bucket keeps a size of 1 MiB in older releases.
    assert all(sizes[0] > 2 << 20 >= sizes[2] for sizes in three.run(case))


def test_a_devices_first_bucket_goes_in_pieces():
    class Counting(p2p.Channel):
        size, largest = 8, 0

        def start(self, sends, receives):
            self.largest = max(self.largest, sum(tensor.numel() for _, tensor in receives))
            return lambda: None

    channel = Counting()
    for wait in all_reduce.Exchange(channel, 8).average(torch.empty(1 << 26, device="meta")):
        wait()
    assert 0 < channel.largest <= 16 << 20


def test_transfers_of_a_device_end_even_one_at_a_time(three):
    def case():
        class OnDevice(torch.Tensor):
            is_cpu = False

        def one_at_a_time(operations):
            for one in operations:
                one.op(one.tensor.as_subclass(torch.Tensor), one.peer).wait()
            return []

        channel, rank = p2p.GroupChannel(dist.group.WORLD), dist.get_rank()
        sends, receives = (
            [(peer, torch.full((4,), value).as_subclass(OnDevice)) for peer in range(3) if peer != rank]
            for value in (rank, -1)
        )
        channel.direct = True
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "batch_isend_irecv", one_at_a_time)
            channel.start(sends, receives)()
        return all(tensor.tolist() == [peer] * 4 for peer, tensor in receives)

    assert all(three.run(case))


def test_virtual_ranks_keep_gradients_that_a_graph_overwrites():
    static = torch.zeros(1)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(context, weight, value):
            context.value = value
            return weight * value

        @staticmethod
        def backward(context, gradient):
            return static.fill_(context.value).detach(), None

    dist_repro.init(1)
    net = nn.ParameterList([nn.Parameter(torch.ones(1))])
    ranks = dist_repro.torch.VirtualRanks(4, net)
    for _ in ranks.each():
        Graphed.apply(net[0], [1.0, 5.0, 7.0, 11.0][ranks.rank]).backward()
    assert net[0].grad.item() == 6.0


def test_a_resume_writes_into_the_optimizers_own_memory(tmp_path):
    def build(steps):
        dist_repro.init(1)
        net = nn.Linear(2, 2)
        groups = [{"params": [parameter]} for parameter in net.parameters()]
        optimizer = optim.Adam(groups, lr=torch.tensor(0.1), foreach=False)
        for _ in range(steps):
            net(torch.randn(2)).sum().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"].mul_(0.5)
        return Run(tmp_path, {"net": net, "optimizer": optimizer}), optimizer

    def addresses(optimizer):
        tensors = [group["lr"] for group in optimizer.param_groups] + [p.grad for p in optimizer.state]
        return [t.data_ptr() for t in tensors + [v for state in optimizer.state.values() for v in state.values()]]

    run, saved = build(3)
    run.save()
    run, optimizer = build(1)  # as after warming up for a capture
    before = addresses(optimizer)
    run.resume()
    assert (addresses(optimizer), bits(optimizer)) == (before, bits(saved))


def test_state_that_torch_keeps_on_the_host_comes_back_there():
    def entry():
        return adapt("optimizer", optim.NAdam([nn.Parameter(torch.ones(2, device="meta"))]))

    saved, fresh = entry(), entry()
    (parameter,) = saved.target.param_groups[0]["params"]
    saved.target.state[parameter] = {"step": torch.ones(()), "mu_product": torch.ones(()), "exp_avg": parameter.data}
    fresh.load(saved.state(), saved.notes(), exact=True)
    (state,) = fresh.target.state.values()
    assert (state["mu_product"].device.type, state["exp_avg"].device.type) == ("cpu", "meta")


@pytest.mark.parametrize("size", [2, 3, 24, 64, 1000])
def test_a_broadcast_sends_each_host_one_copy(size):
    edges = {edge for rank in range(size) for edge in broadcast_edges(rank, size)}
    assert sorted(receiver for _, receiver in edges) == list(range(1, size))
    assert sorted(to // 8 for start, to in edges if start // 8 != to // 8) == list(range(1, -(-size // 8)))
    assert all(next(broadcast_edges(rank, size))[1] == rank for rank in range(1, size))


def test_a_dropped_run_writes_the_steps_that_were_on_their_way(tmp_path, monkeypatch):
    class Late:
        def ready(self):
            return False

        def result(self):
            return 1

    def train(path):
        dist_repro.init(1)
        run = Run(path, {})
        for _ in run.steps(3):
            run.log(loss=1)

    train(tmp_path / "host")
    monkeypatch.setattr(fingerprints, "loggable", lambda value: Late())
    train(tmp_path / "device")
    gc.collect()
    assert diff(tmp_path / "host", tmp_path / "device")["steps"] == 3


@pytest.mark.only_in("torch", "newest-torch")
def test_new_memory_is_filled_only_under_verify(monkeypatch):
    dist_repro.init(1)
    assert not torch.utils.deterministic.fill_uninitialized_memory
    dist_repro.set_deterministic(False)
    assert torch.utils.deterministic.fill_uninitialized_memory
    monkeypatch.setattr("dist_repro.process.overrides.current", object)
    dist_repro.set_deterministic(True)
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_a_restore_goes_to_the_device_that_the_state_is_on(tmp_path, monkeypatch):
    """Saved tensors are labelled as on a GPU, and `meta` stands in for the one that the model is on."""
    encode = tensors.encode

    def labelled(value, encoder, path):
        node = encode(value, encoder, path)
        encoder.devices["cuda"] = torch.device("meta")
        return node and {**node, "device": "cuda"}

    monkeypatch.setattr(tensors, "encode", labelled)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    dist_repro.init(1)
    registry = Registry({"model": nn.Linear(1, 1), "averages": {}}, ())
    registry.encode(Encoder())
    node = (encoder := Encoder()).encode(torch.ones(2), "")
    decoder = Decoder(encoder.blobs)
    decoder.to_device, decoder.devices = True, registry.devices("averages")
    assert decoder.decode(node).is_meta


@pytest.mark.only_in("torch", "newest-torch")
@pytest.mark.slow
def test_a_large_job_connects_only_the_pairs_that_it_uses(launch, tmp_path):
    def job(lazy_from, dies=None):
        torch_distributed.LAZY_FROM = lazy_from
        rank = dist_repro.init(1, timeout=20).rank
        sockets = len(psutil.Process().net_connections("tcp"))
        return sockets, virtual.plain(tmp_path / f"{lazy_from}{dies}", 5, kill=3 if rank == dies else None)

    eager, lazy = ([leg.value for leg in launch(5, job, lazy_from)] for lazy_from in (6, 5))
    assert [result for _, result in lazy] == [result for _, result in eager] and lazy[3][0] < eager[3][0]
    assert all("ReproError" in leg.error for leg in launch(5, job, 5, 4)[:4])


def test_a_group_of_nccl_that_came_before_init_is_noted(launch):
    def job(early):
        if not early:
            dist_repro.init(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "is_initialized", lambda: True)
            patch.setattr(dist, "get_backend_config", lambda group: "cpu:gloo,cuda:nccl")
            dist_repro.set_deterministic(True)
        return settings.nccl_came_first()

    assert [launch(1, job, early)[0].value for early in (True, False)] == [True, False]


@pytest.mark.parametrize("asked", [None, "gloo", "cpu:gloo,cuda:gloo"])
def test_gloo_is_known_under_each_of_its_names(launch, asked):
    def job():
        dist.init_process_group(asked)
        dist.all_gather_object([0, 0], 0)  # or rank 0 may exit with the store while the other is still connecting
        direct = p2p.GroupChannel(dist.group.WORLD).direct
        return devices.backends()["cpu"], direct == settings.uses_nccl() == (asked is None and dist.is_nccl_available())

    assert [leg.value for leg in launch(2, job)] == [("gloo", True)] * 2


def test_nccl_is_known_where_the_script_has_named_no_backend(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda group=None: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    assert settings.uses_nccl() and devices.carried_directly() == {"cuda"}


def test_a_run_on_another_thread_pins_the_compiler_there(tmp_path):
    def train():
        Run(tmp_path, {}, stop_on=())
        seen.append(torch._dynamo.config.automatic_dynamic_shapes)

    dist_repro.init(1)
    seen, thread = [], threading.Thread(target=train)
    thread.start()
    thread.join()
    assert seen == [False]
