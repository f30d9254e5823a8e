"""How we look into the user's objects: one walk, one reader of attributes, and one meaning of "the user's code".

Libraries are told from the user's code by what a package is, and never by where it is installed. So a program
behaves alike in a checkout and in site-packages.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, Callable, Generic, TypeVar, cast

#: An object lists, under this name, its attributes that are to be left alone.
EXEMPT = "dist_repro_exempt"

#: Large libraries whose globals hold no generator that a dataset draws from. Searching them would take seconds.
#: The list decides which generators are keyed, so a change to it may change users' results.
_KNOWN = frozenset(
    """accelerate albumentations cv2 datasets dist_repro fsspec h5py jax keras kornia lhotse librosa lightning
    matplotlib monai numba numpy pandas PIL pyarrow pydantic pytorch_lightning scipy skimage sklearn tensorflow timm
    tokenizers torch torchaudio torchdata torchvision tqdm transformers webdataset""".split()  # noqa: SIM905
)
#: These launch, drive or log the user's code. Neither their variables nor their objects hold what a user would save.
MACHINERY = frozenset(
    """_pytest absl accelerate argparse click deepspeed dist_repro fire horovod hydra keras lightning lightning_fabric
    logging multiprocessing os pathlib pluggy pytest pytorch_lightning rich submitit tensorflow tf_keras threading torch
    tqdm transformers trl typer""".split()  # noqa: SIM905
)

#: Text such as `.blocks[2]`, or a tuple of keys. The path of a child is its parent's, plus one step.
Path = TypeVar("Path", str, tuple[object, ...])
Function = TypeVar("Function", bound=Callable[..., object])


def remembered(function: Function) -> Function:
    """Cache what it says of each class."""
    return cast(Function, functools.lru_cache(4096)(function))


@dataclass
class Node(Generic[Path]):
    """A value, and the way by which a walk has come to it."""

    path: Path
    value: Any
    parent: Node[Path] | None = None
    depth: int = 0
    #: False if the walk has met the same object before.
    is_first: bool = True

    def ancestors(self) -> Iterator[Node[Path]]:
        """The nodes above this one, ending with the root."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


def walk(
    roots: Iterable[tuple[Path, object]],
    children: Callable[[Node[Path]], Iterable[tuple[Path, object]]],
    *,
    max_depth: int = sys.maxsize,
    depth_first: bool = False,
    enter_again: bool = False,
) -> Iterator[Node[Path]]:
    """Yield the roots and all that they reach, nearest first unless `depth_first`.

    `children` says what to follow from a node, as steps and values. It is called after the node has been yielded.
    An object is yielded each time that it is met, but entered only the first time, unless `enter_again`.

    The order is frozen: generators are keyed by their paths, and checkpoints store paths too.
    """
    queue = deque(Node(path, value) for path, value in roots)
    seen: dict[int, object] = {}  # holds the objects too, so that no id is reused
    while queue:
        node = queue.popleft()
        node.is_first = id(node.value) not in seen
        seen[id(node.value)] = node.value
        yield node
        if (node.is_first or enter_again) and node.depth < max_depth:
            below = [Node(node.path + step, child, node, node.depth + 1) for step, child in children(node)]
            if depth_first:
                queue.extendleft(reversed(below))
            else:
                queue.extend(below)


def attributes_of(value: object) -> dict[str, Any]:
    """What an object stores, read without running its properties or its `__getattr__`."""
    found = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if type(member) is MemberDescriptorType:
                    with suppress(AttributeError):
                        found[name] = member.__get__(value)
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def follow(chain: tuple[str, ...], values: Mapping[str, object]) -> tuple[Any, tuple[str, ...]]:
    """The last object that a variable reaches through these stored attributes, and the names that are left."""
    value, rest = values.get(chain[0]), chain[1:]
    while rest and rest[0] in (stored := attributes_of(value)):
        value, rest = stored[rest[0]], rest[1:]
    return value, rest


def set_attribute(owner: object, name: str, value: object) -> None:
    """Store it where `attributes_of` finds it, without running a property or `__setattr__`."""
    member = getattr(type(owner), name, None)
    if type(member) in (MemberDescriptorType, GetSetDescriptorType):
        member.__set__(owner, value)  # type: ignore[union-attr]
    else:
        object.__getattribute__(owner, "__dict__")[name] = value


def declared(owner: object, name: str) -> Any:
    """An attribute, or None. An object that makes up whatever it is asked for has only those that it stores."""
    invents = hasattr(owner, "no_such_attribute")
    return None if invents and inspect.getattr_static(owner, name, None) is None else getattr(owner, name, None)


def exempt_names(cls: type, attributes: Mapping[str, Any]) -> Container[str]:
    """The names that an object of this class, with these attributes, exempts. Its own list replaces its class's."""
    names: Container[str] = attributes.get(EXEMPT, getattr(cls, EXEMPT, ()))
    return names


def followed_attributes(value: object) -> dict[str, Any]:
    """An object's attributes, without those that it exempts."""
    found = attributes_of(value)
    exempt = exempt_names(type(value), found)
    return {name: item for name, item in found.items() if name not in exempt}


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


@functools.cache
def is_standard(package: str) -> bool:
    """Whether it is part of Python. A user's `code.py` or `random.py` is not."""
    module = sys.modules.get(package)
    filename = getattr(module, "__file__", None)
    if not isinstance(filename, str):
        return package != "__main__" and module is not None and not hasattr(module, "__path__")
    inside = os.path.relpath(filename, sysconfig.get_path("stdlib")).split(os.sep)
    return inside[0] not in ("..", "site-packages", "dist-packages")


def _is_versioned(package: str) -> bool:
    return package != "__main__" and "__version__" in getattr(sys.modules.get(package), "__dict__", ())


def is_known_library(package: str) -> bool:
    """Whether it is part of Python, or a large library that we know. A user's own `datasets.py` has no version."""
    return is_standard(package) or (package in _KNOWN and _is_versioned(package))


def is_library(package: str, home: Container[str]) -> bool:
    """Whether a package is a library, and not the user's code.

    Published libraries nearly always have a `__version__`, and a script's helpers hardly ever. The user's own package
    may have one too, so `home` names the packages that the caller has reason to take for the user's.
    """
    return is_known_library(package) or (package not in home and _is_versioned(package))


def is_machinery(module_globals: Mapping[str, Any]) -> bool:
    """Whether a module's code only launches, drives or serves the user's."""
    # Under `python -m`, only the spec tells which package `__main__` is a part of.
    package = package_of(getattr(module_globals.get("__spec__"), "name", module_globals.get("__name__")))
    return package != "__main__" and (package in MACHINERY or (package in sys.modules and is_known_library(package)))
