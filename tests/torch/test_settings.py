import json
import os
from unittest import mock

import pytest
import torch
import torch._dynamo.config

import dist_repro
from dist_repro import ReproWarning
from tests.harness.processes import python


def switches():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
        torch._dynamo.config.automatic_dynamic_shapes,
        torch.get_num_threads(),
    )


def test_on_sets_everything_and_off_puts_it_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = switches(), dict(os.environ)
    dist_repro.init(1)
    dist_repro.set_deterministic(True)
    assert switches() == (True, False, True, False, False, 1)
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    dist_repro.set_deterministic(False)
    assert (switches(), dict(os.environ)) == before
    dist_repro.init(1, deterministic=False)
    assert switches() == before[0]


def test_strict_mode_raises_and_warn_mode_claims_nothing():
    def nondeterministic():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    dist_repro.init(1)
    with pytest.raises(RuntimeError, match="deterministic"):
        nondeterministic()
    with pytest.warns(ReproWarning, match="results may differ"):
        dist_repro.init(1, deterministic="warn")
    with pytest.warns(UserWarning, match="does not have a deterministic"):
        nondeterministic()
    assert dist_repro.environment()["deterministic"] == "warn"


def test_a_users_workspace_is_kept_and_a_bad_one_is_named(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    dist_repro.init(1)
    assert dist_repro.environment()["CUBLAS_WORKSPACE_CONFIG"] == ":16:8"
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0")
    with pytest.warns(ReproWarning, match="':0:0'"):
        dist_repro.init(1)


def test_the_thread_count_that_a_launcher_leaves_does_not_reach_the_bits(monkeypatch):
    def total(threads, settle):
        dist_repro.set_deterministic(False)
        torch.set_num_threads(threads)
        dist_repro.init(1, deterministic=settle)
        return [torch.randn(1_000_000).sum().item() for _ in range(5)]

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert total(1, True) == total(2, True)
    assert total(1, False) != total(2, False)


@pytest.mark.slow
def test_tf32_is_recorded_through_either_interface():
    output = python("""
        import json, torch, dist_repro
        def seen(): return [dist_repro.environment()[n] for n in ("cuda.matmul.tf32", "cudnn.conv.tf32")]
        dist_repro.init(1)
        log = [seen()]
        torch.set_float32_matmul_precision("high")
        log.append(seen())
        if hasattr(torch.backends, "fp32_precision"):
            torch.backends.cudnn.conv.fp32_precision = "ieee"
        else:
            torch.backends.cudnn.allow_tf32 = False
        print(json.dumps([*log, seen()]))
    """).finish()
    assert json.loads(output.splitlines()[-1]) == [[False, True], [True, True], [True, False]]


def test_vector_math_is_first_called_on_one_element():
    with mock.patch.object(torch, "sqrt", wraps=torch.sqrt) as sqrt:
        dist_repro.init(1)
    assert {(call.args[0].numel(), call.args[0].dtype) for call in sqrt.call_args_list} == {
        (1, torch.float32),
        (1, torch.float64),
    }


TURNED_OFF = {
    "benchmark": lambda: setattr(torch.backends.cudnn, "benchmark", True),
    "deterministic": lambda: setattr(torch.backends.cudnn, "deterministic", False),
    "set_flags": lambda: torch.backends.cudnn.set_flags(_benchmark=True, _deterministic=False),
    "algorithms": lambda: torch.use_deterministic_algorithms(False),
    "warn_only": lambda: torch.use_deterministic_algorithms(True, warn_only=True),
}


@pytest.mark.parametrize("name", TURNED_OFF)
def test_a_switch_that_the_script_turns_off_is_on_in_every_step(name):
    dist_repro.init(1)
    wanted, run = switches(), dist_repro.Run(None, {})
    TURNED_OFF[name]()
    for _ in run.steps(2):
        assert switches() == wanted
        TURNED_OFF[name]()


@pytest.mark.parametrize("name", ["benchmark", "deterministic", "algorithms", "warn_only"])
def test_without_a_run_it_is_on_by_the_first_update(name):
    dist_repro.init(1)
    wanted = switches()
    TURNED_OFF[name]()
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step()
    assert switches() == wanted


def test_gradients_that_cuda_has_computed_without_it_are_refused(monkeypatch):
    dist_repro.init(1)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        optimizer.step()
        TURNED_OFF["algorithms"]()
        with pytest.raises(dist_repro.ReproError, match="turned off"):
            optimizer.step()


def test_a_script_that_gives_exactness_up_has_its_switches_back(monkeypatch):
    dist_repro.init(1)
    dist_repro.set_deterministic(False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for _ in dist_repro.Run(None, {}).steps(1):
        assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()
