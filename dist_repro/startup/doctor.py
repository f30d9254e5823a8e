"""What `dist-repro doctor` finds: settings that undermine determinism on one rank, and how the ranks differ."""

from __future__ import annotations

import importlib.metadata
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal, TypedDict

from dist_repro.checkpoint import blobs
from dist_repro.cluster.group import ranks_by_value
from dist_repro.job import Scalar
from dist_repro.rng import global_generators
from dist_repro.startup import environments, fusion
from dist_repro.startup.determinism import CUBLAS_WORKSPACES
from dist_repro.startup.environments import Environment

_PACKAGES = ("torch", "tensorflow", "tensorflow-cpu", "keras", "horovod", "mpi4py")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


#: A problem will change bits, and a caution may.
Level = Literal["problem", "caution"]


class Finding(TypedDict):
    level: Level
    setting: str
    finding: str
    remedy: str


class RankReport(TypedDict):
    host: str
    environment: Environment
    findings: list[Finding]
    #: A checksum of each global generator's state.
    streams: list[str]


class FindingOnRanks(Finding):
    ranks: list[int]


class ValueOnRanks(TypedDict):
    value: Scalar
    ranks: list[int]


class Report(TypedDict):
    verdict: Literal["healthy", "problems"]
    world_size: int
    hosts: list[str]
    environment: Environment
    findings: list[FindingOnRanks]
    differences: dict[str, list[ValueOnRanks]]
    streams_distinct: bool
    backend: str


def _findings(variables: Mapping[str, str]) -> Iterator[Finding]:
    def bad(name: str, consequence: str, remedy: str = "Unset it.", level: Level = "problem") -> Finding:
        value = f"is {variables[name]!r}" if name in variables else "is not set"
        return Finding(level=level, setting=name, finding=f"It {value}, so {consequence}.", remedy=remedy)

    if variables.get("PYTHONHASHSEED", "") in ("", "random"):
        remedy = "Start the job with `dist-repro run -- COMMAND`."
        yield bad("PYTHONHASHSEED", "sets of strings have another order in each process", remedy, "caution")
    if variables.get("CUBLAS_WORKSPACE_CONFIG", CUBLAS_WORKSPACES[0]) not in CUBLAS_WORKSPACES:
        yield bad(
            "CUBLAS_WORKSPACE_CONFIG", "cuBLAS may not be deterministic", f"Unset it, or use {CUBLAS_WORKSPACES[0]}."
        )
    if fusion.THRESHOLD in variables and fusion.follows_timing(variables):
        yield bad(fusion.THRESHOLD, "timing orders the gradients' sums if hvd.init() comes first")
    for name in ("TF_DETERMINISTIC_OPS", "TF_CUDNN_DETERMINISTIC"):
        if variables.get(name, "1").lower() not in ("1", "true"):
            yield bad(name, "TensorFlow is not deterministic if it runs an op before init()")
    for name in ("HOROVOD_AUTOTUNE", "TORCHINDUCTOR_MAX_AUTOTUNE", "PYTORCH_TUNABLEOP_ENABLED"):
        if variables.get(name, "0") not in ("", "0"):
            yield bad(name, "kernels or buffers are chosen by timing")
    algorithms = variables.get("NCCL_ALGO", "").lower()
    if "nvls" in algorithms and not algorithms.startswith("^"):
        yield bad("NCCL_ALGO", "sums other than the pinned reduction's may vary from call to call")
    for name in ("MKL_DYNAMIC", "OMP_DYNAMIC"):
        if variables.get(name, "").lower() == "true":
            yield bad(name, "the number of threads, and each sum with it, depends on the machine's load")
    for name in _THREADS[1:]:
        if name in variables and variables[name] != variables.get("OMP_NUM_THREADS", "1"):
            remedy = "Set OMP_NUM_THREADS alone, or pass init(threads=...)."
            yield bad(name, "code that runs before init() adds with another thread count", remedy, "caution")
    for name in ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"):
        if name in variables:
            yield bad(name, "products have other bits than without it", "Set it alike for every run.", "caution")


def _packages() -> Environment:
    found: Environment = {}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[f"{package} installed"] = importlib.metadata.version(package)
    return found


def _gpus() -> Environment:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return {"gpus": ", ".join(sorted({torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())}))}
    if (tf := sys.modules.get("tensorflow")) and (devices := tf.config.list_physical_devices("GPU")):
        details = map(tf.config.experimental.get_device_details, devices)
        return {"gpus": ", ".join(sorted({detail.get("device_name", "unknown") for detail in details}))}
    return {"gpus": None}


def examine(variables: Mapping[str, str]) -> RankReport:
    """This rank's report. `variables` are those from before `init`."""
    names = (*_THREADS, *environments.VARIABLES, fusion.THRESHOLD, fusion.GROUPS_ONLY)
    given = {name: variables.get(name) for name in names if name in variables}
    return {
        "host": socket.gethostname(),
        "environment": {**environments.environment(), **given, **_packages(), **_gpus()},
        "findings": list(_findings(variables)),
        "streams": list(map(blobs.checksum, global_generators.host_positions())),
    }


def summarize(by_rank: list[RankReport], backend: str) -> Report:
    findings: dict[tuple[str, str], FindingOnRanks] = {}
    for rank, one in enumerate(by_rank):
        for found in one["findings"]:
            findings.setdefault((found["setting"], found["finding"]), {**found, "ranks": []})["ranks"].append(rank)
    differences: dict[str, list[ValueOnRanks]] = {}
    for name in dict.fromkeys(name for one in by_rank for name in one["environment"]):
        groups = ranks_by_value([one["environment"].get(name) for one in by_rank])
        if len(groups) > 1:
            differences[name] = [{"value": value, "ranks": ranks} for value, ranks in groups.items()]
    streams = [stream for one in by_rank for stream in one["streams"]]
    distinct = len(set(streams)) == len(streams)
    healthy = distinct and not differences and all(finding["level"] != "problem" for finding in findings.values())
    return {
        "verdict": "healthy" if healthy else "problems",
        "world_size": len(by_rank),
        "hosts": sorted({one["host"] for one in by_rank}),
        "environment": by_rank[0]["environment"],
        "findings": list(findings.values()),
        "differences": differences,
        "streams_distinct": distinct,
        "backend": backend,
    }
