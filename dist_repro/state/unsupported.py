"""Values of frameworks that we do not support, which get a plain answer."""

from __future__ import annotations

from typing import Any

from dist_repro import frameworks
from dist_repro.errors import ReproError
from dist_repro.rng import keras_seeds


def refuse(name: str, value: Any) -> None:
    """Raise if a value in `state`, which has no `state_dict`, belongs to such a framework."""
    packages, backend = frameworks.packages_of(value), keras_seeds.backend()
    if frameworks.is_jax(value):
        raise ReproError(f"state[{name!r}] {frameworks.NO_JAX}")
    if "keras" in packages and backend == "torch":
        raise ReproError(
            f"state[{name!r}] is a Keras {type(value).__name__}. On Keras's torch backend only models and layers are "
            "supported. Train them with torch.optim and dist_repro.torch.DataLoader, or set KERAS_BACKEND=tensorflow."
        )
    if "keras" in packages and backend not in (None, "tensorflow"):
        raise ReproError(f"state[{name!r}]: Keras's {backend} backend is not supported. Set KERAS_BACKEND=tensorflow.")
