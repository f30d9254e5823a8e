"""Runs each launch of a job in forked processes, so that it can die of a real signal and still cost no import."""

import atexit
import os
import pickle
import signal
import sys
import tempfile
import traceback
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

from tests.harness.processes import DEADLINE, by_hand, free_port


class Leg(NamedTuple):
    """How one rank of one launch ended."""

    value: Any = None
    #: The exit status, or minus the signal that killed it.
    status: int = 0
    #: The uncaught exception's traceback.
    error: str = ""
    warnings: tuple = ()


def _child(report, function, args, kwargs):
    def note(field, value):
        pickle.dump((field, value), report)
        report.flush()

    signal.alarm(DEADLINE)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    atexit._clear()
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, kind, *_: kind.__name__ == "ReproWarning" and note("warning", str(message))
    status = 0
    try:
        note("value", function(*args, **kwargs))
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:
        sys.last_value, status = error, 1  # as Python does with an uncaught exception
        note("error", traceback.format_exc())
    atexit._run_exitfuncs()
    return status


def _collect(pid, report):
    status, found, warned = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), {}, []
    report.seek(0)
    while report.peek(1):
        field, value = pickle.load(report)
        warned.append(value) if field == "warning" else found.update({field: value})
    return Leg(status=status, warnings=tuple(warned), **found)


def launch(size, function, *args, **kwargs):
    """Each rank's `Leg`. Call it from a process that has imported the frameworks, but has not used them."""
    port, children = free_port(), []
    with ExitStack() as files:
        for rank in range(size):
            report = files.enter_context(tempfile.TemporaryFile())
            if pid := os.fork():
                children.append((pid, report))
                continue
            status = 1
            try:
                if size > 1:
                    os.environ.update({name: str(value) for name, value in by_hand(rank, size, port).items()})
                status = _child(report, function, args, kwargs)
            finally:
                os._exit(status)
        return [_collect(*child) for child in children]
