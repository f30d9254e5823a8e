"""The pinned mean of one float32 buffer, with no backward pass to hide behind, beside an all-reduce of it.

An all-reduce gives a sum, so it is also timed with the division that makes it a mean.
"""

import torch
import torch.distributed as dist

from benchmarks.ranks import arguments, settle, start
from benchmarks.timing import alternate, report
from dist_repro.torch.reduction.all_reduce import Exchange
from dist_repro.torch.reduction.p2p import GroupChannel


def measure(args, megabytes):
    exchange = Exchange(GroupChannel(dist.group.WORLD), args.ranks)
    buffer = torch.zeros(megabytes << 18, device=args.device)

    def ours():
        pipeline = exchange.pipeline(on_host=buffer.is_cpu)
        pipeline.add(exchange.average(buffer), buffer.device)
        pipeline.finish()

    contenders = {
        "sum": lambda: dist.all_reduce(buffer),
        "ours": ours,
        "mean": lambda: dist.all_reduce(buffer.div_(args.ranks)),
    }
    seconds = alternate(contenders, rounds=args.rounds, calls=max(1, 32 // megabytes), settle=settle)
    for theirs in ("sum", "mean") if dist.get_rank() == 0 else ():
        report(f"{megabytes} MiB on {args.ranks} ranks: ours / all-reduce {theirs}", seconds["ours"], seconds[theirs])


if __name__ == "__main__":
    parser = arguments(__doc__, 20)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    options = start(__spec__.name, parser)
    for size in options.megabytes:
        measure(options, size)
    dist.destroy_process_group()
