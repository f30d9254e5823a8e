"""A small transformer on virtual ranks, under any way of sharding. It needs torch 2.13."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import dist_repro
from dist_repro.torch import DataLoader, VirtualRanks, clip_grad_norm_, materialize, pin_reduction
from tests.torch.sharded import whole
from tests.torch.training import Stop, bits


class Transformer(nn.Module):
    """With tied embeddings, odd sizes, a buffer, and a parameter of one element, which leaves shards empty."""

    def __init__(self, recompute=False):
        super().__init__()
        self.embed, self.recompute = nn.Embedding(37, 10), recompute
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(10, 2, 13, 0.2, batch_first=True) for _ in range(2))
        self.norm, self.head = nn.BatchNorm1d(5, affine=False), nn.Linear(10, 37, bias=False)
        self.head.weight, self.gain = self.embed.weight, nn.Parameter(torch.ones(1))

    def reset_parameters(self):
        nn.init.ones_(self.gain)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return self.head(self.norm(x.float()).to(x.dtype)) * self.gain


def shard(model, mesh, *, mixed=False, device="cpu"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    names = ("replicate", "shard") if len(mesh) == 2 else None
    options = {"mesh": init_device_mesh(device, mesh, mesh_dim_names=names)}
    options.update({"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)} if mixed else {})
    for part in (*model.blocks, model):
        fully_shard(part, **options)


def train(path, mesh, *, count=8, stop=None, how="virtual", recompute=False, device="cpu", trace=True, **sharding):
    """6 steps in 2 epochs. With an empty mesh it is not sharded, and `how` may also be "pinned" or "stock"."""
    dist_repro.init(11)
    with torch.device("meta"):
        model = Transformer(recompute)
    if mesh:
        shard(model, mesh, device=device, **sharding)
    materialize(model, device)
    with dist_repro.shared("data"):
        data = torch.randint(37, (6 * count, 6))
    ranks = VirtualRanks(count, model) if how == "virtual" else None
    if how == "pinned":
        pin_reduction(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    loader = DataLoader(data, 2, shuffle=True, virtual_ranks=ranks and count)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "losses": losses}
    try:
        with dist_repro.Run(path, state, save_every=1, trace=trace) as run:
            run.resume()
            for _ in range(loader.epoch, 2):
                for batch in run.steps(loader):
                    optimizer.zero_grad()
                    for rows in ranks.each(batch) if ranks else [batch]:
                        logits = model(rows[:, :-1].to(device)).float().flatten(0, 1)
                        (loss := nn.functional.cross_entropy(logits, rows[:, 1:].flatten().to(device))).backward()
                        mean = ranks.mean(loss) if ranks else loss.detach() * 0
                    losses.append([mean.item(), clip_grad_norm_(model.parameters(), 0.5).item()])
                    optimizer.step()
                    if run.steps_done == stop:
                        raise Stop
    except Stop:
        return None
    weights = whole({"weights": dict(model.named_parameters()), "moments": optimizer.state_dict()["state"]})
    return bits(weights), bits([list(model.buffers()), losses])


def on_all(path, **options):
    return train(path, (dist.get_world_size(),), **options)
