"""Ranks under a real launcher that stay alive and run one test function after another.

Importing a framework costs seconds, so tests share a launch. As a script, this file is one rank.
"""

import gc
import os
import socket
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from tests.harness.processes import DEADLINE, Process


class Outcome(NamedTuple):
    value: Any
    #: The exception's type name, message and traceback.
    error: Any
    warnings: list


class Pool:
    def __init__(self, launcher, size, set_up, env=None):
        """`launcher` is a command that takes a script. `set_up()` runs on each rank and returns that rank."""
        self._arguments = launcher, size, set_up, env
        self._process = None

    def _start(self):
        launcher, size, set_up, env = self._arguments
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            address = os.path.join(folder, "pool")
            listener.bind(address)
            listener.listen(size)
            listener.settimeout(0.2)
            self._process = Process([*launcher(), __file__, address], env)
            self._ranks = []
            deadline = time.monotonic() + DEADLINE
            while len(self._ranks) < size:
                assert self._process.popen.poll() is None and time.monotonic() < deadline, self._process.output
                try:
                    self._ranks.append(Connection(listener.accept()[0].detach()))
                except socket.timeout:
                    continue
        self._ranks = [connection for _, connection in sorted(zip(self.run(set_up), self._ranks))]

    def outcomes(self, function, *args):
        if self._process is None:
            self._start()
        try:
            for connection in self._ranks:
                connection.send_bytes(cloudpickle.dumps((function, args)))
            deadline = time.monotonic() + DEADLINE
            replies = []
            for connection in self._ranks:
                if not connection.poll(max(0, deadline - time.monotonic())):
                    replies += [cloudpickle.loads(other.recv_bytes()) for other in self._ranks if other.poll()]
                    raise AssertionError(f"A rank hangs. The others' errors: {[reply[1] for reply in replies]}")
                replies.append(Outcome(*cloudpickle.loads(connection.recv_bytes())))
            return replies
        except BaseException:
            print(self._process.output)
            self.kill()
            raise

    def run(self, function, *args):
        """Each rank's result. No rank may raise, or warn through dist_repro."""
        outcomes = self.outcomes(function, *args)
        if errors := [outcome.error[2] for outcome in outcomes if outcome.error]:
            self.kill()  # the ranks may be out of step
            raise AssertionError("\n".join(errors))
        assert not any(outcome.warnings for outcome in outcomes), [outcome.warnings for outcome in outcomes]
        return [outcome.value for outcome in outcomes]

    def refusal(self, function, *args):
        """The message of the one ReproError that every rank must raise."""
        errors = [outcome.error for outcome in self.outcomes(function, *args)]
        assert all(error and error[0] == "ReproError" for error in errors), errors
        assert len({error[1] for error in errors}) == 1, errors
        return errors[0][1]

    def warned(self, function, *args):
        """Each rank's result, and the text of the warnings that every rank must give alike."""
        outcomes = self.outcomes(function, *args)
        assert not any(outcome.error for outcome in outcomes), outcomes
        assert all(outcome.warnings == outcomes[0].warnings != [] for outcome in outcomes), outcomes
        return [outcome.value for outcome in outcomes], "\n".join(outcomes[0].warnings)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process = None

    def close(self):
        """The ranks must exit cleanly."""
        if self._process is not None:
            for connection in self._ranks:
                connection.send_bytes(b"")  # closing is not enough: forked children hold the socket too
            self._process.finish()


def hide_heap():
    """Call it between tests. `init` and a resume search the heap, which holds all that has been imported or left over.

    In a forked process that search would also copy every page.
    """
    gc.collect()
    gc.freeze()


def serve(address):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        connection = Connection(client.detach())
    while message := connection.recv_bytes():
        value = error = None
        hide_heap()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                function, args = cloudpickle.loads(message)
                value = function(*args)
            except BaseException as failure:  # pytest's own failures are not Exceptions
                error = type(failure).__name__, str(failure), traceback.format_exc()
        ours = [str(warning.message) for warning in caught if warning.category.__name__ == "ReproWarning"]
        connection.send_bytes(cloudpickle.dumps((value, error, ours)))
        if locks := sys.modules.get("dist_repro.storage.locks"):
            locks.release_all()  # as the end of a job would


if __name__ == "__main__":
    serve(sys.argv[1])
