"""Write errors and signals on several ranks."""

import os
import resource
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

import dist_repro
from dist_repro import ReproError
from dist_repro.cluster.backends import torch_store
from tests.harness import files
from tests.harness.cli import diff
from tests.harness.processes import ROOT, Process, by_hand, eventually, forking, free_port, python, script, torchrun
from tests.torch.training import Job


@contextmanager
def full_disk(rank):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]) if dist_repro.current().rank == rank else before)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def read_only(path):
    """Root may write anywhere, so it becomes nobody."""
    user = os.geteuid()
    path.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(("fault", "message"), [("full", "File too large"), ("read-only", "Permission denied")])
def test_a_write_error_reaches_all_ranks_and_harms_nothing(three, fault, message):
    def launch(path):
        job = Job(path, keep=1, trace=False)
        job.run.resume()
        with full_disk(0) if fault == "full" else read_only(path / "checkpoints"):
            job.run.save(tag="again")

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        path = Path(folder)
        three.run(lambda: Job(path, save_every=2).train_until("step", 3))
        before = files.contents(path / "checkpoints")
        assert message in three.refusal(launch, path)
        assert files.contents(path / "checkpoints") == before


def test_a_background_error_on_rank_0_stops_all_ranks_at_one_step(three, tmp_path):
    def launch():
        run = Job(tmp_path, trace=False).run
        with full_disk(0), pytest.raises(ReproError, match="On rank 0: Cannot write"):
            run.save(background=True)
            for _ in run.steps(10_000):
                time.sleep(0.01)
        return run.steps_done

    assert len(set(three.run(launch))) == 1 and files.checkpoints(tmp_path) == []


def test_background_saves_have_the_bytes_of_blocking_ones(three, tmp_path):
    for name in ("blocking", "background"):
        three.run(lambda name=name: Job(tmp_path / name, save_every=4, background=name == "background").train())
    three.run(lambda: dist_repro.load(tmp_path / "background") and None)
    assert files.saved_steps(tmp_path / "background") == [4, 8, 12]
    assert files.contents(tmp_path / "background/checkpoints") == files.contents(tmp_path / "blocking/checkpoints")


PREEMPTED = """
    import sys, time
    import torch, dist_repro
    from tests.torch.training import Job

    torch.distributed.init_process_group("gloo")
    job = Job(sys.argv[1], workers=1)
    idle = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    list(idle)

    def at(point, step):
        if point == "step" and step >= 2:
            sys.stdout.write(f"at step {step}\\n")
            time.sleep(1)

    try:
        job.train(at)
    except SystemExit as stop:
        sys.stdout.write(f"stopped after {job.run.steps_done} with {stop.code}\\n")
        raise
"""


def check_preempted(three, tmp_path, output):
    assert len(files.saved_steps(tmp_path / "run")) == 1, output
    (step,) = files.saved_steps(tmp_path / "run")
    assert output.count(f"stopped after {step} with 75") == 3, output
    assert three.run(lambda: Job(tmp_path / "run").train()) == three.run(lambda: Job(tmp_path / "straight").train())


@pytest.mark.only_in("torch")
@pytest.mark.slow
def test_sigterm_to_torchrun_reaches_ranks_and_workers(three, tmp_path):
    job = Process([*torchrun(3), script(tmp_path, PREEMPTED), tmp_path / "run"], forking())
    eventually(lambda: job.output.count("at step 2") == 3, lambda: job.output)
    job.popen.terminate()
    check_preempted(three, tmp_path, job.finish(succeeds=False))


@pytest.mark.slow
def test_sigusr1_to_every_process_of_one_rank(three, tmp_path):
    port = free_port()
    checked = {"PYTHONMALLOC": "debug"}  # aborts if a thread of ours allocates without the GIL, as some bindings do
    ranks = [python(PREEMPTED, tmp_path / "run", env={**by_hand(rank, 3, port), **checked}) for rank in range(3)]
    ranks[2].wait_for("at step 2")
    victim = psutil.Process(ranks[2].popen.pid)
    for process in [victim, *victim.children()]:
        process.send_signal(signal.SIGUSR1)
    check_preempted(three, tmp_path, "".join(rank.finish(succeeds=False) for rank in ranks))
    assert [rank.popen.returncode for rank in ranks] == [75] * 3


@pytest.mark.only_in("torch")
@pytest.mark.slow
def test_a_few_sigkills_at_random_moments():
    assert "equal to straight" in Process([sys.executable, "-m", "scripts.soak", "--kills=8"], cwd=ROOT).finish()


@pytest.mark.slow
def test_a_frozen_rank_0_is_an_error_at_the_timeout(launch, tmp_path):
    def script():
        torch.distributed.init_process_group("gloo")
        job = dist_repro.init(1, timeout=3)
        run, pids = dist_repro.Run(tmp_path, {}), [None] * 3
        torch.distributed.all_gather_object(pids, os.getpid())
        if job.rank == 0:
            os.kill(pids[0], signal.SIGSTOP)
        eventually(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED, str)
        try:
            run.save()
        except dist_repro.ReproError as error:
            (tmp_path / f"told {job.rank}").touch()
            eventually(lambda: len(list(tmp_path.glob("told *"))) == 2, str)
            if job.rank == 1:
                os.kill(pids[0], signal.SIGKILL)
            return str(error)

    assert all("rank 0 did not arrive within 3 s" in leg.value for leg in launch(3, script)[1:])


def test_workers_ignore_the_signals_of_stop_on(launch, tmp_path):
    def script():
        def at(point, step):
            for process in [*psutil.Process().children(), psutil.Process()] if step == 1 else ():
                process.send_signal(signal.SIGUSR2)

        Job(tmp_path, workers=1, stop_on=[signal.SIGUSR2], check_steps=3).train(at)

    assert launch(1, script)[0].status == 75 and diff(tmp_path, tmp_path)["steps"] == 5


def test_polling_does_not_grow_a_file_store(tmp_path):
    store = torch.distributed.PrefixStore("ours", torch.distributed.FileStore(str(tmp_path / "store"), 1))
    torch_store.post(store, "there", "text")
    size = (tmp_path / "store").stat().st_size
    assert (torch_store.peek(store, "there"), torch_store.peek(store, "absent")) == ("text", None)
    assert (tmp_path / "store").stat().st_size == size or not hasattr(store, "check")
