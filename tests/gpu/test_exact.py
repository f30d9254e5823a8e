"""Real CUDA, on one card or more. CUDA starts only in child processes, so that other tests can still fork."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from dist_repro.torch import DataLoader
from tests.harness.pool import Pool
from tests.harness.processes import python, torchrun
from tests.torch import test_reduction, test_state, virtual
from tests.torch.datasets import Draws, rows
from tests.torch.training import Job, network

pytestmark = pytest.mark.gpu


def gpu_pool(backend, size):
    def set_up():
        job = dist_repro.init(0)
        torch.cuda.set_device(job.local_rank % torch.cuda.device_count())
        dist.init_process_group(backend)
        return job.rank

    return Pool(lambda: torchrun(size), size, set_up)


@pytest.fixture(scope="module", params=["gloo", "nccl"])
def gpus(request):
    """gloo lets 3 ranks share a card. NCCL needs one for each."""
    pool = gpu_pool(request.param, 3 if request.param == "gloo" else min(3, torch.cuda.device_count()))
    yield pool
    pool.close()


def test_the_lazy_start():
    python("""
        import torch, dist_repro
        def draw(): return torch.rand(4, device="cuda").tolist()
        dist_repro.init(1)
        with dist_repro.isolate_rng():
            dist_repro.gather_rng_state()
        assert not torch.cuda.is_initialized()
        with dist_repro.shared("setup"):
            inner = draw()
        outer = draw()
        dist_repro.init(1)
        with dist_repro.shared("setup"):
            assert draw() == inner
        assert draw() == outer != inner
        assert not any(map(torch._C._cuda_hasPrimaryContext, range(1, torch.cuda.device_count())))
    """).finish()


def test_a_state_restores_before_cuda_has_started(tmp_path):
    start = "import sys, torch, dist_repro; dist_repro.init(1)\n"
    save = "torch.rand(9, device='cuda'); torch.save(dist_repro.gather_rng_state(), sys.argv[1])\n"
    load = "dist_repro.restore_rng_state(torch.load(sys.argv[1], weights_only=True, map_location='cuda'))\n"
    draw = "print(torch.rand(4, device='cuda').tolist())"
    saved, loaded, control = (
        python(start + middle + draw, tmp_path / "rng.pt").finish().splitlines()[-1] for middle in (save, load, "")
    )
    assert saved == loaded != control


def test_a_late_init_still_allows_matrix_products():
    code = (
        "import torch, dist_repro; torch.cuda.set_device(0); dist_repro.init(1); x = torch.eye(9).cuda(); print(x @ x)"
    )
    assert "device='cuda:0'" in python(code, env={"CUBLAS_WORKSPACE_CONFIG": None}).finish()


class Layers(nn.Module):
    """A cuDNN convolution, a cuDNN RNN with its hidden dropout state, and attention."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(1, 16, 3, padding=1), nn.BatchNorm1d(16))
        self.rnn = nn.LSTM(16, 16, num_layers=2, dropout=0.3, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.attention(self.rnn(self.convolution(x[:, None]).transpose(1, 2))[0]).mean(1)[:, :4]


def test_a_resume_equals_straight(gpus, tmp_path):
    straight = gpus.run(lambda: Job(tmp_path / "a", device="cuda", net=Layers).train())
    gpus.run(lambda: Job(tmp_path / "b", device="cuda", net=Layers, save_every=7).train_until("step", 8))
    assert gpus.run(lambda: Job(tmp_path / "b", device="cuda", net=Layers, workers=2).train()) == straight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_pinned_reduction(gpus, dtype):
    def case():
        expected = [test_reduction.expected(dist.get_world_size(), dtype, "cuda")] * 3
        return all(test_reduction.reduced(dtype, size, device="cuda") == expected for size in (1e-6, 25))

    assert all(gpus.run(case))


def test_masks_differ_by_rank_and_forked_workers_pin_memory(gpus):
    def case():
        dist_repro.init(1)
        mask = tuple(nn.functional.dropout(torch.ones(64, device="cuda")).tolist())
        batches = list(DataLoader(Draws(6), num_workers=2, pin_memory=True, multiprocessing_context="fork"))
        assert all(batch.is_pinned() for batch in batches)
        assert rows(batches) == rows(DataLoader(Draws(6)))
        return mask

    masks = gpus.run(case)
    assert len(set(masks)) == len(masks)


def test_virtual_ranks(gpus, tmp_path):
    alone = gpu_pool("gloo", 1)
    (expected,) = alone.run(lambda: virtual.plain(tmp_path / "alone", device="cuda"))
    alone.close()
    assert all(result == expected for result in gpus.run(lambda: virtual.plain(tmp_path / "all", device="cuda")))


def test_a_grad_scaler(tmp_path):
    pool = gpu_pool("gloo", 1)
    (final,) = pool.run(lambda: test_state.check_resume(tmp_path, lambda: test_state.scaled_training("cuda")))
    pool.close()
    assert final["scaler"]["scale"] == "32768.0"


def test_a_compiled_model_resumes(gpus, tmp_path):
    def job(name, **options):
        torch.compiler.reset()  # as in a new process
        return Job(tmp_path / name, device="cuda", net=lambda: torch.compile(network()), **options)

    straight = gpus.run(lambda: job("a").train())
    gpus.run(lambda: job("b", save_every=4).train_until("step", 6))  # its first batch will be the short one
    assert gpus.run(lambda: job("b").train()) == straight
