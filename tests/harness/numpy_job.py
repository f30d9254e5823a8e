"""A job that needs no framework, on any backend."""

import random

import numpy as np

import dist_repro


def new_run(path, seed=1, size=50, **options):
    dist_repro.init(seed)
    state = {"weights": np.zeros(size), "counters": {"seen": 0}}
    return dist_repro.Run(path, state, **options), state


def train(run, state, total, at_step=lambda step: None):
    for step in run.steps(total):
        at_step(step)
        state["weights"] += np.random.rand(state["weights"].size) * random.random()
        state["counters"]["seen"] += 1
    return state["weights"].tobytes()


def finish(path, total, at_step=lambda step: None, **options):
    """The step that it resumed at, and the final weights."""
    run, state = new_run(path, **options)
    return run.resume(), train(run, state, total, at_step)
