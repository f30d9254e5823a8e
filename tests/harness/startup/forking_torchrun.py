"""Has the real torchrun fork its ranks from one process that has imported torch.

The rendezvous, the monitoring, signals and restarts are torchrun's own, and the ranks are its children. The process
that they are forked from splits off before torchrun has a thread or a socket.
"""

import ctypes
import gc
import importlib
import logging
import os
import runpy
import subprocess
import sys
import time
from multiprocessing import Pipe

import numpy as np
import torch
from torch.distributed.elastic.multiprocessing.api import SubprocessHandler
from torch.distributed.launcher import api

PR_SET_CHILD_SUBREAPER = 36


class _Adopted(subprocess.Popen):
    def __init__(self, pid):
        super().__init__([pid])

    def _execute_child(self, args, *_):
        self.pid, self._child_created = args[0], True


def _serve(agent):
    """Returns only in a rank, with its command and its variables."""
    while True:
        try:
            request = agent.recv()
        except EOFError:
            os._exit(0)
        if pid := os.fork():
            os.waitpid(pid, 0)
            continue
        between = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == between:  # until torchrun has adopted it
            time.sleep(0.001)
        os.setsid()
        agent.send(os.getpid())
        agent.close()
        return request


def _be_a_rank(command, variables):
    os.environ.clear()
    os.environ.update(variables)
    logging.root.handlers.clear()
    np.random.seed()
    torch.seed()
    sys.stdout.reconfigure(write_through=True)
    _, _, *words = command  # python -u
    try:
        if words[0] == "-m":
            sys.argv, sys.path[0] = words[1:], os.getcwd()
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
            runpy.run_path(words[0], run_name="__main__")
    except Exception as error:
        sys.last_value = error  # as Python does with an uncaught exception
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    sys.exit(0)


def install(modules):
    launch_agent = api.launch_agent

    def launch_with_forks(*args, **kwargs):
        agent, server = Pipe()
        if not os.fork():
            server.close()
            for name in modules:
                importlib.import_module(name)
            gc.freeze()  # see `pool.hide_heap`
            _be_a_rank(*_serve(agent))
        agent.close()
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0

        def start(_, command, variables):
            server.send((command, variables))
            return _Adopted(server.recv())

        SubprocessHandler._popen = start
        return launch_agent(*args, **kwargs)

    api.launch_agent = launch_with_forks
