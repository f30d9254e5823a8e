"""Runs `verify` and `replay` where each launch is forked from a process that has imported the frameworks already.

Processes, signals and ranks are real. Only Python's start-up is saved, which is nearly all that a small job costs.
"""

import atexit
import json
import os
import runpy
import signal
import sys
import traceback
import types
import warnings

from tests.harness.cli import here
from tests.harness.pool import Pool
from tests.harness.processes import by_hand, free_port


def _hide_callers():
    """A real script has none. Ours would count as its own code, and their variables reach all of pytest."""
    from dist_repro import objects

    callers, is_machinery = {id(frame.f_globals) for frame, _ in traceback.walk_stack(None)}, objects.is_machinery
    objects.is_machinery = lambda module_globals: id(module_globals) in callers or is_machinery(module_globals)


def _run_script(words):
    from dist_repro.verify.inside import entry

    _hide_callers()
    atexit._clear()
    warnings.resetwarnings()
    entry.enter()
    sys.argv = words
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as request:
        return request.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
    return 0


def _seed_afresh():
    """As in a new process."""
    import numpy as np
    import torch

    np.random.seed()
    torch.seed()


def _run_ranks(command):
    """`command` is `python SCRIPT ...`, perhaps under the torchrun of --ranks."""
    size = next((int(word.split("=")[1]) for word in command if word.startswith("--nproc-per-node=")), 0)
    words, port, children = command[command.index("--") + 2 if size else 1 :], free_port(), []
    for rank in range(size):
        if not (pid := os.fork()):
            place = {**by_hand(rank, size, port), "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
            os.environ.update({name: str(value) for name, value in place.items()})
            break
        children.append(pid)
    else:
        if size:
            return int(any(os.wait()[1] not in (0, 75 << 8) for _ in children))
    _seed_afresh()
    return _run_script(words)


class _Forked:
    """In the place of `subprocess.Popen`."""

    def __init__(self, command, env, stdout, **_):
        self.returncode, self.pid = None, os.fork()
        if not self.pid:
            try:
                os.setsid()
                os.dup2(stdout.fileno(), 1), os.dup2(stdout.fileno(), 2)
                sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.environ.update(env)
                os._exit(_run_ranks(command))
            finally:
                os._exit(1)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self):
        return self.poll(0)


class Preloaded:
    def __init__(self, *modules):
        def set_up():
            import importlib

            from dist_repro.verify import processes

            for name in ("torch._dynamo", "dist_repro.torch", *modules):
                importlib.import_module(name)
            processes.subprocess = types.SimpleNamespace(Popen=_Forked, DEVNULL=None, STDOUT=None)
            return 0

        self._pool = Pool(lambda: [sys.executable], 1, set_up, {"PYTHONHASHSEED": 0, "HF_HUB_OFFLINE": 1})
        self.close = self._pool.close

    def report(self, folder, command, *arguments):
        """What that command prints with --json, when it is run in a folder."""

        def call():
            os.chdir(folder)
            return here(command, "--json", *arguments).output

        (output,) = self._pool.run(call)
        return json.JSONDecoder().raw_decode(output[output.index("{\n") :])[0]

    def verify(self, script, *options, arguments=()):
        return self.report(script.parent, "verify", *options, "--", sys.executable, script, *arguments)
