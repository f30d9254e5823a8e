"""CUDA's lazy start."""

import pytest

from tests.harness.processes import python

pytestmark = pytest.mark.gpu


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
