"""A launcher that imports torch once and then forks the ranks, which saves most of a launch's cost.

Usage: forking.py RANKS SCRIPT [ARGUMENTS]
"""

import gc
import os
import runpy
import sys

import torch._dynamo  # noqa: F401 (init and every optimizer import it)

from tests.harness.processes import by_hand, free_port


def main(size, script, *arguments):
    port, children = free_port(), []
    gc.freeze()  # see `pool.hide_heap`
    for rank in range(int(size)):
        if pid := os.fork():
            children.append(pid)
            continue
        place = {**by_hand(rank, size, port), "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in place.items()})
        sys.argv = [script, *arguments]
        runpy.run_path(script, run_name="__main__")
        return 0
    return any([os.waitpid(pid, 0)[1] for pid in children])  # noqa: C419 (all must be waited for)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
