"""Makes `random_split` without a generator of its own split alike on all ranks, and alike after a resume."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import torch
import torch.utils.data.dataset

from dist_repro import job
from dist_repro.process import steps
from dist_repro.rng import derivations, keys, split_check, streams
from dist_repro.rng.global_generators import counters
from dist_repro.rng.set_up_draws import SPLIT, set_up_draws
from dist_repro.torch import generators

(_GENERATOR,) = generators.KINDS


def install() -> None:
    """Replace the function that `random_split` shuffles with. A script may have imported that by name already."""
    vars(torch.utils.data.dataset)["randperm"] = _permutation
    _set_up_generator.cache_clear()


def _keyed(stream: bytes) -> torch.Generator:
    generator = torch.Generator()
    generators.rekey_generator(generator, derivations.library(stream, generators.NAME))
    return generator


@functools.cache
def _set_up_generator(seed: int) -> torch.Generator:
    """It begins where a job of one rank begins, so a script that splits first gets the same rows on any number."""
    return _keyed(derivations.set_up(seed, 0))


def _is_on_own_stream() -> bool:
    """Whether torch's generator is where we have put it, on a stream that this rank has for itself."""
    this = job.current()
    if this.world_size == 1 or streams.in_shared_block():
        return False
    own = [derivations.set_up(this.seed, this.rank)] if job.init_options().get("per_rank", True) else []
    if counters.step >= 0:
        own += [derivations.step(this.seed, counters.step, this.rank)]
        own += [derivations.after_step(this.seed, counters.step + 1, this.rank)]
    seeds = [keys.integer(derivations.library(stream, generators.NAME), 63) for stream in own]
    return torch.initial_seed() in seeds


def _common_generator() -> torch.Generator:
    seed = job.current().seed
    if counters.step < 0:
        return _set_up_generator(seed)
    counters.entries[streams.SPLITS] += 1
    return _keyed(derivations.split(seed, counters.step, counters.entries[streams.SPLITS]))


def _permutation(size: int, *, generator: torch.Generator | None = None, **options: Any) -> torch.Tensor:
    is_default = generator is None or generator is torch.default_generator
    if not is_default or not job.started() or steps.current() is not None or streams.worker_info() is not None:
        return torch.randperm(size, generator=generator, **options)
    if (source := set_up_draws.again(SPLIT, str(size))) is not None:
        generator = torch.Generator()
        generator.set_state(_GENERATOR.unpack(source))
        return torch.randperm(size, generator=generator, **options)
    generator = torch.default_generator
    if _is_on_own_stream():
        torch.randperm(size, **options)  # this rank's later draws stay what they were
        generator = _common_generator()
    source = _GENERATOR.pack(generator.get_state())
    order = torch.randperm(size, generator=generator, **options)
    if not streams.in_shared_block(per_group=True):
        outcome = hashlib.sha256(repr(order[:1024].tolist()).encode()).hexdigest()[:12]
        set_up_draws.note(SPLIT, str(size), outcome, source)
        if generator is torch.default_generator and counters.step < 0 and not streams.in_shared_block():
            split_check.compare_outcome(size, outcome)
    return order
