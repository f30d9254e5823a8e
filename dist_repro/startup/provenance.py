"""What a run was a function of, besides its seed and its environment: config, command line, commit and data."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dist_repro.errors import ReproError
from dist_repro.frameworks import is_instance
from dist_repro.job import Scalar
from dist_repro.process import secrets
from dist_repro.process.secrets import MASK, masks_by_name
from dist_repro.startup import environments
from dist_repro.storage.folders import Folder

#: For each of "config", "command", "git" and "data", values by name.
Provenance = dict[str, dict[str, Scalar]]
Changes = dict[str, environments.Changes]

#: Stands for the run's own directory, which two runs that are otherwise alike never share.
_RUN = "<run>"
_MAX_SETTINGS = 10_000
_MAX_TEXT = 500
_GIT_STATUS = "--no-optional-locks status --porcelain=2 --branch --untracked-files=no"


def _clean(text: str, home: Folder) -> str:
    """Text without secrets, without addresses, and with a stand-in for the run."""
    if str(home.location) in (text.rstrip("/"), os.path.abspath(os.path.expanduser(text))):
        return _RUN
    return re.sub(r" at 0x[0-9a-f]+", "", secrets.masked(text[: 10 * _MAX_TEXT]))[:_MAX_TEXT]


def _as_mapping(value: Any) -> Mapping[object, object] | None:
    if is_instance(value, "omegaconf", "DictConfig"):
        plain: Mapping[object, object] = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
        return plain
    if isinstance(value, argparse.Namespace) or type(value).__name__.endswith("Namespace"):
        return dict(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _flatten(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    if depth > 16:
        raise ReproError(f"config's {name:.100} is nested more than 16 deep, or contains itself. Flatten it.")
    if isinstance(value, enum.Enum):
        value = value.name
    elif isinstance(value, np.generic):
        value = value.item()
    if (mapping := _as_mapping(value)) is not None:
        for key, item in mapping.items():
            yield from _flatten(f"{name}.{key}" if name else str(key), item, depth + 1)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _flatten(f"{name}[{index}]", item, depth + 1)
    else:
        yield name, value


def _is_masked(name: str, value: object) -> bool:
    return value is not None and type(value) is not bool and masks_by_name(name, value)


def _recorded(name: str, value: object, home: Folder) -> Scalar:
    if _is_masked(name, value):
        return MASK
    if value is None or type(value) is bool or type(value) is int or (type(value) is float and np.isfinite(value)):
        return value
    return _clean(str(sorted(map(str, value)) if isinstance(value, (set, frozenset)) else value), home)


def learn_secrets(config: object) -> None:
    """Have the config's secrets recognised wherever else they turn up."""
    for name, value in itertools.islice(_flatten("", config), _MAX_SETTINGS):
        secrets.learn(re.sub(r"\[[0-9]+\]", "", name), value)


def _config(config: object, home: Folder) -> dict[str, Scalar]:
    if _as_mapping(config) is None:
        raise ReproError(
            f"config is a {type(config).__name__}. Pass a mapping, an argparse.Namespace, a dataclass or an OmegaConf "
            "object."
        )
    found = {}
    for name, value in _flatten("", config):
        found[name] = _recorded(name, value, home)
        if len(found) > _MAX_SETTINGS:
            raise ReproError(f"config holds more than {_MAX_SETTINGS:,} values. Leave data out of it.")
    return found


def _command(arguments: Sequence[str], home: Folder) -> str:
    words = [os.path.basename(word) for word in arguments[:1]]
    for before, word in zip(arguments, arguments[1:1000]):
        option, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and not word.startswith("--") and masks_by_name(before, word):
            words.append(MASK)
        elif equals and re.fullmatch(r"[\w.+-]+", option):
            words.append(f"{option}={MASK if masks_by_name(option, value) else _clean(value, home)}")
        else:
            words.append(_clean(word, home))
    return " ".join(word for word in words if not re.match(r"--local[-_]rank=", word))


@functools.cache
def _git() -> dict[str, Scalar]:
    """The commit of the script's checkout, and whether that was clean when first asked. Empty if there is none."""
    folder = os.path.dirname(getattr(sys.modules.get("__main__"), "__file__", None) or "") or "."
    command = ["git", "-C", folder, *_GIT_STATUS.split()]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        lines = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout.splitlines()
        return {"commit": lines[0].split()[-1].decode(), "clean": all(line.startswith(b"#") for line in lines)}
    return {}


def record(config: object, home: Folder, data: Mapping[str, str], *, with_git: bool) -> Provenance:
    found: Provenance = {
        "command": {"line": _command(sys.argv, home)},
        "git": _git() if with_git else {},
        "data": dict(data),
    }
    return found if config is None else {**found, "config": _config(config, home)}


def masked(recorded: Provenance) -> Provenance:
    """A stored record, without the secrets that an earlier release may have let through."""

    def value_of(name: str, value: Scalar) -> Scalar:
        return MASK if _is_masked(name, value) else secrets.masked(value) if isinstance(value, str) else value

    typed = [part for part in ("config", "command") if part in recorded]
    return {**recorded, **{part: {n: value_of(n, v) for n, v in recorded[part].items()} for part in typed}}


def _differ(part: str, then: Scalar, now: Scalar) -> bool:
    if part == "data":  # format 2 has only the first of a fingerprint's two hashes
        return any(a != b for a, b in zip(str(then).split("+"), str(now).split("+")))
    return then != now


def changes(then: Provenance, now: Provenance) -> Changes:
    """The values that differ. What only one side recorded is left out, except for single settings of a config."""
    found: Changes = {}
    then, now = masked(then), masked(now)
    for part in then.keys() & now.keys():
        names = {**then[part], **now[part]} if part == "config" else [name for name in then[part] if name in now[part]]
        pairs = {name: (then[part].get(name, "absent"), now[part].get(name, "absent")) for name in names}
        if differing := {name: pair for name, pair in pairs.items() if _differ(part, *pair)}:
            found[part] = differing
    return found


def label(part: str, name: str) -> str:
    return f"data of state[{name!r}]" if part == "data" else f"{part} {name}"


def describe(found: Changes, *parts: str) -> list[str]:
    return [
        f"{label(part, name)} was {then!r} and is {now!r}"
        for part in parts
        for name, (then, now) in found.get(part, {}).items()
    ]
