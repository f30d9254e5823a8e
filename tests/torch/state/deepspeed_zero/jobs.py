"""A job under DeepSpeed, on CPU over gloo. As a script: jobs.py PATH STAGE."""

import os
import sys

import torch
import torch.distributed as dist

import dist_repro
from tests.harness.processes import ROOT
from tests.torch.training import Noisy, Stop, bits, network


def join_group():
    """DeepSpeed lies apart, since the trainers would import it wherever they found it."""
    sys.path.append(str(ROOT / ".venv" / "deepspeed"))
    os.environ["DS_ACCELERATOR"] = "cpu"
    dist.init_process_group("gloo")
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it compiles an op for inference
    return dist.get_rank()


def engine_of(stage, *, bf16=False, **zero):
    import deepspeed

    dist_repro.init(3)
    net = network()
    net[1] = torch.nn.LayerNorm(67) if bf16 else net[1]
    net[0].bias.requires_grad_(False)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 100, **BUCKETS, **zero},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5, "warmup_max_lr": 0.01}},
    }
    optimizer = torch.optim.AdamW([parameter for parameter in net.parameters() if parameter.requires_grad])
    return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]


BUCKETS = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}


def update(engine, x):
    engine.backward(engine(x.to(next(engine.parameters()).dtype)).float().square().mean())
    engine.step()


def result(engine):
    """This rank's parts of the weights, and its buffers."""
    named = engine.module.state_dict(keep_vars=True)
    return bits({name: getattr(value, "ds_tensor", value) for name, value in named.items()})


def train(path, stage, *, stop=None, workers=0, **options):
    engine = engine_of(stage, **options)
    loader = dist_repro.torch.DataLoader(Noisy(72), 4, shuffle=True, num_workers=workers)
    try:
        with dist_repro.Run(path, {"engine": engine, "loader": loader}, save_every=3) as run:
            start = run.resume()
            for _ in range(loader.epoch, 2):
                for x, _ in run.steps(loader):
                    if run.steps_done == stop:
                        raise Stop
                    update(engine, x)
    except Stop:
        return None
    return start, result(engine)


if __name__ == "__main__":
    join_group()
    train(sys.argv[1], int(sys.argv[2]))
