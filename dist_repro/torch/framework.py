"""What PyTorch provides to the core."""

from dist_repro.checkpoint.encoding import CODECS
from dist_repro.rng.global_generators import LIBRARIES, PATCHES
from dist_repro.startup.determinism import SWITCHES
from dist_repro.state.entries import ADAPTERS, FINDERS
from dist_repro.state.inspection import INSPECTORS
from dist_repro.torch import generators, hooks, recomputation, settings, splits
from dist_repro.torch.state import entries, inspector, tensors, untracked
from dist_repro.torch.trace import probe, tensor_fingerprints
from dist_repro.trace.fingerprints import FINGERPRINTERS
from dist_repro.trace.recorder import PROBES


def _patch() -> None:
    hooks.keep_on_optimizers()
    splits.install()
    recomputation.install()


LIBRARIES.fill("torch", generators)
PATCHES.fill("torch", _patch)
SWITCHES.fill("torch", settings)
ADAPTERS.fill("torch", entries)
INSPECTORS.fill("torch", inspector)
FINDERS.fill("torch", untracked)
CODECS.fill("torch", tensors)
FINGERPRINTERS.fill("torch", tensor_fingerprints)
PROBES.fill("torch", probe.probe)
