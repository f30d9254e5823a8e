"""A traced step of 300 tiny tensors beside the bare step. Python bounds it, as it does many steps on a GPU."""

import tempfile

import torch
import xxhash

import dist_repro
from benchmarks import models
from benchmarks.ranks import arguments, settle
from benchmarks.timing import alternate, report
from dist_repro.process import memory


def trainer(device, optimizer_class):
    model = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(150)]).to(device)
    optimizer, x = optimizer_class(model.parameters(), lr=1e-3, foreach=True), torch.randn(8, 16, device=device)

    def update():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for layer in model:  # so that gradients do not vanish into denormal numbers, which are slow
        torch.nn.init.orthogonal_(layer.weight)
    return model, update


def hash_gradient(parameter):
    """The least that it can cost to trace one. That of a GPU is only looked at."""
    if (gradient := parameter.grad).is_cpu:
        xxhash.xxh3_64_digest(memory.window(gradient.data_ptr(), gradient.nbytes))


def measure(args, optimizer_class):
    (_, bare), (model, ours), (other, hooked) = (trainer(args.device, optimizer_class) for _ in range(3))
    for parameter in other.parameters():
        parameter.register_post_accumulate_grad_hook(hash_gradient)
    with tempfile.TemporaryDirectory() as path:
        contenders = {"ours": dist_repro.Run(path, {"model": model}).step()(ours), "bare": bare, "hooked": hooked}
        seconds = alternate(contenders, rounds=args.rounds, calls=5, settle=settle, prepare=models.choose_kernels)
    report(f"{optimizer_class.__name__}: traced / bare", seconds["ours"], seconds["bare"])
    report(f"{optimizer_class.__name__}: with a hashing hook / bare", seconds["hooked"], seconds["bare"])


if __name__ == "__main__":
    options = arguments(__doc__, 100).parse_args()
    dist_repro.init(0)
    measure(options, torch.optim.AdamW)
    measure(options, torch.optim.SGD)
