"""Seeded calls of the functions that reach each op of ours, and ways to watch or redirect those ops."""

import random
from functools import partial

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from dist_repro.torch.kernels.registration import FORMS
from tests.harness.device import DEVICE

#: The ops whose CUDA kernels call `alertNotDeterministic` whatever their arguments, or add with atomics in silence.
#: They are taken from torch's sources, and not from our tables.
VARYING = set(
    """
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward avg_pool3d_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward max_pool3d_with_indices_backward fractional_max_pool2d_backward
    fractional_max_pool3d_backward max_unpool2d max_unpool3d upsample_linear1d_backward upsample_bilinear2d_backward
    upsample_trilinear3d_backward upsample_bicubic2d_backward _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa_backward reflection_pad1d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward grid_sampler_2d_backward grid_sampler_3d_backward
    cudnn_grid_sampler_backward nll_loss2d_forward _ctc_loss_backward put_ index_reduce index_reduce_
    """.split()  # noqa: SIM905
)
#: These are refused for some arguments, or by older torch.
SOMETIMES_VARYING = {
    *("reflection_pad2d_backward", "cumsum", "kthvalue", "histc", "bincount", "median", "nanmedian"),
    *("scatter_reduce", "scatter_reduce_", "_embedding_bag_dense_backward"),
}


def name_of(operator):
    return operator.__name__.partition(".")[0]


class Calls(TorchDispatchMode):
    """Lists each op with its arguments and its result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator, args, result := operator(*args, **(kwargs or {}))))
        return result

    def names(self):
        return {name_of(operator) for operator, *_ in self.seen}


def by_cuda_kernel(operator, *arguments):
    """Without a card, the kernel that is registered for CUDA gets the CPU's tensors."""
    if DEVICE == "cuda":
        return operator(*arguments)
    if hasattr(operator, "redispatch"):
        return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *arguments)
    return operator._op_dk(torch._C.DispatchKey.CUDA, *arguments)


class AsOnCuda(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return by_cuda_kernel(operator, *args) if name_of(operator) in FORMS else operator(*args, **(kwargs or {}))


class Draw(random.Random):
    def __init__(self, seed, *, empty=False):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.batch = 0 if empty else self.randint(1, 2)

    def flag(self):
        return self.random() < 0.5

    def sizes(self, axes, least=1):
        return [self.randint(least, {1: 23, 2: 8, 3: 5}[axes]) for _ in range(axes)]

    def values(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def images(self, sizes, *, may_lack_batch=False):
        batch = [] if may_lack_batch and self.batch and self.random() < 0.25 else [self.batch]
        return self.values(*batch, self.randint(1, 3), *sizes)

    def classes(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)


# Each of these returns a function, and the tensors that it takes.


def adaptive(function, axes, draw):
    sizes = draw.sizes(axes)
    sizes[-1] += 1  # an output of one pixel is a plain mean
    return partial(function, output_size=sizes), [draw.images(draw.sizes(axes), may_lack_batch=True)]


def windows(draw):
    kernel = [draw.randint(1, 3) for _ in range(3)]
    options = {"kernel_size": kernel, "padding": [draw.randint(0, size // 2) for size in kernel]}
    options.update(ceil_mode=draw.flag(), stride=draw.choice([None, 2, [draw.randint(1, 3) for _ in range(3)]]))
    return options, [draw.images(draw.sizes(3, 3), may_lack_batch=True)]


def avg_pool3d(draw):
    options, inputs = windows(draw)
    options.update(count_include_pad=draw.flag(), divisor_override=draw.choice([None, None, 5]))
    return partial(F.avg_pool3d, **options), inputs


def max_pool3d(draw):
    options, inputs = windows(draw)
    return partial(F.max_pool3d, **options), inputs


def max_unpool2d(draw):
    values, indices = F.max_pool2d(draw.images(sizes := draw.sizes(2, 2)), 2, return_indices=True)
    return partial(F.max_unpool2d, kernel_size=2, output_size=sizes), [values, indices]


def resize(name, axes, draw):
    """It calls the op itself, as a scripted model does. On a card, `interpolate` has its own way for some modes."""
    sizes, align_corners = draw.sizes(axes, 2), draw.flag()
    if draw.flag():
        size, scales = draw.sizes(axes), None
    else:
        size, scales = None, [draw.choice([0.5, 0.7, 1.6, 2.0, 2.3]) for _ in sizes]
    return lambda x: getattr(torch.ops.aten, name).vec(x, size, align_corners, scales), [draw.images(sizes)]


def pad(name, axes, draw):
    sizes = draw.sizes(axes, 3)
    margins = [draw.randint(-1, size - 1) for size in reversed(sizes) for _ in range(2)]
    return lambda x: getattr(torch.ops.aten, name)(x, margins), [draw.images(sizes, may_lack_batch=True)]


def grid_sample(draw, **options):
    options = options or {
        "mode": draw.choice(["bilinear", "nearest", "bicubic"]),
        "padding_mode": draw.choice(["zeros", "border", "reflection"]),
        "align_corners": draw.flag(),
    }
    grid = draw.values(draw.batch, draw.randint(1, 4), draw.randint(1, 4), 2) * draw.choice([0.5, 2.5])
    return partial(F.grid_sample, **options), [draw.images(draw.sizes(2)), grid]


def nll_loss(draw):
    scores = draw.images(sizes := draw.sizes(draw.randint(1, 3), 2))
    target, ignored = draw.classes(0, scores.shape[1], draw.batch, *sizes), draw.choice([-100, 255])
    target.view(-1)[::3] = ignored
    reduction = draw.choice(["none", "mean", "sum"])

    def loss(scores, target, weight=None):
        return F.nll_loss(scores, target, weight if weight is None else weight.detach(), None, ignored, None, reduction)

    return loss, [scores, target, *[draw.values(scores.shape[1]).abs()] * draw.flag()]


def ctc_loss(draw):
    batch = max(1, draw.batch)  # torch refuses an empty one
    lengths = [[draw.randint(low, high) for _ in range(batch)] for low, high in [(5, 7), (0, 3)]]
    targets = draw.classes(1, 4, batch, 3) if draw.flag() else draw.classes(1, 4, sum(lengths[1]))
    lengths = [torch.tensor(one) for one in lengths] if draw.flag() else lengths

    def loss(scores, targets):
        return F.ctc_loss(scores.log_softmax(2), targets, *lengths, zero_infinity=True)

    return loss, [draw.values(7, batch, 4), targets]


_RESIZING = {"upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_trilinear3d": 3, "upsample_bicubic2d": 2}
_RESIZING.update(_upsample_bilinear2d_aa=2, _upsample_bicubic2d_aa=2)
_PADDING = ["reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "replication_pad3d"]

CASES = {
    "_adaptive_avg_pool2d_backward": partial(adaptive, F.adaptive_avg_pool2d, 2),
    "_adaptive_avg_pool3d_backward": partial(adaptive, F.adaptive_avg_pool3d, 3),
    "adaptive_max_pool2d_backward": partial(adaptive, F.adaptive_max_pool2d, 2),
    "adaptive_max_pool3d_backward": partial(adaptive, F.adaptive_max_pool3d, 3),
    "avg_pool3d_backward": avg_pool3d,
    "max_pool3d_with_indices_backward": max_pool3d,
    "max_unpool2d": max_unpool2d,
    **{f"{name}_backward": partial(resize, name, axes) for name, axes in _RESIZING.items()},
    **{f"{name}_backward": partial(pad, name, int(name[-2])) for name in _PADDING},
    "grid_sampler_2d_backward": grid_sample,
    "cudnn_grid_sampler_backward": partial(grid_sample, align_corners=True),
    "nll_loss2d_forward": nll_loss,
    "_ctc_loss_backward": ctc_loss,
}


def case(name, seed, device="cpu", **options):
    """A function and its inputs, of which the first one or two need gradients."""
    function, inputs = CASES[name](Draw(seed, **options))
    inputs = [one.to(device) for one in inputs]
    return function, [one.requires_grad_(one.is_floating_point() and place < 2) for place, one in enumerate(inputs)]


def call_of(name, function, inputs):
    """The arguments that the op gets in this function's forward or backward pass on the CPU. None if it gets none."""
    if name == "cudnn_grid_sampler_backward":
        gradient, image, grid, *_ = call_of("grid_sampler_2d_backward", function, inputs)
        return image, grid, gradient
    with Calls() as calls:
        output = function(*inputs)
        output.backward(Draw(0).values(*output.shape).to(output.dtype))
    return next((arguments for operator, arguments, _ in calls.seen if name_of(operator) == name), None)


def operator_for(name, arguments):
    """CTC has a second overload, for lengths in tensors."""
    has_tensors = name == "_ctc_loss_backward" and isinstance(arguments[3], torch.Tensor)
    return getattr(getattr(torch.ops.aten, name), "Tensor" if has_tensors else "default")


def by_torch(name, *arguments):
    """With torch's own kernel, for tensors on the CPU or the meta device."""
    if name == "cudnn_grid_sampler_backward":
        image, grid, gradient = arguments
        return by_torch("grid_sampler_2d_backward", gradient, image, grid, 0, 0, True, [True, True])
    torch.set_deterministic_debug_mode("default")
    try:
        return operator_for(name, arguments)(*arguments)
    finally:
        torch.set_deterministic_debug_mode("error")
