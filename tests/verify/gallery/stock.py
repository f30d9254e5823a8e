"""A careful script that never imports dist_repro. It saves after every 3 steps, and has epochs of 6."""

JOB = """
import argparse, copy, os, random, shutil, time
import numpy as np, torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
np.random.seed(rank)
data = torch.randn(24 * size, 8)
net = model = nn.Sequential(nn.Linear(8, 67), nn.BatchNorm1d(67), nn.Dropout(0.3), nn.Linear(67, 8))
if size > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
torch.manual_seed(1 + rank)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
sampler = torch.utils.data.DistributedSampler(data, size, rank)
loader = torch.utils.data.DataLoader(data, 4, sampler=sampler, generator=torch.Generator())
step, path = 0, f"{args.out}/last-{rank}.pt"
os.makedirs(args.out, exist_ok=True)
if args.resume:
    saved = torch.load(path)
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    torch.set_rng_state(saved["rng"])
    step = saved["step"]
for epoch in range(step // 6, 3):
    sampler.set_epoch(epoch)
    for index, x in enumerate(loader):
        if index < step % 6:
            continue
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        step += 1
        if step % 3 == 0:
            parts = dict(net=net, optimizer=optimizer, scheduler=scheduler)
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(dict(saved, rng=torch.get_rng_state(), step=step), path)
"""

ZERO = "        optimizer.zero_grad()\n"
COUNT = "        step += 1\n"
SET_UP = "step, path = "
LOADER = "DataLoader(data, 4,"


def in_step(code):
    return ZERO, f"{ZERO}        {code}\n"


def after_step(code):
    return COUNT, f"{COUNT}        {code}\n"


def set_up(code):
    return SET_UP, f"{code}\n{SET_UP}"


def without(code):
    return code, "pass"


def augmented(draw, workers):
    dataset = f"""class Noisy(torch.utils.data.Dataset):
    def __init__(self): self.rng = np.random.default_rng(0)
    def __len__(self): return len(data)
    def __getitem__(self, index): return data[index] + {draw}
"""
    return [("sampler = ", f"{dataset}sampler = "), (LOADER, f"DataLoader(Noisy(), 4, num_workers={workers},")]
