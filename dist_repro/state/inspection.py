"""What a framework tells the search for changed attributes about its objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from dist_repro import frameworks


class Slot(NamedTuple):
    """One attribute of one object."""

    owner: object
    name: str
    value: Any
    #: Whether it is the framework's own, such as `training` or a buffer, and so is written through `setattr`.
    managed: bool = False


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
        """Whether an object of a library may have state, as a module, a dataset or a sampler may."""

    def saves_itself(self, value: object) -> bool:
        """Whether it is an optimizer or the like, which is saved as an entry wherever it is found."""

    def slots(self, owner: object) -> Iterable[tuple[str, Slot]] | None:
        """The attributes of a framework's object, without its machinery, by their step in a path. None for another."""

    def weights(self, owner: object) -> Iterable[tuple[str, Slot]]:
        """A module's own parameters and persistent buffers, which `slots` leaves out."""


#: A framework whose objects are steered by no Python attributes has none.
INSPECTORS = frameworks.Slot[Inspector]()
