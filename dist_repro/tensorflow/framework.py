"""What TensorFlow provides to the core. It has no probe: gradients never leave a traced function."""

from dist_repro.checkpoint.encoding import CODECS
from dist_repro.checkpoint.leaves import LEAVES
from dist_repro.rng.global_generators import LIBRARIES, PATCHES
from dist_repro.startup.determinism import SWITCHES
from dist_repro.startup.fusion import TAKE_APART
from dist_repro.state.entries import ADAPTERS, FINDERS
from dist_repro.state.inspection import INSPECTORS
from dist_repro.tensorflow import (
    generators,
    graphs,
    horovod,
    inspector,
    kept_values,
    leaves,
    py_functions,
    settings,
    state,
    tensors,
    traced_ops,
    untracked,
)
from dist_repro.tensorflow.data import host_copies, loose, reshuffles
from dist_repro.trace.fingerprints import FINGERPRINTERS


def _patch() -> None:
    host_copies.install()
    loose.install()
    reshuffles.install()
    leaves.install()
    traced_ops.install()
    graphs.install()
    kept_values.install()
    py_functions.install()


LIBRARIES.fill("tensorflow", generators)
PATCHES.fill("tensorflow", _patch)
SWITCHES.fill("tensorflow", settings)
TAKE_APART.fill("tensorflow", horovod.take_groups_apart)
ADAPTERS.fill("tensorflow", state)
INSPECTORS.fill("tensorflow", inspector)
LEAVES.fill("tensorflow", leaves)
FINDERS.fill("tensorflow", untracked)
CODECS.fill("tensorflow", tensors)
FINGERPRINTERS.fill("tensorflow", tensors)
