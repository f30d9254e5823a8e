"""An empty, traced `run.step()` beside Lightning's `seed_everything`, and `isolate_rng` beside Lightning's."""

import tempfile

import torch
from lightning.fabric import seed_everything
from lightning.pytorch.utilities.seed import isolate_rng

import dist_repro
from benchmarks.ranks import arguments
from benchmarks.timing import alternate, report


def entering(context):
    def call():
        with context():
            pass

    return call


def main():
    args = arguments(__doc__, 40).parse_args()
    dist_repro.init(0)
    torch.rand(1, device=args.device)  # starts the device, whose generator then counts too
    with tempfile.TemporaryDirectory() as path:
        run = dist_repro.Run(path, {"loader": dist_repro.torch.DataLoader(range(9))})
        for title, ours, theirs in [
            ("empty step / seed_everything", entering(run.step), lambda: seed_everything(1, verbose=False)),
            ("isolate_rng / Lightning's", entering(dist_repro.isolate_rng), entering(isolate_rng)),
        ]:
            seconds = alternate({"ours": ours, "theirs": theirs}, rounds=args.rounds, calls=200)
            report(title, seconds["ours"], seconds["theirs"])


if __name__ == "__main__":
    main()
