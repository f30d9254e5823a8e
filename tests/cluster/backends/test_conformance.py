"""One suite for every backend, each on 3 ranks under its real launcher."""

import importlib
import os
import random
import signal
import time
from typing import NamedTuple

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.rng import global_generators
from dist_repro.rng.keys import key
from dist_repro.startup.initialization import cluster
from tests.harness import files
from tests.harness.numpy_job import finish, new_run, train
from tests.harness.pool import Pool
from tests.harness.processes import (
    Process,
    by_hand,
    eventually,
    free_port,
    mpirun,
    python,
    script,
    tf_workers,
    torchrun,
)


class Backend(NamedTuple):
    name: str
    launcher: object
    #: What the user's program does before `init`, and a collective of its own that waits for all ranks.
    prelude: str
    barrier: str
    names_the_absent: bool


def case(environment, label, *fields):
    return pytest.param(Backend(*fields), id=label, marks=pytest.mark.only_in(environment))


def horovod(framework):
    prelude = f"import os; os.environ['HOROVOD_FUSION_THRESHOLD'] = '0'; import horovod.{framework} as hvd; hvd.init()"
    return case("horovod", f"horovod.{framework}", "horovod", mpirun, prelude, "hvd.allgather_object(0)", False)


MPI_BARRIER = "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"
BACKENDS = [
    case(
        "launchers", "torch", "torch", torchrun, "", "import torch.distributed as d; d.init_process_group('gloo')", True
    ),
    case("horovod", "MPICH", "mpi", mpirun, "", MPI_BARRIER, True),
    case("tensorflow", "Open MPI", "mpi", mpirun, "", MPI_BARRIER, True),
    horovod("torch"),
    horovod("tensorflow"),
    case("tensorflow", "strategy", "tensorflow", tf_workers, "", "dist_repro.gather_rng_state()", False),
    case("horovod", "strategy 2.15", "tensorflow", tf_workers, "", "dist_repro.gather_rng_state()", False),
]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(backend):
    prelude = backend.prelude

    def set_up():
        exec(prelude)
        return dist_repro.init(0).rank

    pool = Pool(lambda: backend.launcher(3), 3, set_up)
    yield pool
    pool.close()


def test_it_is_found_or_chosen_and_rank_0s_seed_counts(ranks, backend):
    name = backend.name
    for choice in ("auto", name):
        jobs = ranks.run(lambda choice=choice: dist_repro.init(2**70 if cluster().rank == 0 else None, backend=choice))
        assert [(job.seed, job.rank, job.world_size, job.backend) for job in jobs] == [
            (2**70, r, 3, name) for r in range(3)
        ]
        assert sorted(job.local_rank for job in jobs) == [0, 1, 2]


def test_one_seed_gives_the_same_streams_over_each(ranks):
    def expected(rank):
        global_generators.rekey(key(9, "init", rank))
        return random.random(), np.random.rand()

    assert ranks.run(lambda: dist_repro.init(9) and (random.random(), np.random.rand())) == list(
        map(expected, range(3))
    )


def test_bytes_of_any_length_from_any_root(ranks):
    def case():
        transport = cluster().transport
        module = importlib.import_module(type(transport).gather.__module__)
        payloads = [b"", random.Random(1).randbytes(10_001), b"abc"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "_CHUNK", 999)
            assert list(map(bytes, transport.gather(payloads[transport.rank]))) == (
                payloads if transport.rank == 0 else []
            )
            return [bytes(transport.broadcast(payloads[transport.rank], root)) for root in range(3)] == payloads

    assert all(ranks.run(case))


def test_one_ranks_bad_input_is_raised_on_all(ranks):
    assert ranks.refusal(lambda: dist_repro.init(0.5 if cluster().rank == 2 else 1)).startswith("On rank 2: The seed")


@pytest.mark.parametrize("signalled", [{1: 3}, {0: 9, 1: 2, 2: 5}])
def test_a_signal_on_any_rank_saves_one_step_on_all(ranks, tmp_path, signalled):
    def case():
        rank = cluster().rank

        def at_step(step):
            time.sleep(0.003 * (1 + rank))  # nothing else keeps these ranks together
            if signalled.get(rank) == step:
                os.kill(os.getpid(), signal.SIGTERM)

        run, state = new_run(tmp_path / "a")
        with pytest.raises(SystemExit, match="75"):
            train(run, state, 10_000, at_step)
        total = run.steps_done + 2
        return run.steps_done, finish(tmp_path / "a", total)[1] == finish(tmp_path / "b", total)[1]

    outcomes = ranks.run(case)
    assert outcomes == [(*files.saved_steps(tmp_path / "a"), True)] * 3


def test_steps_wait_for_no_other_rank(ranks, backend, tmp_path):
    def case():
        run, state = new_run(tmp_path)
        run.resume()
        meetings, meet = [], cluster().transport.barrier
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cluster().transport, "barrier", lambda call: meetings.append(meet(call)))
            train(run, state, 200)
        return len(meetings)

    assert max(ranks.run(case)) <= (0 if backend.names_the_absent else 100)


def test_rank_0s_clock_times_the_saves(ranks, tmp_path):
    ranks.run(lambda: finish(tmp_path, 150, lambda _: time.sleep(0.01), save_every="0.2s", keep=None))
    assert files.saved_steps(tmp_path)


def test_gathered_state_gives_each_rank_its_own(ranks):
    def case():
        dist_repro.init(1)
        state, expected = dist_repro.gather_rng_state(), random.random()
        dist_repro.restore_rng_state(state)
        assert random.random() == expected
        return expected

    assert len(set(ranks.run(case))) == 3


def test_a_resume_from_another_ranks_directory(ranks, tmp_path):
    def case(shift):
        rank = dist_repro.init(1).rank
        weights = np.zeros(1000)
        run = Run(tmp_path / str((rank + shift) % 3), {"weights": weights}, save_every=3)
        start = run.resume()
        for _ in run.steps(5):
            weights += np.random.rand(1000)
        return start, weights.tobytes()

    straight = ranks.run(case, 0)
    assert files.saved_steps(tmp_path / "0") == [3]
    assert ranks.run(case, 1) == [(3, weights) for _, weights in straight]
    assert len(set(straight)) == 3


def test_a_call_on_some_ranks_only_is_an_error_in_time(ranks, backend):
    def case():
        dist_repro.init(1)
        cluster().transport.timeout = 1
        if cluster().rank != 2:
            with pytest.raises(ReproError) as caught:
                dist_repro.gather_rng_state()
            return str(caught.value)

    messages = ranks.run(case)[:2]
    ranks.kill()  # they are out of step
    who = "rank 2" if backend.names_the_absent else "at least one"
    assert all(f"{who} did not arrive within 1 s" in message for message in messages)


def test_one_ranks_exception_ends_the_job(backend, tmp_path):
    failing = "if dist_repro.init(1).rank == 1: raise KeyError('mine')"
    code = f"import dist_repro\n{backend.prelude}\n{failing}\n{backend.barrier}"
    assert "KeyError: 'mine'" in Process([*backend.launcher(3), script(tmp_path, code)]).finish(succeeds=False)


@pytest.mark.only_in("launchers")
def test_an_exception_ends_ranks_that_were_started_by_hand():
    code = "import dist_repro\nif dist_repro.init(1).rank == 1: raise KeyError\ndist_repro.gather_rng_state()"
    port = free_port()
    outputs = [process.finish(succeeds=False) for process in [python(code, env=by_hand(r, 2, port)) for r in range(2)]]
    assert "rank 1 has already exited" in outputs[0]


@pytest.mark.only_in("tensorflow")
def test_an_mpi_that_does_not_know_the_launcher_is_an_error():
    srun = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 3}
    output = python("import dist_repro; dist_repro.init(1)", env=srun).finish(succeeds=False)
    assert "srun announces rank 1 of 3, but the mpi backend sees rank 0 of 1" in output


@pytest.mark.only_in("tensorflow", "launchers")
def test_neither_framework_needs_the_other():
    assert sum(importlib.util.find_spec(name) is not None for name in ("torch", "tensorflow")) == 1


@pytest.mark.only_in("horovod", "tensorflow")
def test_a_signal_to_mpirun_saves_and_the_program_may_finalize_mpi_itself(tmp_path):
    code = """
        import sys, time
        from mpi4py import MPI
        from tests.harness.numpy_job import finish
        try:
            finish(sys.argv[1], 10**6, lambda step: time.sleep(0.01) or step != 2 or sys.stdout.write("training\\n"))
        except SystemExit as stop:
            sys.stdout.write(f"status {stop.code}\\n")
            MPI.Finalize()
            time.sleep(0.3)
    """
    job = Process([*mpirun(3), "-u", script(tmp_path, code), tmp_path])
    eventually(lambda: job.output.count("training") == 3, lambda: job.output)
    job.popen.send_signal(signal.SIGUSR1)
    assert job.finish().count("status 75") == 3 and len(files.saved_steps(tmp_path)) == 1
