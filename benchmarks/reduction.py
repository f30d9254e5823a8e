"""The pinned mean of one float32 buffer, with no backward pass to hide behind, beside gloo's all-reduce of it."""

import torch
import torch.distributed as dist

from benchmarks.ranks import arguments, settle, start
from benchmarks.timing import alternate, report
from dist_repro.torch.exchange import Exchange
from dist_repro.torch.wires import GroupWire


def measure(args, megabytes):
    exchange = Exchange(GroupWire(dist.group.WORLD), args.ranks)
    buffer = torch.zeros(megabytes << 18, device=args.device)

    def ours():
        pipeline = exchange.pipeline(on_host=buffer.is_cpu)
        pipeline.add(exchange.average(buffer))
        pipeline.finish()

    contenders = {"ours": ours, "gloo": lambda: dist.all_reduce(buffer)}
    seconds = alternate(contenders, rounds=args.rounds, calls=max(1, 32 // megabytes), settle=settle)
    if dist.get_rank() == 0:
        report(f"{megabytes} MiB on {args.ranks} ranks: ours / all_reduce", seconds["ours"], seconds["gloo"])


if __name__ == "__main__":
    parser = arguments(__doc__, 20)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    options = start(__spec__.name, parser)
    for size in options.megabytes:
        measure(options, size)
    dist.destroy_process_group()
