"""What determinism costs in one process: a traced, deterministic step beside one with torch's default kernels."""

import tempfile

import torch

import dist_repro
from benchmarks import models
from benchmarks.ranks import arguments, settle
from benchmarks.timing import alternate, report


def measure(args, name, compiled=False):
    wrap = torch.compile if compiled else lambda model: model
    (_, stock), (model, ours) = (models.trainer(name, args.device, wrap) for _ in range(2))
    with tempfile.TemporaryDirectory() as path:
        contenders = {"ours": dist_repro.Run(path, {"model": model}).step()(ours), "stock": stock}
        seconds = alternate(contenders, rounds=args.rounds, settle=settle, prepare=models.choose_kernels)
    report(f"{'compiled ' * compiled}{name}: ours / default kernels", seconds["ours"], seconds["stock"])


if __name__ == "__main__":
    options = arguments(__doc__, 60).parse_args()
    dist_repro.init(0)
    for model_name in models.MODELS:
        measure(options, model_name)
    measure(options, "transformer", compiled=True)
