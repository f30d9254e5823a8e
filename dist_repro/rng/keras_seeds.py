"""The seed generators of Keras 3 on a backend other than TensorFlow, which are keyed once a run has been made."""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dist_repro.rng import derivations, keys

NAME = "keras"
_GLOBAL = "keras.random"
_generators: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def backend() -> str | None:
    keras = sys.modules.get("keras")
    return str(keras.backend.backend()) if keras and hasattr(keras, "ops") else None


def of_layers(modules: Iterable[Any]) -> list[object]:
    """Of the Keras layers among torch's modules, and of the layers inside those, which torch does not list."""
    if backend() in (None, "tensorflow"):  # there, `tensorflow.seed_variables` has them
        return []
    layers = (layer for one in modules if hasattr(type(one), "_flatten_layers") for layer in one._flatten_layers())
    return list({id(one): one for layer in layers for one in layer._seed_generators}.values())


def track(by_model: Mapping[str, Iterable[object]]) -> None:
    """Key these generators from now on, and the one for `keras.random` calls that pass no seed."""
    if backend() not in (None, "tensorflow"):
        settings = importlib.import_module("keras.src.backend.common.global_state")
        if settings.get_global_attribute("global_seed_generator") is None:  # Keras would draw its seed from `random`
            settings.set_global_attribute("global_seed_generator", sys.modules["keras"].random.SeedGenerator(0))
        _generators[_GLOBAL] = settings.get_global_attribute("global_seed_generator")
        _generators.update({f"{name} {i}": one for name, held in by_model.items() for i, one in enumerate(held)})


def reset() -> None:
    _generators.clear()


def is_keyed() -> bool:
    return bool(_generators)


def keyed_states() -> set[int]:
    """The ids of their tensors."""
    return {id(generator.state.value) for generator in _generators.values()}


def rekey(key: bytes, devices: object) -> None:
    if devices != []:  # they may be on a device, which a loader's worker cannot use
        load({name: [keys.integer(derivations.held_generator(key, name), 30), 0] for name in _generators})


def capture(devices: object) -> dict[str, object]:
    copy = sys.modules["keras"].ops.copy
    return {name: copy(generator.state.value) for name, generator in _generators.items() if devices != []}


def restore(snapshot: Mapping[str, object]) -> None:
    for name, generator in _generators.items():
        if name in snapshot:
            generator.state.assign(snapshot[name])


def export() -> dict[str, list[int]]:
    return {name: generator.state.numpy().tolist() for name, generator in _generators.items()}


def load(exported: Mapping[str, list[int]]) -> None:
    restore({name: np.array(words, np.int32) for name, words in exported.items()})
