"""A small language model under FSDP2 on 8 virtual ranks: the same bits on 1 to 8 processes, also across resumes.

    torchrun --standalone --nproc-per-node 3 examples/sharded.py runs/sharded

Under launch/torchrun_elastic.sh it goes on while hosts come and go.
"""

import argparse
import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_repro
from dist_repro.torch import DataLoader, VirtualRanks, clip_grad_norm_, materialize

WORDS, LENGTH, WIDTH = 50, 8, 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True) for _ in range(2))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x, mask = self.embed(tokens), nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--cuda", action="store_true")
    args = parser.parse_args()
    job, device = dist_repro.init(1234), "cuda" if args.cuda else "cpu"
    if args.cuda:
        torch.cuda.set_device(job.local_rank)
    dist.init_process_group("nccl" if args.cuda else "gloo")

    with torch.device("meta"):
        model = Model()
    mesh = init_device_mesh(device, (job.world_size,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    materialize(model, device)
    ranks = VirtualRanks(8, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    counting = (torch.arange(96)[:, None] + torch.arange(LENGTH + 1)) % WORDS  # each word is the last one plus 1
    loader = DataLoader(counting, 4, shuffle=True, virtual_ranks=ranks.count)

    with dist_repro.Run(args.path, {"model": model, "optimizer": optimizer, "loader": loader}, save_every=2) as run:
        run.resume()
        for _ in run.epochs(args.epochs):
            for batch in run.steps(loader):
                optimizer.zero_grad()
                for rows in ranks.each(batch):
                    rows = rows.to(device)
                    loss = nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
                    loss.backward()
                    mean_loss = ranks.mean(loss)
                clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                if job.rank == 0:
                    print(f"step {run.steps_done} on {job.world_size}; loss {mean_loss:.4f}", flush=True)

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().full_tensor().cpu().numpy().tobytes())
    if job.rank == 0:
        print("weights", digest.hexdigest()[:16])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
