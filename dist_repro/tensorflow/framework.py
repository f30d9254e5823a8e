"""What TensorFlow provides to the core. It has no probe: gradients never leave a traced function."""

from dist_repro.frameworks import Framework
from dist_repro.tensorflow import generators, settings, state, tensors, trace, untracked

FRAMEWORK = Framework(
    generators=generators, settings=settings, state=state, tensors=tensors, fingerprints=trace, untracked=untracked
)
