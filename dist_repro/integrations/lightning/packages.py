"""Lightning comes under two names. A trainer of either takes a callback of the other, but not a strategy."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from dist_repro.errors import missing_extra

_NAMES = ("lightning.pytorch", "pytorch_lightning")

try:
    import torch  # noqa: F401

    _is_old = "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
    Callback: Any = importlib.import_module(_NAMES[_is_old]).Callback
except ImportError as _error:
    raise missing_extra("dist_repro.integrations.lightning", "lightning", "lightning") from _error


def package_of(value: object) -> ModuleType:
    modules = [cls.__module__ for cls in type(value).__mro__]
    return next(sys.modules[name] for name in _NAMES if any(one.startswith(f"{name}.") for one in modules))


def used_by(variables: Mapping[str, object]) -> str:
    """The name under which code with these variables has imported Lightning."""
    imported = [name for name in _NAMES if name in sys.modules]
    homes = {value.__name__ for value in variables.values() if isinstance(value, ModuleType)}
    homes |= {value.__module__ for value in variables.values() if isinstance(value, type)}
    used = [name for name in imported if any(home.partition(".")[0] == name.partition(".")[0] for home in homes)]
    return (used or imported)[0]
