"""Deterministic forms of the CUDA kernels that torch's strict mode refuses.

Each form has the signature of its `aten` op, and is built from ops that are deterministic on CUDA in strict mode. It
makes long sums of half precision in float32. Its result has the strides that torch's would have, since `torch.compile`
counts on those. It keeps no tensor between calls, which a CUDA graph could outlive, and uses no matrix product, which
TF32 would round.

A call that torch can make deterministic keeps torch's bits, with two exceptions where its kernel can vary without
saying so: the backward pass of `AdaptiveMaxPool3d`, and that of `grid_sample` through cuDNN. The forms need memory in
proportion to their inputs and outputs, and differ from torch's kernels by rounding. In `MaxUnpool`, which has our form
on a CPU too, the last of several values for one index counts.
"""
