"""What users write for themselves where a tool leaves it to them. A contender is charged the lines that it uses."""

import random

import numpy as np
import torch

from benchmarks.compare.job import Digits


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_worker(_):
    seed_all(torch.initial_seed())


def get_generators():
    name, words, *rest = np.random.get_state()
    return random.getstate(), (name, words.tolist(), *rest), torch.get_rng_state()


def set_generators(state):
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


class StatefulDigits(Digits):
    def state_dict(self):
        return {"generators": get_generators()}

    def load_state_dict(self, state):
        set_generators(state["generators"])
