"""Runs first in the processes that tests start. Importing a framework and exiting are mostly garbage collection."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
