"""Softmax regression on the digits with mpi4py and NumPy alone.

RANKS=3 launch/mpirun.sh examples/mpi_numpy.py runs/numpy
"""

import hashlib
import sys

import numpy as np
from mpi4py import MPI
from sklearn.datasets import load_digits

import dist_repro


def main(path):
    job = dist_repro.init(1234)
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    with dist_repro.shared("setup"):
        held_out, train = np.split(np.random.permutation(len(labels)), [360])
        weights = np.random.normal(0, 0.01, (64, 10))
    velocity = np.zeros_like(weights)

    run = dist_repro.Run(path, {"weights": weights, "velocity": velocity}, save_every=70)
    if run.resume() and job.rank == 0:
        print(f"resumed at step {run.steps_done}")
    for _ in run.steps(300):
        batch = np.random.choice(train, 32)  # each step and rank has a stream of its own
        x = images[batch] + np.random.normal(0, 0.05, (32, 64))
        scores = np.exp(x @ weights)
        errors = scores / scores.sum(1, keepdims=True) - np.eye(10)[labels[batch]]
        gradient = x.T @ errors / (32 * job.world_size)
        # One buffer with one layout at every step, so MPI adds in the same order after a resume.
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, gradient)
        velocity *= 0.9
        velocity += gradient
        weights -= 0.2 * velocity
    run.save()

    if job.rank == 0:
        print(f"held-out accuracy: {np.mean((images[held_out] @ weights).argmax(1) == labels[held_out]):.4f}")
        print(f"weights sha256: {hashlib.sha256(weights.tobytes()).hexdigest()}")


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
