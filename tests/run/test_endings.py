"""A preempted job ends as any Python program does, however it comes to end."""

import gzip

import pytest

import dist_repro
from tests.harness import files
from tests.harness.processes import python

JOB = """
import atexit, gc, gzip, os, signal, sys, threading, time
from dist_repro.process import signals
from dist_repro.run import check_steps
from tests.harness.numpy_job import new_run

def preempt():
    os.kill(os.getpid(), signal.SIGTERM)

def main():
    run, state = new_run("run", {options})
    try:
{loop}
    finally:
        print("finally", file=log)

atexit.unregister(gc.freeze)  # the harness's, which keeps Python from closing files
os.chdir(sys.argv[1])
signals.IDLE_LIMIT = check_steps.LIMIT = 0.3
log, packed = open("log", "w"), gzip.open("log.gz", "wt")
atexit.register(print, "atexit", file=log)
atexit.register(packed.close)
print("buffered", file=log), print("buffered", file=packed)
main()
"""

#: The loop, the run's options, the exit status, and the steps in the newest checkpoint.
ENDINGS = {
    "after its check steps": ("for step in run.steps(9): step == 2 and preempt()", "", 75, 3),
    "by itself, inside them": ("for step in range(4):\n with run.step(): step == 2 and preempt()", "", 75, 3),
    "of an error before them": ("for step in range(3):\n with run.step(): step == 2 and preempt()\n1 / 0", "", 1, 3),
    "of an error in them": (
        "for step in range(4):\n with run.step(): step == 2 and preempt(); 1 / (3 - step)",
        "",
        75,
        3,
    ),
    "asleep in them": ("for step in run.steps(9): step == 2 and preempt(); step == 3 and time.sleep(999)", "", 75, 3),
    "busy in them, with no signals": (
        "for step in run.steps(9):\n step == 2 and run.stop()\n while step == 3: pass",
        "stop_on=()",
        75,
        3,
    ),
    "long after its last step": ("list(run.steps(3)); preempt(); time.sleep(999)", "", 143, 3),
    "in a `with`, long after it": ("with run: list(run.steps(3)); preempt(); time.sleep(999)", "", 143, 3),
    "just after its last step": ("list(run.steps(3)); preempt()", "", 0, 3),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_logs_are_flushed_handlers_run_and_the_last_step_is_kept(tmp_path, name):
    loop, options, status, step = ENDINGS[name]
    job = python(JOB.format(options=options, loop="\n".join(" " * 8 + line for line in loop.splitlines())), tmp_path)
    job.finish(succeeds=status == 0)
    assert job.popen.returncode == status, job.output
    assert (tmp_path / "log").read_text().split() == ["buffered", "finally", "atexit"]
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"buffered\n"
    assert f"step-{step:012d}" in files.checkpoints(tmp_path / "run")[-1] and dist_repro.load(tmp_path / "run")


def test_a_handler_of_the_users_is_called_if_no_step_follows(tmp_path):
    loop = "signal.signal(15, lambda *_: sys.exit(9)); list(run.steps(3)); preempt(); time.sleep(999)"
    job = python(JOB.format(options="", loop=" " * 8 + loop), tmp_path)
    job.finish(succeeds=False)
    assert job.popen.returncode == 9 and dist_repro.load(tmp_path / "run", step=3)
