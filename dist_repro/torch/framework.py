"""What PyTorch provides to the core."""

from dist_repro.frameworks import Framework
from dist_repro.torch import settings
from dist_repro.torch.rng import generators, recomputation, splits
from dist_repro.torch.state import entries, inspector, tensors, untracked
from dist_repro.torch.trace import probe, tensor_fingerprints


def _patch() -> None:
    splits.install()
    recomputation.install()


FRAMEWORK = Framework(
    generators=generators,
    settings=settings,
    state=entries,
    tensors=tensors,
    fingerprints=tensor_fingerprints,
    untracked=untracked,
    inspector=inspector,
    patch=_patch,
    probe=probe.probe,
)
