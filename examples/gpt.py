"""A small GPT on the bytes of a text, trained for a number of iterations. Kill it at any time, and start it again.

torchrun --standalone --nproc-per-node 3 examples/gpt.py runs/gpt
"""

import argparse
import hashlib
import math
import pydoc_data.topics
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dist_repro

CONTEXT, WIDTH, HEADS, BATCH, ACCUMULATE = 64, 64, 4, 8, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, text):
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.places))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def random_batch(data, device):
    starts = torch.randint(len(data) - CONTEXT, (BATCH,)).tolist()
    return torch.from_numpy(np.stack([data[at : at + CONTEXT + 1] for at in starts]).astype(np.int64)).to(device)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the run's directory")
    parser.add_argument("--text", default=pydoc_data.topics.__file__, help="by default, Python's help topics")
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    return parser.parse_args(argv)


def main(argv=None):
    args = parse_arguments(argv)
    job = dist_repro.init(1234)
    if args.device == "cuda":
        torch.cuda.set_device(job.local_rank)
    if job.world_size > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    text = np.memmap(args.text, np.uint8, "r")
    train, held_out = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]

    with dist_repro.shared("setup"):
        net = GPT(args.layers).to(args.device)
    model = DistributedDataParallel(torch.compile(net)) if job.world_size > 1 else torch.compile(net)
    optimizer = torch.optim.AdamW(net.parameters())
    best = {"loss": math.inf}
    run = dist_repro.Run(args.path, {"model": model, "optimizer": optimizer, "best": best}, save_every=5)
    run.resume()

    for step in run.steps(args.iterations):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 20, math.sqrt(20 / (step + 1)))
        optimizer.zero_grad()
        for micro in range(ACCUMULATE):
            with model.no_sync() if job.world_size > 1 and micro < ACCUMULATE - 1 else nullcontext():
                with torch.autocast(args.device, torch.bfloat16):
                    loss = model(random_batch(train, args.device))
                (loss / ACCUMULATE).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        run.log(loss=loss)

        if step % 10 == 9:
            score = torch.zeros((), device=args.device)
            if job.rank == 0:
                with torch.no_grad():
                    score = torch.stack([net.eval()(random_batch(held_out, args.device)) for _ in range(4)]).mean()
                net.train()
                print(f"iteration {step + 1}: held-out loss {score:.4f}", flush=True)
            if job.world_size > 1:
                dist.broadcast(score, 0)  # saving takes all ranks, so all must know
            if score < best["loss"]:
                best["loss"] = score.item()
                run.save(tag="best")

    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in net.state_dict().values())
    return hashlib.sha256(weights).hexdigest()


if __name__ == "__main__":
    digest = main()
    if dist_repro.current().rank == 0:
        print(f"weights sha256: {digest}")
    if dist.is_initialized():
        dist.destroy_process_group()
