"""Every rank's generator state in one value."""

from __future__ import annotations

from typing import Any

from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import global_generators, portable
from dist_repro.startup.initialization import cluster

_FORMAT = "dist_repro.gathered_rng"


def gather_rng_state() -> dict[str, Any]:
    """Collective: all ranks' global generators, returned on every rank as one plain value."""
    ranks = cluster().agree("gather_rng_state()", portable.get_rng_state, list)
    return {"format": _FORMAT, "version": portable.VERSION, "seed": str(current().seed), "ranks": ranks}


def restore_rng_state(state: dict[str, Any]) -> None:
    """Collective: give each rank its own generators back from a value of `gather_rng_state`."""
    job = current()

    def restore() -> None:
        portable.check_format(state, _FORMAT, "gather_rng_state")
        if state["seed"] != str(job.seed):
            raise ReproError(
                f"This RNG state comes from a run with seed {state['seed']}, and this run has seed "
                f"{job.seed}. Call init({state['seed']}): workers and shared streams derive from the seed."
            )
        if len(state["ranks"]) != job.world_size:
            raise ReproError(
                f"This RNG state was gathered on {len(state['ranks'])} ranks, and this run has "
                f"{job.world_size}. Start as many ranks as before, or go on without restoring it."
            )
        portable.set_rng_state(state["ranks"][job.rank])

    before = global_generators.capture()
    try:
        cluster().together("restore_rng_state()", restore)
    except ReproError:
        global_generators.restore(before)
        raise
