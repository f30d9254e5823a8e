"""The loops and habits of generated scripts that need torch. See tests/harness/scripts.py."""

from tests.harness.scripts import HABITS, Data, Habit, Shape

PRELUDE = """
import copy
import torch
from torch import nn
from tqdm import tqdm
from dist_repro.torch import DataLoader

class Rows(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.level, self.reads = size * dist_repro.current().world_size, 1.0, 0
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        self.reads += 1
        return torch.arange(3.0).add(index * self.level + self.reads % 3).sin() + torch.rand(3)

def loader(size, name):
    return DataLoader(Rows(size), batch_size=None, shuffle=True, name=name)

def bar(items):
    return tqdm(items, file=open(os.devnull, "w"))

def endless(data):
    while True:
        yield from data

def counted(data):
    count = 0
    for x in data:
        count += 1
        yield count, x

def one_ahead(data):
    rest = iter(data)
    held = next(rest)
    for x in rest:
        yield held
        held = x
    yield held

def queued(data):
    queue = deque()
    for x in data:
        queue.append(x)
        if len(queue) > 2:
            yield queue.popleft()
    while queue:
        yield queue.popleft()

class Prefetcher:
    def __init__(self, data):
        self.rest = iter(data)
        self.held = next(self.rest, None)
    def next(self):
        x, self.held = self.held, next(self.rest, None)
        return x

def fit(state, x):
    model, optimizer = state["model"], state["optimizer"]
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss
"""

SET_UP = """data = loader(5, "a")
with dist_repro.shared("setup"):
    model = nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
fixed = DataLoader(torch.arange(15.0).view(5, 3).sin(), None, True, name="c", shard=False)
state = dict(data=data, other=loader(3, "b"), fixed=fixed, held_out=loader(2, "d"), model=model, optimizer=optimizer)"""


def plain(head, first="i = 0", *, block=False):
    return Shape(head, first, block, needs_epochs=False)


SHAPES = {
    "plain": plain("for x in run.steps(data):"),
    "block": plain("for x in data:", block=True),
    "enumerate outside": plain("for i, x in enumerate(run.steps(data), start=1):", "pass"),
    "enumerate around a bar": plain("for i, x in enumerate(bar(run.steps(data))):", "pass"),
    "enumerate and a block": plain("for i, x in bar(enumerate(data)):", "pass", block=True),
    "enumerate, a bar and a block": plain("for i, x in enumerate(bar(data)):", "pass", block=True),
    "islice and a block": plain("for x in itertools.islice(data, 4):", block=True),
    "a count and break": plain("for i, x in enumerate(data):", "if i == 4: break", block=True),
    "batches that are passed over": plain("for x in data:", "i = 0\nif x[0] > 1.5: continue", block=True),
    "a zip with a range": plain("for x, i in zip(data, range(4)):", "pass", block=True),
    "a generator that counts": plain("for i, x in run.steps(counted(data)):", "pass"),
    "a generator that counts, and a block": plain("for i, x in counted(data):", "pass", block=True),
    "two loaders": plain("for part in data, state['other']:\n  for x in run.steps(part):"),
    "two loaders and a block": Shape("for part in data, state['other']:\n  for x in part:", block=True),
    "a chain and a block": Shape("for i, x in enumerate(itertools.chain(data, state['other'])):", "pass", block=True),
    "a new loader": Shape(
        "for x in run.steps(DataLoader(range(5 * dist_repro.current().world_size), None, True, name='new')):"
    ),
    "next": Shape("rest, i = iter(data), 0\nwhile i < 5:", "x = next(rest)\ni += 1", block=True),
    "a list of its batches": Shape("for x in run.steps(list(state['fixed'])):"),
    "one batch ahead": Shape("for x in run.steps(one_ahead(state['fixed'])):"),
    "a queue": Shape("for i, x in enumerate(run.steps(queued(state['fixed']))):", "pass"),
    "a queue and a block": Shape("for x in queued(state['fixed']):", block=True),
    "a prefetcher": Shape("ahead = Prefetcher(state['fixed'])\nwhile (x := ahead.next()) is not None:", block=True),
}

X = "torch.as_tensor(np.resize(np.asarray(x, 'f'), 3))"
OF_TORCH = {
    "a model": Habit(body=f"loss = fit(state, {X})\nw[0] += loss.item()"),
    "a sum of losses": Habit(
        "$summed = 0", body=f"$summed = $summed + fit(state, {X})", end="w[1] += float($summed.detach())"
    ),
    "a scheduler at the top": Habit(
        "$decay = torch.optim.lr_scheduler.ExponentialLR(state['optimizer'], 0.5)",
        "if epoch: $decay.step()",
        f"w[0] += fit(state, {X}).item()",
    ),
    "a scheduler after the block": Habit(
        "$ramp = torch.optim.lr_scheduler.LinearLR(state['optimizer'], 0.1, total_iters=9)",
        body=f"w[0] += fit(state, {X}).item()",
        after="$ramp.step()",
    ),
    "an average of the model": Habit(
        "$ema = torch.optim.swa_utils.AveragedModel(state['model'])",
        body=f"fit(state, {X})\n$ema.update_parameters(state['model'])",
        result="$ema.module.weight.tolist()",
    ),
    "a copy of the best model": Habit(
        "$kept = None",
        body=f"fit(state, {X})",
        end="if epoch == 0: $kept = copy.deepcopy(state['model'])",
        result="$kept.weight.tolist()",
    ),
    "a hidden state": Habit("$h = torch.zeros(3)", body="$h = torch.tanh($h + torch.rand(3))\nw[:] += $h.numpy()"),
    "a generator of torch": Habit("$g = torch.Generator()", body="w[0] += torch.rand((), generator=$g).item()"),
    "a harder dataset": Habit(top="data.dataset.level *= 1.5"),
    "an evaluation": Habit(end="w[0] += sum(float(one[0]) for one in state['held_out'])"),
}
LOADERS = Data(PRELUDE, SET_UP, "data.epoch", SHAPES, {**HABITS, **OF_TORCH})
