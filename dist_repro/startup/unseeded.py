"""Finds weights that were drawn before anything had seeded torch, so that a trainer can refuse them.

Such weights differ in each launch. A script that has no `init`, or calls it late, gives no other sign of that.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from dist_repro import job
from dist_repro.errors import ReproError

#: By id, each such parameter, and its count of changes in place.
_found: dict[int, tuple[weakref.ref[Any], int]] = {}


def is_unseeded() -> bool:
    """torch starts from 64 random bits. The seeds that scripts set must fit NumPy's 32."""
    torch = sys.modules.get("torch")
    return torch is not None and not job.started() and torch.initial_seed() >= 1 << 32


def _changes(parameter: Any) -> int:
    return int(parameter._version)  # noqa: SLF001


def note() -> None:
    """Call it before the generators are seeded."""
    if not is_unseeded():
        return
    torch = sys.modules["torch"]
    if not torch.get_rng_state().equal(torch.Generator().manual_seed(torch.initial_seed()).get_state()):
        # Biases and the scales of norm layers often start from constants.
        parameter = torch.nn.Parameter
        drawn = [one for one in gc.get_objects() if type(one) is parameter and one.dim() > 1]
        _found.update({id(one): (weakref.ref(one), _changes(one)) for one in drawn if not one.is_inference()})


def refuse(models: Iterable[Any]) -> None:
    """Raise if a model still has such weights. Ones that have been loaded or drawn again since are fine."""
    note()
    for model in models:
        for name, parameter in model.named_parameters() if _found else ():
            reference, changes = _found.get(id(parameter), (lambda: None, 0))
            if reference() is parameter and changes == _changes(parameter):
                raise ReproError(
                    f"{type(model).__name__} was built before any seed was set, so {name} may start from other values "
                    "in each launch. Call dist_repro.init(seed) before you build the model."
                )
