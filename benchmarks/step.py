"""An empty, traced `run.step()` beside Lightning's `seed_everything`."""

import tempfile

from lightning.fabric import seed_everything

import dist_repro
from benchmarks.timing import alternate, report


def main():
    dist_repro.init(0)
    with tempfile.TemporaryDirectory() as path:
        run = dist_repro.Run(path, {"loader": dist_repro.torch.DataLoader(range(9))})

        def step():
            with run.step():
                pass

        seconds = alternate({"ours": step, "theirs": lambda: seed_everything(1, verbose=False)}, rounds=40, calls=200)
    report("empty step / seed_everything", seconds["ours"], seconds["theirs"])


if __name__ == "__main__":
    main()
