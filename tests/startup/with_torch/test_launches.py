"""Whole launches: start-up orders, restarts, absent ranks and real kills."""

import json
import re
import sys

import pytest

import dist_repro
from tests.harness import files
from tests.harness.processes import ROOT, Process, by_hand, forking, free_port, python, script, torchrun
from tests.torch.training import Job, draws

pytestmark = pytest.mark.slow


def test_by_hand_before_init_process_group_gives_the_same_streams(three):
    code = """
        import dist_repro
        job = dist_repro.init(42)
        import torch, torch.distributed as dist
        from tests.torch.training import draws
        assert not dist.is_initialized()
        print("drew", job.local_rank, draws())
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        assert total == len(dist_repro.gather_rng_state()["ranks"]) == 3
        dist.destroy_process_group()
        assert dist_repro.init(42) == job
    """
    port = free_port()
    ranks = [python(code, env=by_hand(rank, 3, port)) for rank in range(3)]
    expected = three.run(lambda: dist_repro.init(42) and draws())
    for rank, process in enumerate(ranks):
        assert f"drew {rank} {expected[rank]}" in process.finish()


def test_a_rank_that_never_arrives_is_named_on_all_others():
    code = "import torch._dynamo, dist_repro, sys; dist_repro.init(1, timeout=float(sys.argv[1]))"
    port, orphaned = free_port(), free_port()
    ranks = [python(code, 8, env=by_hand(rank, 3, port)) for rank in (0, 1)]
    orphan = python(code, 1, env=by_hand(1, 3, orphaned))
    for process in ranks:
        assert "ReproError: init() needs every rank, but rank 2 did not arrive" in process.finish(succeeds=False)
    assert "ReproError: init() needs every rank, but rank 0 did not arrive" in orphan.finish(succeeds=False)


def test_ranks_that_have_exited_are_not_waited_for(tmp_path):
    code = """
        import sys, dist_repro
        dist_repro.init(1)
        run = dist_repro.Run(sys.argv[1], {})
        run.resume()
        if dist_repro.current().rank == 0:
            run.save()
    """
    # Before torch 2.4, only the static rendezvous puts the store in torchrun itself.
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={free_port()}"]
    job = Process([*launcher, "--monitor-interval=0.1", script(tmp_path, code), tmp_path], forking())
    output = job.finish(succeeds=False)
    assert re.search(r"ranks 1, 2 did not arrive \(rank \d has already exited\)", output)


def test_a_kill_in_the_second_save_then_a_torchrun_restart(three, tmp_path):
    code = """
        import json, os, signal, sys
        from pathlib import Path
        import torch.distributed as dist
        import dist_repro
        from tests.torch.training import Job

        path, attempt = Path(sys.argv[1]), os.environ["TORCHELASTIC_RESTART_COUNT"]
        drawn = dist_repro.init().seed  # a key left in the store would give a rank the last attempt's
        rank = dist_repro.current().rank
        (path / f"seed-{attempt}-{rank}").write_text(str(drawn))
        dist.init_process_group("gloo", f"file://{path}/group-{attempt}", rank=rank, world_size=3)
        job = Job(path, save_every=4, stop_on=[])  # or torchrun gives the other ranks 30 s to save
        (path / f"start-{attempt}").write_text(str(job.run.resume()))

        def die_while_writing(descriptor, fsync=os.fsync):
            fsync(descriptor)
            if attempt == "0" and job.run.steps_done == 8:
                os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = die_while_writing
        (path / f"result-{rank}").write_text(json.dumps(job.train()))
        dist.destroy_process_group()
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={free_port()}"]
    options = "--max-restarts=1", "--monitor-interval=0.1"
    Process([*launcher, *options, script(tmp_path, code), tmp_path], forking()).finish()
    seeds = [{path.read_text() for path in tmp_path.glob(f"seed-{attempt}-*")} for attempt in (0, 1)]
    assert len(seeds[0]) == len(seeds[1]) == 1 and seeds[0] != seeds[1]
    assert (tmp_path / "start-1").read_text() == "4"
    assert files.checkpoints(tmp_path) == [f"step-{step:012d}" for step in (4, 8, 12)]
    straight = three.run(lambda: json.dumps(Job(tmp_path / "straight").train()))
    assert [(tmp_path / f"result-{rank}").read_text() for rank in range(3)] == straight


def test_torch_imported_after_init_is_seeded_and_configured():
    output = python("""
        import importlib.util, dist_repro
        dist_repro.init(42, threads=2)
        importlib.util.find_spec("torch")
        with dist_repro.shared("setup"):
            from dist_repro.torch import DataLoader
            import torch
            inner = torch.rand(1).item()
        assert torch.are_deterministic_algorithms_enabled() and torch.get_num_threads() == 2
        assert type(torch.__loader__).__name__ == "SourceFileLoader"
        outer = torch.rand(1).item()
        dist_repro.init(42)
        with dist_repro.shared("setup"):
            assert inner == torch.rand(1).item()
        print(outer == torch.rand(1).item())
    """).finish()
    assert output.split()[-1] == "True"


def test_init_at_the_top_of_a_script_with_spawned_workers(tmp_path):
    code = """
        import dist_repro
        from dist_repro.torch import DataLoader
        dist_repro.init(3)

        class Seeds:
            def __len__(self): return 2
            def __getitem__(self, index): return dist_repro.current().rank, dist_repro.derive_seed("x")

        if __name__ == "__main__":
            (batch,) = DataLoader(Seeds(), None, num_workers=1, multiprocessing_context="spawn")
            assert tuple(batch) == Seeds()[0]
    """
    Process([*torchrun(2), script(tmp_path, code)]).finish()


def test_a_group_that_init_could_not_see_is_an_error(three, tmp_path):
    def case():
        from dist_repro.cluster.backends import selection

        with pytest.MonkeyPatch.context() as patch:  # as under mp.spawn, before init_process_group
            patch.delenv("WORLD_SIZE")
            patch.setattr(selection, "_live_groups", dict)
            assert dist_repro.init(1).world_size == 1
        with pytest.raises(dist_repro.ReproError, match=r"found rank 0 of 1.*Call dist_repro\.init\(\) after"):
            dist_repro.Run(tmp_path, {})
        return True

    assert all(three.run(case))


@pytest.mark.only_in("torch")
def test_the_demo():
    output = Process([sys.executable, ROOT / "scripts" / "demo.py"], forking("sklearn.datasets")).finish()
    assert "SIGKILL" in output and "resumed at step" in output
    accuracies, hashes = zip(*re.findall(r"(0\.\d+) +([0-9a-f]{64})", output))
    assert len(hashes) == 3 and len(set(hashes)) == 1
    assert float(accuracies[0]) > 0.95


def test_the_stock_loader_example_resumes_at_an_epochs_end(tmp_path):
    def weights(name, epochs):
        command = [*torchrun(2), ROOT / "examples" / "stock_loader.py", tmp_path / name, f"--epochs={epochs}"]
        return re.search("weights sha256: (.*)", Process(command, forking("sklearn.datasets")).finish())[1]

    assert weights("resumed.pt", 1) != weights("resumed.pt", 2) == weights("straight.pt", 2)
