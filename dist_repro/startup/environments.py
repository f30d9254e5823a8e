"""Describes everything outside the program that can change its bits."""

from __future__ import annotations

import functools
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from dist_repro.job import Scalar
from dist_repro.process.overrides import users_hash_seed
from dist_repro.startup import determinism, fusion
from dist_repro.version import __version__

#: Its names depend on the frameworks that are imported, and on the release that has recorded it.
Environment = dict[str, Scalar]
#: For each name, the value then and the value now.
Changes = dict[str, tuple[Scalar, Scalar]]

VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUBLAS_WORKSPACE_CONFIG",
    "MKL_CBWR",
    "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM",
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_MAX_CTAS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_CTAS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NVLS_ENABLE",
    "NCCL_PROTO",
    "NCCL_TUNER_PLUGIN",
    "NPY_DISABLE_CPU_FEATURES",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "OPENCV_IPP",
    "TF_CUDNN_DETERMINISTIC",
    "TF_DETERMINISTIC_OPS",
    "TF_XLA_FLAGS",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
)


@functools.cache
def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()


def environment() -> Environment:
    """Versions, hardware, switches and variables that can change bits, as a flat dict."""
    found: Environment = {
        "dist_repro": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "flushes_denormals": sys.float_info.min / 2 == 0,
        "deterministic": determinism.mode(),
        **{name: os.environ.get(name) for name in VARIABLES},
        **fusion.environment(),
        "PYTHONHASHSEED": users_hash_seed(),
    }
    for name in ("horovod", "jax", "keras"):
        if module := sys.modules.get(name):
            found[name] = getattr(module, "__version__", None)
    if mpi := sys.modules.get("mpi4py.MPI"):
        found["mpi"] = "{} {}.{}.{}".format(mpi.get_vendor()[0], *mpi.get_vendor()[1])
    for switches in determinism.SWITCHES.active():
        found.update(switches.environment())
    return found


def changes(then: Mapping[str, Scalar], now: Mapping[str, Scalar]) -> Changes:
    """The values that differ. A key that only one side has is left out, as a GPU's is before it has started."""
    return {name: (then[name], now[name]) for name in then if name in now and then[name] != now[name]}
