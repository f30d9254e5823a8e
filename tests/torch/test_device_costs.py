"""What the paths for a GPU cost, in counts that are the same on any device."""

import contextlib
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dist_repro
from dist_repro import Run
from dist_repro.torch import VirtualRanks, checksums, clip_grad_norm_, devices
from dist_repro.torch.reduction import all_reduce, p2p
from dist_repro.torch.state import tensors
from dist_repro.torch.trace import probe, tensor_fingerprints
from tests.harness.cli import diff
from tests.harness.device import DEVICE, gpu_paths
from tests.torch.training import Job, bits

SYNCS = {"_local_scalar_dense", "equal", "nonzero"}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__.partition(".")[0]] += 1
        return function(*args, **(kwargs or {}))


def deep():
    """300 tensors."""
    return nn.Sequential(*(nn.Linear(9, 9) for _ in range(150))).to(DEVICE)


@pytest.mark.parametrize("kind", ["ddp", "virtual"])
def test_the_trace_adds_under_a_call_for_each_tensor_and_no_sync(three, tmp_path, kind):
    def count(trace):
        dist_repro.init(1)
        net, x = deep(), torch.ones(2, 9, device=DEVICE)
        model, ranks = (DistributedDataParallel(net), None) if kind == "ddp" else (net, VirtualRanks(3, net))
        run = Run(tmp_path / str(trace), {"model": model}, trace=trace)
        for _ in range(4):
            with Calls() as calls, run.step():
                model.zero_grad()
                for _ in ranks.each() if ranks else [0]:
                    loss = model(x).sum()
                    loss.backward()
                    run.log(loss=loss)
        return calls.names

    def case():
        with gpu_paths():
            return count(True) - count(False)

    for added in three.run(case):
        assert 0 < sum(added.values()) <= 40 and not added.keys() & SYNCS, added


@pytest.mark.parametrize(("width", "count"), [(1024, 6), (512, 40)])
def test_the_trace_keeps_no_more_than_a_buffer_of_gradients_that_torch_has_let_go(one, tmp_path, width, count):
    """As with an optimizer in the backward pass. The gradients have 4 MiB or 1 MiB."""

    def train(name):
        dist_repro.init(1)
        net = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))).to(DEVICE)
        freed, held = [], []

        def let_go(parameter):
            freed.append(weakref.ref(parameter.grad))
            parameter.grad = None
            held.append(sum(gradient().nbytes for gradient in freed if gradient() is not None))

        for _ in Run(tmp_path / name, {"model": net}).steps(1):
            for parameter in net.parameters():
                parameter.register_post_accumulate_grad_hook(let_go)
            net(torch.ones(1, width, device=DEVICE)).sum().backward()
        return max(held)

    def case():
        with gpu_paths() as patch:
            held = train("grouped")
            patch.setattr(probe, "_left_alone_in_backward", lambda *_: set())
            train("at once")
        return held

    assert one.run(case) == [0 if width == 1024 else 16 << 20]
    assert diff(tmp_path / "grouped", tmp_path / "at once")["verdict"] == "identical"


def test_clipping_makes_no_call_for_each_tensor_and_no_sync(one):
    def count(layers):
        parameters = list(deep()[:layers].parameters())
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        with gpu_paths(), Calls() as calls:
            clip_grad_norm_(parameters, 1)
        return calls.names

    (few,), (many,) = one.run(count, 5), one.run(count, 150)
    assert few == many and sum(many.values()) < 80 and not many.keys() & SYNCS, many


def odd_tensors():
    generator = torch.Generator().manual_seed(0)
    sizes = [(), (1,), (3,), (7, 5), (512,), (8192,), (8193,), *[(900_000,)] * 5, (1_100_001,)]
    values = [torch.randn(size, generator=generator).to(DEVICE) for size in sizes]
    return [*values, values[3].t(), values[2].bfloat16(), values[5].double(), values[5][1:], values[4] > 0]


def test_a_fingerprint_is_the_same_alone_and_in_a_group(three):
    def case():
        group, values = tensor_fingerprints.Group(), odd_tensors()
        members = list(map(group.add, values))
        group.close()
        return [one.result() for one in members], [tensor_fingerprints.on_device(one).result() for one in values]

    together, alone = three.run(case)[0]
    assert together == alone and len(set(alone)) == len(alone)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(self[1], checkpoint(self[0], x, use_reentrant=True), use_reentrant=True))


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}], ids=str)
def test_gradients_that_wait_for_a_group_are_still_the_ranks_own(three, tmp_path, options):
    def train(name):
        dist_repro.init(1)
        model = DistributedDataParallel(Checkpointed(*(nn.Linear(8, 8) for _ in range(3))).to(DEVICE), **options)
        for step in Run(tmp_path / name, {"model": model}).steps(5):
            model.zero_grad(set_to_none=step < 2)
            model(torch.randn(2, 8, device=DEVICE, requires_grad=True)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def case():
        with gpu_paths() as patch:
            train("grouped")
            patch.setattr(probe, "_left_alone_in_backward", lambda *_: set())
            train("at once")

    three.run(case)
    assert [diff(tmp_path / "grouped", tmp_path / "at once")[name] for name in ("verdict", "steps")] == ["identical", 5]


def test_a_signature_tells_apart_what_column_sums_cannot(three):
    def case():
        rows = torch.randn(3000, 2048, device=DEVICE)
        flipped, last = rows.clone(), rows.clone()
        flipped[:2, 1] *= -1
        last[-1, -1] = 0
        variants = [rows, rows.roll(1, 0), rows.roll(512, 1), flipped, last, *(rows.new_zeros(n) for n in (1, 2))]
        assert torch.equal(checksums.column_sums(rows), checksums.column_sums(variants[1]))
        assert checksums.signature(rows) == checksums.signature(rows.clone())
        return [checksums.signature(one) for one in [*variants, *odd_tensors()]]

    signatures = three.run(case)[0]
    assert len(set(signatures)) == len(signatures)


def counting_bytes(patch):
    """The sizes of the tensors that reach the host, and the addresses that they are copied to."""
    sizes, places, raw_bytes, copy_to = [], [], tensors.raw_bytes, tensors._copy_to

    def read(tensor):
        sizes.append(tensor.nbytes * (tensor.device.type == DEVICE and tensor.nbytes > 64))
        return raw_bytes(tensor)

    def copy(tensor, place):
        sizes.append(tensor.nbytes)
        places.append(torch.frombuffer(place, dtype=torch.uint8).data_ptr())
        copy_to(tensor, place)

    patch.setattr(tensors, "raw_bytes", read)
    patch.setattr(tensors, "_copy_to", copy)
    return sizes, places


@pytest.mark.parametrize("background", [False, True])
def test_a_save_moves_each_byte_once_on_the_rank_that_writes_it(three, tmp_path, background):
    def state():
        rank = dist_repro.init(1).rank
        with dist_repro.shared("setup"):
            common = torch.randn(4, 1000, device=DEVICE)
        # The ranks' own tensors hold the same rows in other orders, and ranks 1 and 2 have one in common.
        return {"common": common, "own": common[:, :512].roll(rank, 0), "two": common[0] + (rank > 0) + 1}

    def case():
        with gpu_paths() as patch:
            run = Run(tmp_path / "device", saved := state())
            run.resume()
            sizes, places = counting_bytes(patch)
            for _ in range(2):
                run.save(background=background)
            run.close()
        moved, expected = sum(sizes) // 2, bits(saved)
        with gpu_paths():
            blank = {name: torch.zeros_like(value) for name, value in saved.items()}
            Run(tmp_path / "device", blank).resume()
        return moved, places[: len(places) // 2] == places[len(places) // 2 :], bits(blank) == expected

    assert three.run(case) == [(16000 + 8192 + 4000, True, True), *[(8192 + 4000, True, True)] * 2]


def test_a_save_by_signatures_writes_the_same_arrays(three, tmp_path):
    def train(name):
        job = Job(tmp_path / name, device=DEVICE, save_every=4, background=True)
        job.train()
        job.run.close()  # waits for the last save

    def case():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "is_gpu", lambda tensor: False)
            train("read")
        with gpu_paths():
            train("signed")

    three.run(case)
    names = [sorted(path.name for path in (tmp_path / run).rglob("tensors-*")) for run in ("read", "signed")]
    assert names[0] == names[1] != []


def test_virtual_ranks_work_on_many_tensors_at_once(three):
    def case():
        dist_repro.init(1)
        net = nn.Sequential(*(nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9)) for _ in range(75))).to(DEVICE)
        ranks, x = VirtualRanks(6, net), torch.randn(4, 9, device=DEVICE)
        with gpu_paths():
            for _ in range(3):
                net.zero_grad()
                with Calls() as calls:
                    for _ in ranks.each():
                        net(x).sum().backward()
        net.zero_grad()
        with Calls() as own:
            for _ in range(2):
                torch.autograd.grad(net(x).sum(), list(net.parameters()))
        return calls.names - own.names

    for added in three.run(case):
        assert all(added[name] <= 20 for name in ("copy_", "add_", "sum")) and not added.keys() & SYNCS, added


class FakeStream:
    def __init__(self, name, log):
        self.name, self._log = name, log

    def wait_stream(self, other):
        self._log.append(f"{self.name} waits for {other.name}")


def test_the_reduction_waits_on_a_stream_of_its_own(monkeypatch):
    log = []
    main, side = FakeStream("main", log), FakeStream("side", log)
    current = [main]

    @contextlib.contextmanager
    def switch(stream):
        current.append(stream)
        yield
        current.pop()

    class Logging(p2p.Channel):
        size = 3

        def start(self, sends, receives):
            assert current[-1] is side
            return lambda: log.append(f"{current[-1].name} waits for a peer")

    monkeypatch.setattr(devices, "side_stream", lambda device: side)
    monkeypatch.setattr(devices, "current_stream", lambda device: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", switch)
    exchange = all_reduce.Exchange(Logging(), 3)
    pipeline = exchange.pipeline(on_host=False)
    for _ in range(3):
        pipeline.add(exchange.average(bucket := torch.empty(999, device="meta")), bucket.device)
    pipeline.finish()
    assert Counter(log[:-1]) == {"side waits for main": 3, "side waits for a peer": 6}
    assert log[-1] == "main waits for side"


def test_every_peer_is_met_before_the_first_backward_pass(three, tmp_path):
    def case():
        dist_repro.init(1)
        model, met, warm_up = DistributedDataParallel(nn.Linear(2, 2)), {}, all_reduce.Exchange.warm_up

        def record(channel, sends, receives):
            met.update({peer: tensor.numel() for peer, tensor in sends})
            return lambda: None

        def on_a_device(exchange, device):
            exchange._channel.direct = True
            warm_up(exchange, torch.device("meta"))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(p2p.GroupChannel, "start", record)
            patch.setattr(all_reduce.Exchange, "warm_up", on_a_device)
            with Run(tmp_path, {"model": model}).step():
                return sorted([*met, dist.get_rank()]), min(met.values()) > 16 << 20

    assert three.run(case) == [([0, 1, 2], True)] * 3
