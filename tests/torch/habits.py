"""A training script that is put together from habits, and can be stopped in any way at any point."""

import os
import random
import signal
import time
from contextlib import nullcontext
from itertools import chain, islice
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

import dist_repro
from dist_repro.torch import DataLoader
from tests.torch.training import bits

EPOCHS, BATCHES = 3, 7


def endless(loader):
    while True:
        yield from loader


def quiet_bar(items):
    return tqdm(items, file=open(os.devnull, "w"))


#: For each way of writing an epoch: from the two loaders, what gives pairs of a count and a batch.
EPOCH_LOOPS = {
    "plain": lambda a, b: ((a.position - 1, batch) for batch in a),
    "enumerate": lambda a, b: enumerate(a),
    "tqdm(enumerate)": lambda a, b: quiet_bar(enumerate(a)),
    "enumerate(tqdm)": lambda a, b: enumerate(quiet_bar(a), 1),
    "islice": lambda a, b: enumerate(islice(a, 5)),
    "zip(range)": lambda a, b: zip(range(5), a),
    "zip": lambda a, b: enumerate(zip(a, b)),
    "chain": lambda a, b: enumerate(chain(a, b)),
}
#: Loops that have no epochs.
FLAT_LOOPS = {
    "range": lambda a, b: range(EPOCHS * BATCHES),
    "list": lambda a, b: list(range(EPOCHS * BATCHES)),
    "total": lambda a, b: EPOCHS * BATCHES,
    "trange": lambda a, b: quiet_bar(range(EPOCHS * BATCHES)),
}
EVALUATIONS = ("none", "training loader", "own loader", "in mid-epoch", "peek")
HIDDEN = ("attribute", "buffer", "loose", "inner optimizer", "freezing", "eval mode", "dataset", "cache", "schedule")
#: These are outside `state`, or between the steps.
MISTAKES = ("variable", "enumerate outside", "epochs from 0", "code after the step", "top of the epoch", "decay")
WAYS = ("SIGTERM", "stop", "SIGKILL", "Ctrl-C", "exception", "break")


class Habits(NamedTuple):
    loop: str = "plain"
    #: Whether a step is `with run.step():`, and not a body of `run.steps`.
    block: bool = False
    evaluation: str = "none"
    accumulation: int = 1
    hidden: tuple = ()
    mistake: str = ""
    save_every: int = 4
    #: "finally" saves there, and "with" closes the run.
    ending: str = "save"


class Stop(NamedTuple):
    way: str
    step: int
    #: "start" or "end" of that step's body, or "epoch" for the end of its epoch.
    point: str = "end"


def draw(seed, *, mistakes):
    choose = random.Random(seed)
    mistake = choose.choice(MISTAKES) if mistakes else ""
    loop = choose.choice([*EPOCH_LOOPS, *FLAT_LOOPS]) if mistake in ("", "variable") else "plain"
    if mistake == "top of the epoch":
        loop = choose.choice(["plain", *EPOCH_LOOPS])
    habits = Habits(
        loop,
        block=mistake in ("code after the step", "decay") or (loop == "plain" and choose.random() < 0.5),
        evaluation=choose.choice(EVALUATIONS),
        accumulation=3 if mistake == "enumerate outside" else choose.choice([1, 1, 3]),
        hidden=tuple(choose.sample(HIDDEN, choose.randrange(4))),
        mistake=mistake,
        save_every=choose.choice([1, 4, 5, BATCHES]),
        ending=choose.choice(["save", "finally", "with"]),
    )
    point = choose.choice(["start", "end", "end" if loop in FLAT_LOOPS else "epoch"])
    return habits, Stop(choose.choice(WAYS), choose.randrange(15), point)


class Data(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.noise = size, 1.0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin() + self.noise * torch.randn(4)


class Net(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.first, self.dropout, self.last = nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)
        self.hidden, self.temperature, self.cache = hidden, 1.0, {}
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.training and "buffer" in self.hidden:
            self.mean.lerp_(x.mean(0), 0.1)
        if "cache" in self.hidden:
            self.cache[len(self.cache) % 3], self.called_at = object(), time.time()
        return self.last(self.dropout(self.first(x - self.mean))) * self.temperature


class Wrapper(torch.optim.Optimizer):
    """Its state_dict leaves the inner one out, as Lookahead's and SAM's often do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.01, momentum=0.9)

    def step(self):
        self.inner.step()


class Script:
    def __init__(self, path, habits, stop):
        self.habits, self.stop, self.broken = habits, stop, False
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        self.job = job = dist_repro.init(5)
        with dist_repro.shared("setup"):
            self.net = Net(habits.hidden)
        self.model = self.net
        if job.world_size > 1:
            self.model = nn.parallel.DistributedDataParallel(self.net, find_unused_parameters=True)
        self.scale = nn.Parameter(torch.ones(1), requires_grad="loose" in habits.hidden)
        kind = Wrapper if "inner optimizer" in habits.hidden else torch.optim.Adam
        self.optimizer = kind([*self.net.parameters(), self.scale])
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.a, self.b, self.held_out = (
            DataLoader(Data(2 * count * job.world_size), batch_size=2, shuffle=True, name=name)
            for name, count in (("a", BATCHES), ("b", BATCHES), ("held out", 2))
        )
        self.variable = 1.0
        names = ("model", "optimizer", "schedule", "a", "b", "held_out")
        state = {name: getattr(self, name) for name in names}
        self.run = dist_repro.Run(path, state, save_every=habits.save_every, exempt=["stop", "broken"])

    def reach(self, point, step):
        """Whether to `break`."""
        stop = self.stop
        if stop is None or point != stop.point or step < stop.step:
            return False
        self.stop, self.broken = None, stop.way == "break"
        if stop.way == "exception":
            raise RuntimeError("the test's own")
        if stop.way in ("SIGKILL", "Ctrl-C"):
            signal.raise_signal(signal.SIGKILL if stop.way == "SIGKILL" else signal.SIGINT)
        if self.job.rank == self.job.world_size - 1 and not self.broken:
            self.run.stop() if stop.way == "stop" else signal.raise_signal(signal.SIGTERM)
        return self.broken

    def evaluate(self, loader):
        was = {module: module.training for module in self.net.modules()}
        self.net.eval()
        with torch.no_grad():
            sum(self.net(batch).sum() for batch in loader)
        for module, training in was.items():
            module.training = training

    def body(self, count, batch):
        habits, step = self.habits, self.run.steps_done
        if self.reach("start", step):
            return
        x = sum(batch) if isinstance(batch, tuple) else batch
        ((self.model(x) * self.scale * self.variable).square().mean() * (1 + count / 10)).backward()
        if (count + 1) % habits.accumulation == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        if "attribute" in habits.hidden:
            self.net.temperature *= 0.95
        if "dataset" in habits.hidden:
            self.a.dataset.noise *= 0.9
        if "freezing" in habits.hidden and step == 2 and self.job.world_size == 1:
            self.net.first.requires_grad_(False)
        if "eval mode" in habits.hidden and step == 3:
            self.net.dropout.eval()
        if habits.mistake == "variable":
            self.variable *= 0.9
        if habits.evaluation == "in mid-epoch" and step % 5 == 4:
            self.evaluate(self.a)
        self.reach("end", step)

    def epoch(self):
        habits, run = self.habits, self.run
        if habits.mistake == "enumerate outside":
            pairs = enumerate(self.a if habits.block else run.steps(self.a))
        elif habits.loop == "plain" and not habits.block:
            pairs = ((self.a.position - 1, batch) for batch in run.steps(self.a))
        else:
            pairs = EPOCH_LOOPS[habits.loop](self.a, self.b)
            pairs = pairs if habits.block else run.steps(pairs)
        pairs = iter(pairs)
        try:
            for count, batch in pairs:
                with run.step() if habits.block else nullcontext():
                    self.body(count, batch)
                if self.broken:
                    break
                if habits.mistake == "code after the step":
                    self.schedule.step()
                if habits.mistake == "decay":
                    self.net.last.weight.data.mul_(0.99)
        finally:
            del pairs  # as a `for` loop lets go of its iterator

    def epochs(self):
        habits = self.habits
        for _epoch in range(0 if habits.mistake == "epochs from 0" else self.a.epoch, EPOCHS):
            if habits.mistake == "top of the epoch":
                self.net.last.weight.data.mul_(0.9)
            self.epoch()
            if self.broken or self.reach("epoch", self.run.steps_done):
                break
            if habits.evaluation in ("training loader", "own loader"):
                self.evaluate(self.a if habits.evaluation == "training loader" else self.held_out)
            if "schedule" in habits.hidden:
                self.schedule.step()

    def flat(self):
        batches = endless(self.a)
        for step in self.run.steps(FLAT_LOOPS[self.habits.loop](self.a, self.b)):
            self.body(step, next(batches))
            if self.broken:
                break

    def train(self):
        habits, run = self.habits, self.run
        run.resume()
        if habits.evaluation == "peek":
            next(iter(self.a), None)
        with run if habits.ending == "with" else nullcontext():
            try:
                self.flat() if habits.loop in FLAT_LOOPS else self.epochs()
            finally:
                if habits.ending == "finally":
                    run.save()
            if habits.ending == "save":
                run.save()
        return run.steps_done, bits([self.net, self.scale])


def train(path, habits, stop=None):
    return Script(path, habits, stop).train()
