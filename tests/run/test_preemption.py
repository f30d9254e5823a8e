"""Signals to one process. tests/cluster/backends and tests/run/with_torch send them to several."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_repro import ReproError
from tests.harness import files
from tests.harness.numpy_job import finish, new_run
from tests.harness.processes import python


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("set_at", [0, 2])
def test_a_signal_saves_exits_and_calls_the_users_handler(tmp_path, number, set_at):
    heard, before = [], signal.getsignal(number)

    def at_step(step):
        if step == set_at:
            replaced = signal.signal(number, lambda *given: heard.append(step) or replaced(*given))
        if step == 3:
            os.kill(os.getpid(), number)

    try:
        with pytest.raises(SystemExit, match="75"):
            finish(tmp_path / "a", 9, at_step, background=True)
    finally:
        signal.signal(number, before)
    assert (heard, files.saved_steps(tmp_path / "a")) == ([set_at], [4])
    assert finish(tmp_path / "a", 9) == (4, finish(tmp_path / "b", 9)[1])


def test_a_signal_waits_for_the_end_of_accumulation(tmp_path):
    run, _ = new_run(tmp_path)
    with pytest.raises(SystemExit):
        for step in range(9):
            with run.step(save=step % 4 == 3):
                if step == 5:
                    os.kill(os.getpid(), signal.SIGUSR1)
    assert files.saved_steps(tmp_path) == [8]


ENDINGS = {
    "the run is gone": ("del run", "", -signal.SIGTERM),
    "stop_on is empty": ("", "stop_on=()", -signal.SIGTERM),
    "in a forked child": ("sys.exit(os.waitstatus_to_exitcode(os.wait()[1])) if os.fork() else None", "", 256 - 15),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_sigterm_still_ends_a_process(tmp_path, name):
    before, options, status = ENDINGS[name]
    code = f"""
        import os, sys, time
        from tests.harness.numpy_job import new_run, train
        run, state = new_run(sys.argv[1], {options})
        train(run, state, 2)
        {before}
        os.kill(os.getpid(), 15)
        time.sleep(999)
    """
    job = python(code, tmp_path)
    job.finish(succeeds=False)
    assert job.popen.returncode == status, job.output


@pytest.mark.parametrize("given", [signal.SIGTERM, ["SIGTERM"], [signal.SIGKILL], None])
def test_bad_signals(tmp_path, given):
    with pytest.raises(ReproError, match="signals that can be caught"):
        new_run(tmp_path, stop_on=given)


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM])
@pytest.mark.parametrize("ending", [SystemExit, TimeoutError])
def test_a_handler_that_ends_the_job_is_called_after_the_save(tmp_path, number, ending):
    def requeue(*_):
        raise ending(files.saved_steps(tmp_path))

    before = signal.signal(number, requeue)
    try:
        with pytest.raises(ending, match=r"\[4\]"):
            finish(tmp_path, 9, lambda step: step == 3 and signal.raise_signal(number), stop_on=[number])
    finally:
        signal.signal(number, before)


def test_training_on_another_thread_is_told_that_signals_are_off(tmp_path, caplog):
    with ThreadPoolExecutor() as threads:
        threads.submit(finish, tmp_path, 2, stop_on=()).result()
        assert not caplog.text
        threads.submit(finish, tmp_path, 2).result()
    assert caplog.text.count("not on the main thread") == 1
