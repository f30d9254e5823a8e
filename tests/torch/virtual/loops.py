"""Training loops on virtual ranks. Each returns its final bits, which must not depend on the process count."""

import os
import signal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dist_repro
from dist_repro.torch import DataLoader, VirtualRanks
from tests.torch.training import Noisy, bits, draws, network

loss_of = nn.functional.cross_entropy


def plain(path, count=8, *, stop=None, kill=None, at=None, device="cpu", **options):
    """The job of training.py, which uses DDP."""
    dist_repro.init(77)
    with dist_repro.shared("setup"):
        model = network().to(device)
    ranks = VirtualRanks(count, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    loader = DataLoader(Noisy(19 * count), batch_size=4, shuffle=True, virtual_ranks=count, **options)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    run = dist_repro.Run(path, state, save_every=2)
    run.resume()
    for _ in range(loader.epoch, 3):
        for batch in run.steps(loader):
            if run.steps_done == stop:
                return None
            if run.steps_done == kill:
                os.kill(os.getpid(), signal.SIGKILL)
            if at:
                at(run.steps_done)
            optimizer.zero_grad()
            for x, y in ranks.each(batch):
                loss_of(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        scheduler.step()
    return bits(state)


def train(path, models, step, *, count=6, extra=lambda optimizers: {}):
    """Two epochs with a short last batch. `step(ranks, batch, state)` is one update."""
    dist_repro.init(3)
    state = {f"model{index}": build() for index, build in enumerate(models)}  # rank 0's weights count
    ranks = VirtualRanks(count, *state.values())
    optimizers = [torch.optim.Adam(model.parameters(), 0.01, eps=1e-3) for model in state.values()]
    state.update({f"optimizer{index}": optimizer for index, optimizer in enumerate(optimizers)}, **extra(optimizers))
    state["loader"] = loader = DataLoader(Noisy(10 * count + 3), batch_size=4, shuffle=True, virtual_ranks=count)
    state["log"] = log = [draws()]
    run = dist_repro.Run(path, state)
    for _ in range(2):
        for batch in run.steps(loader):
            log.append((step(ranks, batch, state), draws()))
        log.append(draws())
    run.save()
    return bits(state)


def simple(body, after=lambda state: None):
    def step(ranks, batch, state):
        state["optimizer0"].zero_grad()
        for x, y in ranks.each(batch):
            body(state["model0"], x, y, ranks)
        after(state)
        state["optimizer0"].step()

    return step


def backward(model, x, y, ranks=None):
    loss_of(model(x), y).backward()


def generator():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))


def discriminator():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 9)), nn.Dropout(0.2), nn.Linear(9, 1))


def gan(ranks, batch, state):
    make, judge, fakes = state["model0"], state["model1"], {}
    state["optimizer1"].zero_grad()
    for x, _ in ranks.each(batch):
        fakes[ranks.rank] = make(torch.randn(len(x), 3))
        judge(torch.cat([x, fakes[ranks.rank].detach()])).mul(torch.randn(2 * len(x), 1)).mean().backward()
    state["optimizer1"].step()
    state["optimizer0"].zero_grad()
    for rank in ranks.each():
        judge(fakes[rank]).mean().backward()
    state["optimizer0"].step()


def accumulate(model, x, y, ranks):
    for _ in range(1 + int(torch.randint(3, ()))):  # so the last backward pass cannot be foreseen
        backward(model, x + torch.randn(8), y)


def clip_inside(model, x, y, ranks):
    backward(model, x, y)
    for parameter in model.parameters():
        parameter.grad.data.clamp_(-0.01, 0.01)


def two_loops_without_zeroing(ranks, batch, state):
    state["optimizer0"].zero_grad(set_to_none=False)
    for _ in range(2):
        for x, y in ranks.each(batch):
            with dist_repro.shared("noise"):
                x = x + torch.randn(8)
            backward(state["model0"], x, y)
    state["optimizer0"].step()


def scaled(ranks, batch, state):
    scaler = state["scaler"]
    state["optimizer0"].zero_grad()
    for x, y in ranks.each(batch):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(state["model0"](x), y)
        overflows = scaler.is_enabled() and ranks.rank == 4 and state["loader"].position == 2
        scaler.scale(loss * (1e38 if overflows else 1)).backward()
    scaler.step(state["optimizer0"])
    scaler.update()


def scaler(optimizers):
    return {"scaler": torch.amp.GradScaler("cpu") if hasattr(torch.amp, "GradScaler") else torch.cuda.amp.GradScaler()}


class Odd(nn.Module):
    """Tied, frozen, rarely used and never used parameters, over several buckets, and a buffer that is reassigned."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.rare, self.never = (nn.Linear(8, 8) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.wide = nn.Sequential(nn.Linear(8, 1030), nn.Linear(1030, 1030), nn.Linear(1030, 4))
        self.register_buffer("level", torch.zeros(8))

    def forward(self, x):
        self.level = 0.9 * self.level + 0.1 * x.mean(0)
        x = self.tied(self.frozen(self.first(x - self.level)))
        return self.wide(self.rare(x) if torch.rand(()) < 0.15 else x)


def checkpointed(model, x, y, ranks):
    loss_of(checkpoint(model[2:], model[:2](x), use_reentrant=bool(ranks.rank % 2)), y).backward()


def compiled():
    return torch.compile(nn.Sequential(nn.LayerNorm(8), nn.Dropout(0.2)))


def plateau(ranks, batch, state):
    state["optimizer0"].zero_grad()
    losses = []
    for x, y in ranks.each(batch):
        losses.append(loss_of(state["model0"](x), y))
        losses[-1].backward()
        mean, average_rank = ranks.mean(losses[-1]), ranks.mean(ranks.rank)
    state["optimizer0"].step()
    state["scheduler"].step(mean)
    assert torch.equal(mean, ranks.mean(losses)) and average_rank == 2.5
    return mean


def reduce_on_plateau(optimizers):
    return {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0, threshold=0.2)}


def half():
    model = nn.Module()
    model.weight = nn.Parameter(torch.randn(8).half())
    return model


def in_half(ranks, batch, state):
    weight = state["model0"].weight
    weight.grad = None
    for x, _ in ranks.each(batch):
        (weight.float() * x).sum().backward()
    return weight.grad.clone()


LOOPS = {
    "GAN": lambda path: train(path, [generator, discriminator], gan),
    "accumulation": lambda path: train(path, [network], simple(accumulate)),
    "clipping": lambda path: train(
        path, [network], simple(backward, lambda s: nn.utils.clip_grad_norm_(s["model0"].parameters(), 0.1))
    ),
    "clipping inside each": lambda path: train(path, [network], simple(clip_inside)),
    "two loops without zeroing": lambda path: train(path, [network], two_loops_without_zeroing),
    "autocast and GradScaler": lambda path: train(path, [network], scaled, extra=scaler),
    "tied, frozen and unused": lambda path: train(path, [Odd], simple(backward), count=7),
    "activation checkpointing": lambda path: train(path, [network], simple(checkpointed)),
    "torch.compile": lambda path: train(
        path, [compiled], simple(lambda model, x, y, _: model(x[:2].clone()).square().sum().backward())
    ),
    "plateau": lambda path: train(path, [network], plateau, extra=reduce_on_plateau),
    "float16": lambda path: train(path, [half], in_half, count=5),
}
