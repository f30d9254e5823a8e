"""Data parallelism (FSDP2) over tensor parallelism, on a 2 x 2 mesh. Kill it, start it again, and get the same bits.

torchrun --standalone --nproc-per-node 4 examples/tensor_parallel.py runs/tp
"""

import argparse
import hashlib

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import TensorDataset

import dist_repro
from dist_repro.torch import DataLoader


class Net(nn.Module):
    def __init__(self, data_rank):
        super().__init__()
        self.data_rank = data_rank
        self.up, self.down, self.head = nn.Linear(64, 128), nn.Linear(128, 32), nn.Linear(32, 10)
        self.split_dropout, self.whole_dropout = nn.Dropout(0.1), nn.Dropout(0.1)

    def forward(self, x):
        # Each rank has other columns here, so its own stream, which is the step's default, is the right one.
        x = self.down(self.split_dropout(self.up(x).relu()))
        # Here the ranks of a tensor-parallel group have copies of one activation, which must stay equal.
        with dist_repro.shared("dropout", group=self.data_rank):
            return self.head(self.whole_dropout(x.relu()))


def build(path, device="cpu"):
    dist_repro.init(1234)
    mesh = init_device_mesh(device, (dist_repro.current().world_size // 2, 2), mesh_dim_names=("data", "tensor"))
    data_rank = mesh["data"].get_local_rank()
    with dist_repro.shared("setup"):  # each rank cuts its shards from the same weights
        net = Net(data_rank)
    parallelize_module(net, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for layer in (net.up, net.down, net.head):
        fully_shard(layer, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(net.parameters(), lr=5e-3, foreach=False)

    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data / 16).float(), torch.tensor(digits.target))
    # A tensor-parallel group reads one share of the data.
    loader = DataLoader(data, batch_size=64, shuffle=True, rank=data_rank, world_size=mesh["data"].size())
    run = dist_repro.Run(path, {"model": net, "optimizer": optimizer, "loader": loader}, save_every=10)
    return net, optimizer, loader, run


def train(net, optimizer, loader, run, epochs, device="cpu"):
    for _ in run.epochs(epochs):
        for x, y in run.steps(loader):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(net(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            run.log(loss=loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the run's directory, which all hosts must see")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    net, optimizer, loader, run = build(args.path, args.device)
    run.resume()
    train(net, optimizer, loader, run, args.epochs, args.device)
    checkpoint = run.save()
    if dist.get_rank() == 0:
        weights = b"".join(tensor.numpy().tobytes() for tensor in dist_repro.load(checkpoint)["model"].values())
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
