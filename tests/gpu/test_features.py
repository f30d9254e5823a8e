"""Mixed precision, CUDA graphs, compilation and FSDP2."""

import warnings
from contextlib import suppress

import pytest
import torch
from torch import nn

import dist_repro
from dist_repro.torch import VirtualRanks
from tests.checkpoint.with_torch import test_layouts
from tests.harness.device import DEVICE
from tests.torch.sharded import Sharded
from tests.torch.state import test_state
from tests.torch.trace import test_trace
from tests.torch.training import Job, Stop, bits, network


def test_fingerprints_see_every_bit(alone):
    alone.run(lambda: test_trace.test_the_fingerprint_for_devices_sees_every_bit(DEVICE))


def test_slices_keep_their_layout(alone):
    alone.run(test_layouts.test_any_view_computes_as_before, 300)
    alone.run(test_layouts.test_many_rows_keep_their_offsets)


def test_a_grad_scaler(alone, tmp_path):
    (final,) = alone.run(lambda: test_state.check_resume(tmp_path, lambda: test_state.scaled_training(DEVICE)))
    assert final["scaler"]["scale"] == "32768.0"


def captured(update):
    """Warm a function up, and return what replays it."""
    if DEVICE == "cpu":
        update()
        return update
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            update()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        update()
    return graph.replay


def test_a_graph_with_a_learning_rate_on_the_device_resumes(alone, tmp_path):
    def train(path, total, *, graphed):
        dist_repro.init(1)
        net, x, rate = network().to(DEVICE), torch.randn(4, 8, device=DEVICE), torch.tensor(0.1, device=DEVICE)
        optimizer = torch.optim.Adam(net.parameters(), rate, capturable=DEVICE == "cuda", foreach=False)

        def update():
            optimizer.zero_grad(set_to_none=False)
            net(x).square().sum().backward()
            optimizer.step()

        replay = captured(update) if graphed else update
        run = dist_repro.Run(path, {"net": net, "optimizer": optimizer}, save_every=3)
        run.resume()
        for _ in run.steps(total):
            x.normal_()
            replay()
            rate.mul_(0.5)
        return bits([net, optimizer])

    def case(graphed):
        straight = train(tmp_path / f"straight{graphed}", 8, graphed=graphed)
        return [train(tmp_path / str(graphed), total, graphed=graphed) == straight for total in (5, 8)]

    assert alone.run(case, False) == alone.run(case, True) == [[False, True]]


def test_virtual_ranks_average_the_gradients_of_a_graphed_model(alone):
    def gradients(graphed):
        dist_repro.init(1)
        net, inputs = nn.Linear(8, 8).to(DEVICE), torch.randn(4, 2, 8, device=DEVICE)
        if graphed and DEVICE == "cuda":
            net = torch.cuda.make_graphed_callables(net, (inputs[0].clone(),))
        ranks = VirtualRanks(4, net)
        for rank in ranks.each():
            net(inputs[rank]).square().sum().backward()
        return bits([parameter.grad for parameter in net.parameters()])

    assert alone.run(gradients, True) == alone.run(gradients, False)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is not covered: its public form needs torch 2.6")
def test_fsdp_resumes_exactly(group_of_one, tmp_path):
    def launch():
        from torch.distributed.tensor import _random

        straight = Sharded(tmp_path / "straight", device=DEVICE).train(12)
        Sharded(tmp_path / "run", device=DEVICE, save_every=3, background=True).train(8)
        assert DEVICE == "cpu" or _random._rng_tracker is not None
        return Sharded(tmp_path / "run", device=DEVICE).train(12) == straight

    assert group_of_one.run(launch) == [True]


def test_a_compiled_model_resumes(group_of_one, tmp_path):
    def job(name, **options):
        torch.compiler.reset()  # as in a new process
        backend = "inductor" if DEVICE == "cuda" else "aot_eager"
        return Job(tmp_path / name, device=DEVICE, net=lambda: torch.compile(network(), backend=backend), **options)

    straight = group_of_one.run(lambda: job("a").train())
    group_of_one.run(lambda: job("b", save_every=4).train_until("step", 6))  # its first batch will be the short one
    assert group_of_one.run(lambda: job("b").train()) == straight


def test_a_model_that_moves_to_the_card_after_the_resume_is_not_told_as_changed(alone, tmp_path):
    def train(stop):
        dist_repro.init(1)
        run = dist_repro.Run(tmp_path, {"model": (net := network())}, save_every=1)
        run.resume()
        net.to(DEVICE)
        with warnings.catch_warnings(record=True) as caught, suppress(Stop):
            warnings.simplefilter("always")
            for step in run.steps(range(4)):
                if step == stop:
                    raise Stop
        return run.steps_done, [str(one.message) for one in caught if "The script changed" in str(one.message)]

    assert alone.run(lambda: [train(2), train(None)][1]) == [(4, [])]
