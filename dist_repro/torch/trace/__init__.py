"""Fingerprints of torch's tensors, gradients and module outputs."""

# Models that were pickled inside a detailed step refer to the hook by this path.
from dist_repro.torch.trace.probe import _Hook as _Hook
