"""Each piece of state is left out of a correct script's checkpoint in turn. The advice is to put that piece back."""

import random

import pytest

from tests.harness.cli import edited

JOB = """
import copy, os, random, sys
import numpy as np, torch
from torch import nn

seed, length, every, left_out = *map(int, sys.argv[2:5]), sys.argv[5]
torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
data, noise = torch.randn(4 * length, 8), np.random.default_rng(seed)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 8))
optimizer = torch.optim.AdamW(net.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5000)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1000)
scaler = torch.amp.GradScaler("cpu")
teacher = torch.optim.swa_utils.AveragedModel(net)
shadow = [weight.detach().numpy().copy() for weight in net.parameters()]
loader = torch.utils.data.DataLoader(data, 4, shuffle=True, generator=torch.Generator())
own = dict(step=0, tokens=0, best=float("inf"))

def of(part):
    return part.state_dict, part.load_state_dict

def of_own(name):
    return lambda: own[name], lambda value: own.update({name: value})

def some(named):
    return lambda: dict(named()), lambda values: net.load_state_dict(values, strict=False)

pieces = dict(
    weights=some(net.named_parameters), buffers=some(net.named_buffers), optimizer=of(optimizer),
    scheduler=of(scheduler), plateau=of(plateau), scaler=of(scaler), teacher=of(teacher),
    shadow=(lambda: shadow, lambda values: shadow.__setitem__(slice(None), values)),
    torch=(torch.get_rng_state, torch.set_rng_state), numpy=(np.random.get_state, np.random.set_state),
    python=(random.getstate, random.setstate),
    noise=(lambda: noise.bit_generator.state, lambda state: setattr(noise.bit_generator, "state", state)),
    step=of_own("step"), tokens=of_own("tokens"), best=of_own("best"),
)
pieces.pop(left_out, None)
path = sys.argv[1] + "/last.pt"
if os.path.exists(path):
    for name, value in torch.load(path, weights_only=False).items():
        pieces[name][1](value)
for epoch in range(own["step"] // length, 100):
    loader.generator.manual_seed(epoch)
    for index, x in enumerate(loader):
        if index < own["step"] % length:
            continue
        own["tokens"] += x.numel()
        x = x + np.random.rand() + random.random() + noise.random()
        optimizer.zero_grad()
        loss = (net(x) - x).square().mean() * min(1, own["tokens"] / 1000)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), scheduler.step(), plateau.step(loss.item())
        teacher.update_parameters(net)
        for average, weight in zip(shadow, net.parameters()):
            average += 0.1 * (weight.detach().numpy() - average)
        own["step"] += 1
        if loss.item() < own["best"]:
            own["best"] = loss.item()
            torch.save(net.state_dict(), sys.argv[1] + "/best.pt")
        if own["step"] % every == 0:
            torch.save({name: read() for name, (read, _) in pieces.items()}, path)
"""

#: The cause, and the words of the report that tell what to put back.
PIECES = {
    "weights": ("weights", "model's state_dict()"),
    "buffers": ("buffers", "buffers are not restored"),
    "optimizer": ("optimizer", "optimizer.state_dict()"),
    "scheduler": ("scheduler", "`scheduler`"),
    "plateau": ("scheduler", "`plateau`"),
    "scaler": ("forgotten state", "`scaler`"),
    "teacher": ("forgotten state", "`teacher`"),
    "shadow": ("forgotten state", "`shadow`"),
    "torch": ("generators", "(torch)"),
    "numpy": ("generators", "(numpy)"),
    "python": ("generators", "(python)"),
    "noise": ("forgotten state", "`noise`"),
    "step": ("data position", "Save the epoch and the position"),
    "tokens": ("forgotten state", "`own['tokens']`"),
    "best": ("saved file", "`own['best']`"),
}


def check(preloaded, tmp_path, piece):
    """The piece's name seeds the script's data, the length of its epochs and how often it saves."""
    chance = random.Random(piece)
    length, every = chance.randint(5, 7), chance.randint(3, 4)
    arguments = ["{dir}", chance.randrange(1000), length, every, piece]
    return preloaded.verify(edited(tmp_path, JOB), f"--steps={2 * every}", arguments=arguments)


@pytest.mark.parametrize("piece", PIECES)
def test_a_piece_that_is_left_out_is_found(preloaded, tmp_path, piece):
    report, (cause, words) = check(preloaded, tmp_path, piece), PIECES[piece]
    found = report["first_difference"]
    assert found and found["cause"] == cause, report
    assert words in f"{found['description']} {found['explanation']}", found


def test_the_script_without_a_fault_passes(preloaded, tmp_path):
    report = check(preloaded, tmp_path, "nothing")
    assert (report["verdict"], report["notes"]) == ("exact", []), report
    assert "the values in best.pt, last.pt" in report["covered"]
