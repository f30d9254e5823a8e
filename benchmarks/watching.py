"""A step of an unchanged script that is watched as `verify` watches it, beside the same step alone."""

import os
import tempfile

from benchmarks import models
from benchmarks.ranks import arguments
from benchmarks.timing import alternate, report
from dist_repro.verify.inside import session, torch_watcher
from dist_repro.verify.plan import Plan


def measure(args, name):
    watcher, (_, alone) = session.current(), models.trainer(name, args.device)
    torch_watcher.install("torch")  # it never learns of the first optimizer
    _, watched = models.trainer(name, args.device)

    def choose(contender):
        watcher.active = contender == "watched"

    seconds = alternate({"watched": watched, "alone": alone}, rounds=args.rounds, prepare=choose)
    report(f"{name}: watched / alone", seconds["watched"], seconds["alone"])


if __name__ == "__main__":
    parser = arguments(__doc__, 40)
    parser.add_argument("--model", choices=models.MODELS, default="transformer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(Plan(f"{folder}/launch", 1 << 60).as_variables())
        os.mkdir(f"{folder}/launch")
        measure(options, options.model)
        session.current().stop()
