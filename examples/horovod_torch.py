"""The CNN of digits.py with Horovod's DistributedOptimizer.

RANKS=3 launch/horovodrun.sh examples/horovod_torch.py runs/horovod-torch
"""

import sys

import horovod.torch as hvd
import torch
from digits import Augmented, build_model, report, split_digits

import dist_repro
from dist_repro.torch import DataLoader


def main(path):
    job = dist_repro.init(1234)  # first, so that timing does not decide which tensors Horovod fuses
    hvd.init()
    with dist_repro.shared("setup"):  # equal weights everywhere, so nothing needs a broadcast
        train, held_out = split_digits()
        model = build_model()
    adam = torch.optim.AdamW(model.parameters(), lr=5e-3)
    optimizer = hvd.DistributedOptimizer(adam, model.named_parameters(), groups=2)  # each group travels in one buffer
    loader = DataLoader(Augmented(train), batch_size=16, shuffle=True)

    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": loader}, save_every=25)
    if run.resume() and job.rank == 0:
        print(f"resumed at step {run.steps_done}")
    for _ in run.epochs(3):
        for x, y in run.steps(loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    run.save()

    if job.rank == 0:
        report(model, held_out)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
