"""A small FSDP2 job. It needs torch 2.6."""

import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from dist_repro.torch import DataLoader
from tests.torch.training import Noisy, bits


def whole(value):
    if isinstance(value, dict):
        return {name: whole(item) for name, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


class Sharded:
    def __init__(self, path, *, mesh=None, device="cpu", same_start=True, **options):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        dist_repro.init(77)
        # The narrow layer leaves the third rank an empty shard.
        layers = [(8, 67), (67, 2), (2, 4)]
        with dist_repro.shared("setup", group=None if same_start else dist.get_rank()):
            self.model = nn.Sequential(*(m for size in layers for m in (nn.Linear(*size), nn.Dropout(0.1)))).to(device)
        if dist.is_initialized():
            names = mesh and ("replicate", "shard")
            mesh = init_device_mesh(device, mesh or (dist.get_world_size(),), mesh_dim_names=names)
            for part in (self.model[0], self.model):
                fully_shard(part, mesh=mesh)
        self.device = device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.ema = {name: value.detach().clone() for name, value in self.model.named_parameters()}
        self.loader = DataLoader(Noisy(60), batch_size=4, shuffle=True)
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "ema", "loader")}
        self.run = dist_repro.Run(path, self.state, **options)

    def train(self, total, **choice):
        self.run.resume(**choice)
        while self.run.steps_done < total:
            for x, y in self.run.steps(self.loader):
                self.optimizer.zero_grad()
                nn.functional.cross_entropy(self.model(x.to(self.device)), y.to(self.device)).backward()
                self.optimizer.step()
                for name, value in self.model.named_parameters():
                    self.ema[name].lerp_(value.detach(), 0.1)
                if self.run.steps_done + 1 == total:
                    break
        return bits(
            whole({"model": self.model.state_dict(), "moments": self.optimizer.state_dict()["state"], "ema": self.ema})
        )


def loaded(path, **choice):
    state = dist_repro.load(path, **choice)
    return bits({"model": state["model"], "moments": state["optimizer"]["state"], "ema": state["ema"]})
