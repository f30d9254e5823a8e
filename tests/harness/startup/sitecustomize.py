"""Runs first in the processes that tests start. Importing a framework and exiting are mostly garbage collection."""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000)
atexit.register(gc.freeze)

if sys.platform == "linux" and "PMI_RANK" in os.environ:
    # A waiting rank of MPICH sleeps for as short a time as the kernel allows, and so keeps a core busy.
    with open("/proc/self/timerslack_ns", "w") as slack:
        slack.write("250000")

if sys.platform == "linux" and os.environ.get("TEST_FORKED_RANKS"):
    with open("/proc/self/cmdline") as file:
        program = file.read().split("\0")[1:3]
    if program == ["-m", "torch.distributed.run"] or program[0].endswith("/torchrun"):
        import forking_torchrun

        forking_torchrun.install(os.environ["TEST_FORKED_RANKS"].split())
