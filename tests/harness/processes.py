"""Starts real processes and launchers, with deadlines, and leaves none behind."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
DEADLINE = int(os.environ.get("TEST_DEADLINE", 240))
_PYTHONPATH = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "tests" / "harness" / "startup"), os.environ.get("PYTHONPATH")])
)


def free_port():
    """From below the range that the kernel gives to connections, one of which could take it before it is used."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def eventually(condition, explain):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
    return result


def torchrun(ranks, *options):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *rendezvous,
        "--monitor-interval=0.1",
        f"--nproc-per-node={ranks}",
        *options,
    ]


def forking(*modules):
    """Variables under which any torchrun imports torch and these modules once, and forks its ranks."""
    return {"TEST_FORKED_RANKS": " ".join(["torch._dynamo", *modules])}


def forked(ranks):
    return [sys.executable, ROOT / "tests" / "harness" / "forking.py", ranks]


#: More ranks than cores, also as root, under MPICH and Open MPI.
MPI_VARIABLES = {
    "HOROVOD_CYCLE_TIME": 5,  # in milliseconds. Even idle ranks exchange messages in each cycle.
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": 1,
    "MPIR_CVAR_POLLS_BEFORE_YIELD": 1,
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_mpi_yield_when_idle": 1,
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def mpirun(ranks):
    return ["mpirun", "-np", ranks, sys.executable]


def tf_workers(count):
    """TF_CONFIG has no launcher of its own."""
    return [sys.executable, ROOT / "launch" / "tf_workers.py", count]


def by_hand(rank, world_size, port):
    return {"RANK": rank, "WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def variables(changes):
    """None removes one."""
    usual = {**os.environ, **MPI_VARIABLES, "TEST_COMPANY": None, "TEST_SHARD": None}
    usual.update(PYTHONPATH=_PYTHONPATH, PYTHONFAULTHANDLER=1, OMP_NUM_THREADS=1, TF_CPP_MIN_LOG_LEVEL=2)
    return {name: str(value) for name, value in {**usual, **(changes or {})}.items() if value is not None}


class Process:
    def __init__(self, command, env=None, cwd=ROOT):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env=variables(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.popen.poll() is not None, lambda: self.output)
        assert text in self.output, self.output

    def kill(self):
        if self.popen.poll() is None:
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.popen.pid)
                for member in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
        self.popen.wait()

    def finish(self, succeeds=True):
        """Wait for the end, check how it went, and return the output."""
        try:
            self.popen.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running after {DEADLINE} s:\n{self.output}") from None
        finally:
            self.kill()
        assert (self.popen.returncode == 0) == succeeds, f"Status {self.popen.returncode}:\n{self.output}"
        return self.output


def python(code, *args, env=None):
    return Process([sys.executable, "-c", textwrap.dedent(code), *args], env)


def script(folder, code):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(code))
    return path
