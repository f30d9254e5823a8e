"""The CUDA logic against a fake. test_gpu.py makes the same claims on a real device."""

import os
from contextlib import nullcontext

import pytest
import torch

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.torch import DataLoader, generators
from tests.torch.datasets import Draws, rows
from tests.torch.fake_cuda import FakeCuda


@pytest.fixture
def new_process(monkeypatch):
    """Call it for a CUDA that has not started."""

    def start():
        monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
        cuda = FakeCuda().install(monkeypatch)
        generators.accelerators.cache_clear()
        dist_repro.set_deterministic(False)
        return cuda

    yield start
    generators.accelerators.cache_clear()
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)


def test_nothing_starts_cuda(new_process, tmp_path):
    cuda = new_process()
    dist_repro.init(1)
    run = Run(tmp_path, {}, save_every=1)
    with run.step(), dist_repro.shared("a"), dist_repro.isolate_rng():
        dist_repro.restore_rng_state(dist_repro.gather_rng_state())
    run.resume()
    assert not cuda.is_initialized()


def test_the_stream_depends_on_neither_the_device_nor_when_cuda_starts(new_process, tmp_path):
    def stream(device, early, seed=1):
        cuda = new_process()
        dist_repro.init(seed)
        if early:
            cuda.set_device(device)
        drawn = [cuda.draw(device) for _ in Run(tmp_path, {}).steps(2)]
        assert cuda.awake == {device}
        return drawn

    assert stream(0, True) == stream(3, True) == stream(2, False) != stream(0, True, seed=2)
    assert len(set(stream(0, True))) == 2


@pytest.mark.parametrize("block", [lambda: dist_repro.shared("setup"), dist_repro.isolate_rng])
@pytest.mark.parametrize("started", [False, True])
def test_the_outer_stream_returns_even_if_cuda_starts_inside(new_process, block, started):
    def outer(enter):
        cuda = new_process()
        dist_repro.init(1)
        if started:
            cuda.draw()
        if enter:
            with block():
                cuda.draw()
        return cuda.draw()

    assert outer(True) == outer(False)


@pytest.mark.parametrize("set_device", [True, False])
def test_a_restored_state_beats_the_queued_seed_on_whichever_device(new_process, set_device):
    cuda = new_process()
    dist_repro.init(1)
    if set_device:
        cuda.set_device(2)
    cuda.draw(2)
    state, raw = dist_repro.gather_rng_state(), cuda.get_rng_state(2)
    expected = cuda.draw(2)
    assert cuda.awake == {2}

    cuda = new_process()
    dist_repro.init(1)
    dist_repro.restore_rng_state(state)
    assert cuda.draw(1) == expected
    assert cuda.awake == {1}

    cuda = new_process()  # the control
    dist_repro.init(1)
    torch.cuda.set_rng_state(raw)
    assert cuda.draw() != expected


def test_isolation_can_be_limited_to_devices(new_process):
    cuda = new_process()
    dist_repro.init(1)
    cuda.init()
    with dist_repro.isolate_rng(devices=[1, "cuda:2"]):
        inside = [cuda.draw(device) for device in range(3)]
    assert [cuda.draw(device) == inside[device] for device in range(3)] == [False, True, True]


def test_loading_data_leaves_cuda_alone(new_process):
    cuda = new_process()
    dist_repro.init(1)
    first = cuda.draw()
    alone = rows(DataLoader(Draws(3)))
    assert cuda.draw() == (first[0], 8)

    def forked(worker_id):
        cuda.forked = True
        dist_repro.worker_init(worker_id)
        with dist_repro.isolate_rng():
            dist_repro.set_rng_state(dist_repro.get_rng_state())

    assert rows(DataLoader(Draws(3), num_workers=1, worker_init_fn=forked, multiprocessing_context="fork")) == alone


def test_the_workspace_is_set_after_set_device_too(new_process):
    new_process().init()
    with pytest.warns(ReproWarning, match="may be too late") if torch.__version__ < "2.10" else nullcontext():
        dist_repro.init(1)
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


def test_the_workspace_never_changes_under_a_running_cuda(new_process):
    cuda = new_process()
    dist_repro.init(1)
    cuda.init()
    dist_repro.set_deterministic(False)
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert dist_repro.environment()["gpu"] == "Fake, 7 multiprocessors"


def test_keying_during_graph_capture_is_refused(new_process):
    cuda = new_process()
    dist_repro.init(1)
    cuda.init()
    cuda.capturing = True
    with pytest.raises(ReproError, match="CUDA graph"), dist_repro.shared("a"):
        pass


def test_a_save_waits_for_the_devices_in_use_and_a_step_for_none(new_process, tmp_path):
    """The variables are also looked at in a launch's first steps, and as its first epoch ends."""
    cuda, waits = new_process(), []
    dist_repro.init(1)
    loader = dist_repro.torch.DataLoader(range(10))
    with Run(tmp_path, {"loader": loader}, save_every=25) as run:
        for _ in run.epochs(3):
            for _ in run.steps(loader):
                cuda.draw(2)
                waits.append(len(cuda.waits))
    assert set(cuda.waits) == {2}
    assert [step for step in range(3, 30) if waits[step] > waits[step - 1]] == [10, 25]
