"""Each deterministic form of ours beside torch's own kernel: alone, and in the step of a model that needs it.

On a CPU the forms take the place of the CPU's kernels, which says nothing of a card.
"""

import importlib.util
import warnings
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import dist_repro
from benchmarks.ranks import arguments, settle
from benchmarks.timing import alternate, report
from dist_repro.torch.kernels.registration import FORMS

aten = torch.ops.aten


def resized(name, *size):
    return lambda x: getattr(aten, name)(x, size, False)


def warped(x, **options):
    return F.grid_sample(x, x[:, :2].movedim(1, -1).tanh(), **options)


def ctc(x):
    scores, count = x.movedim(-1, 0).log_softmax(-1), len(x)
    targets = torch.arange(count * 60, device=x.device).view(count, 60) % 31 + 1
    return F.ctc_loss(scores, targets, [len(scores)] * count, [60] * count)


#: For each op, a function that reaches it, and the shape of its input without the batch.
CALLS = {
    "_adaptive_avg_pool2d_backward": (nn.AdaptiveAvgPool2d(6), (512, 32, 32)),
    "_adaptive_avg_pool3d_backward": (nn.AdaptiveAvgPool3d(3), (256, 8, 14, 14)),
    "avg_pool3d_backward": (nn.AvgPool3d((2, 7, 7), 1), (1024, 4, 7, 7)),
    "upsample_linear1d_backward": (resized("upsample_linear1d", 16_000), (64, 4000)),
    "upsample_bilinear2d_backward": (resized("upsample_bilinear2d", 128, 128), (21, 32, 32)),
    "upsample_trilinear3d_backward": (resized("upsample_trilinear3d", 32, 32, 32), (16, 16, 16, 16)),
    "upsample_bicubic2d_backward": (resized("upsample_bicubic2d", 16, 16), (384, 37, 37)),
    "_upsample_bilinear2d_aa_backward": (resized("_upsample_bilinear2d_aa", 224, 224), (3, 512, 512)),
    "_upsample_bicubic2d_aa_backward": (resized("_upsample_bicubic2d_aa", 224, 224), (3, 512, 512)),
    "reflection_pad1d_backward": (nn.ReflectionPad1d(9), (64, 8192)),
    "replication_pad1d_backward": (lambda x: aten.replication_pad1d(x, [9] * 2), (64, 8192)),
    "replication_pad2d_backward": (lambda x: aten.replication_pad2d(x, [1] * 4), (64, 64, 64)),
    "replication_pad3d_backward": (lambda x: aten.replication_pad3d(x, [1] * 6), (16, 32, 32, 32)),
    "adaptive_max_pool2d_backward": (nn.AdaptiveMaxPool2d(1), (256, 28, 28)),
    "adaptive_max_pool3d_backward": (nn.AdaptiveMaxPool3d(3), (256, 8, 14, 14)),
    "max_pool3d_with_indices_backward": (nn.MaxPool3d(2), (16, 32, 32, 32)),
    "max_unpool2d": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (64, 64, 64)),
    "grid_sampler_2d_backward": (partial(warped, align_corners=False), (32, 64, 64)),
    "cudnn_grid_sampler_backward": (partial(warped, align_corners=True), (32, 64, 64)),
    "nll_loss2d_forward": (lambda x: F.nll_loss(x, x.argmax(1)), (21, 128, 128)),
    "_ctc_loss_backward": (ctc, (32, 400)),
}
#: torchvision's models that need a form, with their options and the shapes of their inputs.
MODELS = {
    "alexnet": ({}, [(128, 3, 224, 224)]),
    "vgg16": ({}, [(32, 3, 224, 224)]),
    "googlenet": ({"init_weights": False}, [(64, 3, 224, 224)]),
    "fcn_resnet50": ({"weights_backbone": None}, [(8, 3, 512, 512)]),
    "s3d": ({}, [(8, 3, 16, 224, 224)]),
    "raft_large": ({}, [(4, 3, 368, 496)] * 2),
}


class FirstCall(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self.name, self.call = name, None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if self.call is None and operator.__name__.partition(".")[0] == self.name:
            self.call = operator, args
        return operator(*args, **(kwargs or {}))


def choose(contender):
    dist_repro.set_deterministic(contender == "ours")


@torch.no_grad()
def time_call(args, name, operator, given):
    stock = partial(operator, *given)
    contenders = {"ours": stock if args.device == "cuda" else partial(FORMS[name], *given), "stock": stock}
    seconds = alternate(contenders, rounds=args.rounds, calls=1 if args.small else 5, settle=settle, prepare=choose)
    report(f"{name}: ours / torch's kernel", seconds["ours"], seconds["stock"])


def measure_op(args, name):
    function, shape = CALLS[name]
    choose("stock")
    with FirstCall(name) as first:
        function(torch.randn(1 if args.small else 16, *shape, device=args.device, requires_grad=True)).sum().backward()
    if first.call is None:
        print(f"{name}: this device does not use it")
    else:
        time_call(args, name, *first.call)


def loss_of(output):
    if isinstance(output, dict):  # segmentation
        return F.cross_entropy(output["out"], output["out"].detach().argmin(1))
    return output.square().mean() if isinstance(output, torch.Tensor) else sum(map(loss_of, output))


def measure_model(args, name):
    """The first ratio is what our forms cost, and the second what all of strict mode does."""
    from torchvision.models import get_model

    options, shapes = MODELS[name]
    model = get_model(name, **options).to(args.device)
    inputs = [torch.randn(1 if args.small else batch, *shape, device=args.device) for batch, *shape in shapes]
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def update():
        optimizer.zero_grad()
        loss_of(model(*inputs)).backward()
        optimizer.step()

    def prepare(contender):
        dist_repro.set_deterministic({"ours": True, "lenient": "warn", "stock": False}[contender])

    contenders = dict.fromkeys(["ours", "lenient", "stock"], update)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seconds = alternate(contenders, rounds=args.rounds, settle=settle, prepare=prepare)
    report(f"{name}: step with our forms / with torch's kernels in their place", seconds["ours"], seconds["lenient"])
    report(f"{name}: strict step / step with default kernels", seconds["ours"], seconds["stock"])


if __name__ == "__main__":
    parser = arguments(__doc__, 15)
    parser.add_argument("--small", action="store_true", help="batches of one, and only the first model")
    options = parser.parse_args()
    dist_repro.init(0)
    for op_name in CALLS:
        measure_op(options, op_name)
    if importlib.util.find_spec("torchvision") is None:
        print("SKIPPED: whole models need torchvision.")
    else:
        for model_name in list(MODELS)[: 1 if options.small or options.device == "cpu" else None]:
            measure_model(options, model_name)
