"""What TensorFlow provides to the core. It has no probe: gradients never leave a traced function."""

from dist_repro.checkpoint.encoding import CODECS
from dist_repro.rng.global_generators import LIBRARIES, PATCHES
from dist_repro.startup.determinism import SWITCHES
from dist_repro.state.entries import ADAPTERS, FINDERS
from dist_repro.tensorflow import generators, settings, state, tensors, untracked
from dist_repro.tensorflow.data import host_copies
from dist_repro.trace.fingerprints import FINGERPRINTERS

LIBRARIES.fill("tensorflow", generators)
PATCHES.fill("tensorflow", host_copies.install)
SWITCHES.fill("tensorflow", settings)
ADAPTERS.fill("tensorflow", state)
FINDERS.fill("tensorflow", untracked)
CODECS.fill("tensorflow", tensors)
FINGERPRINTERS.fill("tensorflow", tensors)
