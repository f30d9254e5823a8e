"""What a framework tells the search for changed attributes about its objects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from dist_repro import frameworks


class Hooks(tuple[Any, ...]):
    """The hooks on a module, a tensor or an optimizer. They count as one of its attributes."""

    __slots__ = ()


class Inspector(Protocol):
    """What a framework knows of its objects."""

    def is_tensor(self, value: object) -> bool:
        """Whether it is a plain tensor, as opposed to a parameter, which some entry saves."""

    def is_array(self, value: object) -> bool:
        """Whether it is a tensor or a parameter."""

    def version(self, array: object) -> tuple[int, int] | None:
        """For a tensor, a value that changes with each write to it."""

    def with_gradient(self, tensor: Any, lost: str | None) -> Any:
        """A tensor that requires gradients. `lost` names the variable, if its graph was not saved."""

    def is_part(self, value: object) -> bool:
        """Whether it is a dataset, a sampler, or an object that saves itself."""

    def saves_itself(self, value: object) -> bool:
        """Whether it is an optimizer or the like, which is saved as an entry wherever it is found."""

    def recipe(self, value: object) -> object:
        """For a dataset, a loader or the like, plain values that say how it was built. None for any other value."""

    def fields(self, owner: object, *, with_weights: bool) -> dict[str, object] | None:
        """The attributes of a framework's object, without its machinery. None for another object."""

    def hooks(self, owner: object) -> dict[str, object]:
        """As an attribute, the `Hooks` on a tensor, if it has any."""

    def assign(self, owner: object, name: str, value: object) -> bool:
        """Set one of those, or delete it if the value is `...`. False for another object, which is left alone."""

    def weights(self, owner: object) -> Iterable[tuple[str, object]]:
        """By name, a module's own parameters and persistent buffers."""

    def optimizer_parts(self, owner: object) -> Iterable[tuple[object, str, object]]:
        """Its groups, moments and gradients, which loading may replace. Each follows its parameter and a key."""

    def is_module(self, value: object) -> bool: ...

    def is_layer_with_weights(self, owner: object, value: object) -> bool:
        """Whether the value adds to the weights of this module."""

    def synchronize(self) -> None:
        """Wait for the work on all streams of the devices that this process uses."""


#: A framework whose objects are steered by no Python attributes has none.
INSPECTORS = frameworks.Slot[Inspector]()


def synchronize() -> None:
    """Call it before reading the script's tensors. Another stream, or a copy to the host, may still be writing them."""
    for inspector in INSPECTORS.active():
        inspector.synchronize()


@contextmanager
def synchronized() -> Iterator[None]:
    """For writing the script's tensors, which it may then use on any stream."""
    synchronize()
    yield
    synchronize()
