"""`dist-repro doctor`."""

import importlib
import importlib.metadata
import importlib.util
import os
import socket
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import typer

from dist_repro import coordinator, fingerprint, frameworks
from dist_repro.checkpoint import blobs
from dist_repro.cli import output
from dist_repro.cluster.group import ranks_by_value
from dist_repro.errors import ReproWarning, name_ranks
from dist_repro.rng import libraries

_PACKAGES = ("torch", "tensorflow", "tensorflow-cpu", "keras", "horovod", "mpi4py")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Finding(NamedTuple):
    #: "problem" for what will change bits, "caution" for what may.
    level: str
    setting: str
    finding: str
    remedy: str


def _findings(variables: Mapping[str, str]) -> Iterator[Finding]:
    def bad(name: str, consequence: str, remedy: str = "Unset it.", level: str = "problem") -> Finding:
        value = f"is {variables[name]!r}" if name in variables else "is not set"
        return Finding(level, name, f"It {value}, so {consequence}.", remedy)

    if variables.get("PYTHONHASHSEED", "") in ("", "random"):
        remedy = "Start the job with `dist-repro run -- COMMAND`."
        yield bad("PYTHONHASHSEED", "sets of strings have another order in each process", remedy, "caution")
    if variables.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8") not in (":4096:8", ":16:8"):
        yield bad("CUBLAS_WORKSPACE_CONFIG", "cuBLAS may not be deterministic", "Unset it, or use :4096:8.")
    if variables.get("HOROVOD_FUSION_THRESHOLD", "0") != "0":
        yield bad(
            "HOROVOD_FUSION_THRESHOLD", "timing orders the gradients' sums if hvd.init() comes first", "Set it to 0."
        )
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


def _packages() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[f"{package} installed"] = importlib.metadata.version(package)
    return found


def _gpus() -> dict[str, Any]:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return {"gpus": ", ".join(sorted({torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())}))}
    if (tf := sys.modules.get("tensorflow")) and (devices := tf.config.list_physical_devices("GPU")):
        details = map(tf.config.experimental.get_device_details, devices)
        return {"gpus": ", ".join(sorted({detail.get("device_name", "unknown") for detail in details}))}
    return {"gpus": None}


def _summarize(by_rank: list[Any]) -> dict[str, Any]:
    findings = [
        {
            **Finding(*finding)._asdict(),
            "ranks": [r for r, one in enumerate(by_rank) if list(finding) in one["findings"]],
        }
        for finding in dict.fromkeys(tuple(finding) for one in by_rank for finding in one["findings"])
    ]
    differences = {}
    for name in dict.fromkeys(name for one in by_rank for name in one["environment"]):
        groups = ranks_by_value([one["environment"].get(name) for one in by_rank])
        if len(groups) > 1:
            differences[name] = [{"value": value, "ranks": ranks} for value, ranks in groups.items()]
    streams = [stream for one in by_rank for stream in one["streams"]]
    distinct = len(set(streams)) == len(streams)
    healthy = distinct and not differences and all(finding["level"] != "problem" for finding in findings)
    return {
        "verdict": "healthy" if healthy else "problems",
        "world_size": len(by_rank),
        "hosts": sorted({one["host"] for one in by_rank}),
        "environment": by_rank[0]["environment"],
        "findings": findings,
        "differences": differences,
        "streams_distinct": distinct,
    }


def _show(report: dict[str, Any]) -> None:
    several = report["world_size"] > 1
    output.table(
        ["With init() called", "Value"], [item for item in report["environment"].items() if item[1] is not None]
    )
    for found in report["findings"]:
        where = f" on {name_ranks(found['ranks'])}" if several else ""
        output.say(
            f"\n{found['level'].capitalize()}{where}: {found['setting']}",
            "red" if found["level"] == "problem" else "yellow",
        )
        output.say(f"  {found['finding']} {found['remedy']}")
    if report["differences"]:
        output.say("\nProblem: the ranks differ. Give all hosts the same hardware, packages and variables.\n", "red")
        rows = ((n, g["value"], name_ranks(g["ranks"])) for n, groups in report["differences"].items() for g in groups)
        output.table(["Setting", "Value", "On"], rows)
    if several:
        streams = "each has its own streams" if report["streams_distinct"] else "some share a random stream"
        output.say(
            f"\n{report['world_size']} ranks on {len(report['hosts'])} host(s), over {report['backend']}: {streams}."
        )
    healthy = report["verdict"] == "healthy"
    output.say("\nNo problems found." if healthy else "\nProblems found.", "bold green" if healthy else "bold red")


def doctor(
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the other ranks.")] = 120,
    as_json: output.AsJson = False,
) -> None:
    """Show settings that undermine determinism, each with its remedy.

    Under a launcher, as in `torchrun --nproc-per-node 2 -m dist_repro doctor`, it also shows how the ranks differ.
    Exit status: 0 no problems, 1 problems, 2 unusable.
    """
    variables = dict(os.environ)
    with output.refusals(as_json), warnings.catch_warnings():
        warnings.simplefilter("ignore", ReproWarning)  # the findings say the same
        # One is enough, and each takes seconds.
        if framework := next(filter(importlib.util.find_spec, frameworks.NAMES), None):
            importlib.import_module(framework)
        job = coordinator.init(0, timeout=timeout)

        def examine() -> dict[str, Any]:
            given = {name: variables.get(name) for name in (*_THREADS, *fingerprint.VARIABLES) if name in variables}
            return {
                "host": socket.gethostname(),
                "environment": {**fingerprint.environment(), **given, **_packages(), **_gpus()},
                "findings": list(_findings(variables)),
                "streams": list(map(blobs.checksum, libraries.host_positions())),
            }

        report = {**coordinator.cluster().agree("dist-repro doctor", examine, _summarize), "backend": job.backend}
    if job.rank == 0:
        output.print_json(report) if as_json else _show(report)
        sys.stdout.flush()
    coordinator.cluster().together("dist-repro doctor", lambda: None)  # a launcher ends all ranks when one fails
    raise typer.Exit(output.GOOD if report["verdict"] == "healthy" else output.BAD)
