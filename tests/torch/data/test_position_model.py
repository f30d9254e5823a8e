"""Random scripts read a loader, save it, and resume it. It must always give the batches of an unbroken loader.

The scripts know only the docstring of data/passes.py. Each keeps an epoch and a position by those rules, and
looks up the batch that it expects in a table. They leave out what the manual does not settle, such as an evaluation
that reads the rest of a resumed epoch.
"""

import functools
import gc
import random
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch

import dist_repro
from dist_repro.torch import DataLoader

# A random script has habits that are warned of. What counts here is the batches.
pytestmark = pytest.mark.filterwarnings("ignore::dist_repro.ReproWarning")

LENGTH = 4


class Failure(Exception):
    pass


class Samples:
    dist_repro_exempt = ("broken",)
    broken = False

    def __len__(self):
        return 2 * LENGTH

    def __getitem__(self, index):
        if self.broken:
            raise Failure
        return index, random.getrandbits(32)


def new_loader(sampled):
    samples = Samples()
    order = {"sampler": torch.utils.data.RandomSampler(samples)} if sampled else {"shuffle": True}
    return DataLoader(samples, batch_size=2, collate_fn=list, **order)


class Unbroken:
    """The batches of a loader that is only ever read from end to end."""

    def __init__(self, sampled):
        self._loader, self._epochs = new_loader(sampled), []

    def epoch(self, number):
        while len(self._epochs) <= number:
            self._epochs.append(list(self._loader))
        return self._epochs[number]


@dataclass
class Pass:
    """An iterator that a script holds."""

    batches: object
    start: int
    taken: int
    trained: bool = False


class Script:
    """What every script does. `choices` lists what it may do next, and each of those also moves the model."""

    def __init__(self, rng, make_loader, unbroken):
        self.rng, self.make_loader, self.unbroken = rng, make_loader, unbroken
        self.loader = make_loader()
        #: The model: where a resume would go on, and the pass that the script is in.
        self.epoch, self.position, self.held = 0, 0, None
        self.saved = None

    @property
    def training(self):
        return self.held is not None and self.held.trained

    def check(self):
        assert (self.loader.epoch, self.loader.position) == (
            self.epoch,
            self.held.taken if self.held else self.position,
        )

    def next_epoch(self):
        self.epoch, self.position, self.held = self.epoch + 1, 0, None

    def open(self):
        self.held = Pass(iter(self.loader), self.position, self.position)

    def take(self):
        batch = next(self.held.batches, None)
        if self.held.taken == LENGTH:
            assert batch is None
            self.next_epoch()
        else:
            assert batch == self.unbroken.epoch(self.epoch)[self.held.taken]
            self.held.taken += 1

    def drop(self):
        if self.training:
            self.next_epoch()
        self.held = None

    def fail_to_fetch(self):
        self.loader.dataset.broken = True
        with pytest.raises(Failure):
            next(self.held.batches)
        self.loader.dataset.broken, self.held = False, None

    def another_pass(self):
        """What a pass gives that is opened now. In the middle of training, that is the next epoch."""
        if self.training:
            return self.unbroken.epoch(self.epoch + 1)
        return self.unbroken.epoch(self.epoch)[self.position :]

    def peek(self):
        assert next(iter(self.loader)) == self.another_pass()[0]

    def set_epoch(self):
        epoch = self.rng.choice([self.epoch, self.rng.randrange(6)])
        self.loader.set_epoch(epoch)
        if epoch != self.epoch or self.training:
            if self.held and self.held.start < self.held.taken < LENGTH:
                with pytest.raises(dist_repro.ReproError, match="before the loader was moved"):
                    next(self.held.batches)
            self.epoch, self.position, self.held = epoch, 0, None

    def choices(self):
        held = self.held
        return {
            "open": not held,
            "drop": held,
            "fail_to_fetch": held and held.taken < LENGTH,
            "peek": self.another_pass(),
            "set_epoch": True,
            "save": True,
            "load": self.saved,
        }


class WithoutARun(Script):
    """Any pass of two batches counts as training, and a save comes after the last batch that was handed out."""

    def take(self):
        super().take()
        if self.held and self.held.taken - self.held.start > 1:
            self.held.trained, self.position = True, self.held.taken

    def evaluate(self):
        assert list(self.loader) == self.another_pass()
        self.next_epoch()

    def save(self):
        self.saved = self.loader.state_dict(), self.epoch, self.held.taken if self.held else self.position

    def load(self):
        state, self.epoch, self.position = self.saved
        self.loader, self.held = self.make_loader(), None
        self.loader.load_state_dict(state)

    def choices(self):
        return {**super().choices(), "take": self.held, "evaluate": not self.held}


class InARun(Script):
    """Only finished steps move the loader."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.run = self.new_run()
        self.steps, self.failed = 0, False

    def new_run(self):
        return dist_repro.Run(None, {"loader": self.loader})

    def write(self):
        return self.run.state_dict()

    def read(self, written):
        self.run.load_state_dict(written)

    def check(self):
        super().check()
        assert self.run.steps_done == self.steps

    def step(self):
        """It trains on the batches in hand, and on those that it takes itself."""
        with self.run.step():
            for _ in range(self.rng.randint(self.held.taken == self.position, 2)):
                if self.held:
                    self.take()
        if self.held:
            self.held.trained, self.position = True, self.held.taken
        self.steps, self.failed = self.steps + 1, False

    def fail_in_a_step(self):
        with suppress(Failure), self.run.step():
            self.take()
            raise Failure
        self.held, self.failed = None, True

    def loop(self):
        """A `run.steps` loop, which may save in one of its steps, and may be left by `break`."""
        save_at, leave_at = (self.rng.randint(1, 2 * LENGTH) for _ in range(2))
        for batch in self.run.steps(self.loader):
            assert batch == self.unbroken.epoch(self.epoch)[self.position]
            self.position, self.steps, self.failed = self.position + 1, self.steps + 1, False
            if self.position == save_at:
                self.save()
            if self.position == leave_at:
                break
        else:
            assert self.position == LENGTH
        self.next_epoch()

    def evaluate(self):
        assert list(self.loader) == self.another_pass()

    def save(self):
        self.saved = self.write(), self.epoch, self.position, self.steps

    def load(self):
        written, self.epoch, self.position, self.steps = self.saved
        self.loader, self.held, self.failed = self.make_loader(), None, False
        self.run = self.new_run()
        self.read(written)

    def choices(self):
        held = self.held
        has_more = held and held.taken < LENGTH
        return {
            **super().choices(),
            "take": has_more or self.training or (held and held.start == LENGTH),
            "step": has_more or (held and held.taken > self.position),
            "fail_in_a_step": has_more,
            "loop": not held,
            # Before any step, a whole pass shows that it is a validation loader.
            "evaluate": self.steps and (self.training or self.position == 0),
            "save": not self.failed,
        }


class InARunWithADirectory(InARun):
    def __init__(self, folder, *arguments):
        self.folder = folder
        super().__init__(*arguments)

    def new_run(self):
        return dist_repro.Run(self.folder(), {"loader": self.loader}, keep=None, trace=False, stop_on=())

    def write(self):
        """A copy, because a save inside a step is written again later."""
        checkpoint = self.run.save()
        return shutil.copytree(checkpoint, self.folder() / checkpoint.name)

    def read(self, written):
        self.run.resume(source=written)


#: Reading is the most common, so that scripts get far into their epochs.
WEIGHTS = {"open": 6, "take": 4, "step": 6}


def play(script, rng, count):
    done = []
    for _ in range(count):
        allowed = [name for name, possible in script.choices().items() if possible]
        done += rng.choices(allowed, [WEIGHTS.get(name, 1) for name in allowed])
        try:
            getattr(script, done[-1])()
            script.check()
        except Exception as error:
            raise AssertionError(f"After {' '.join(done)}") from error
    return done


@pytest.fixture(autouse=True)
def no_way_back(monkeypatch):
    """These scripts are not launched again, so none has a point to come back to, or variables that are training's."""
    monkeypatch.setattr("dist_repro.run.guide.Guide.restart", lambda *_: None)


@pytest.fixture(autouse=True)
def small_heap():
    """Each new run and loader searches the heap, and these tests make hundreds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("sampled", [False, True], ids=["shuffle", "sampler"])
@pytest.mark.parametrize(("kind", "scripts"), [(WithoutARun, 15), (InARun, 15), (InARunWithADirectory, 4)])
def test_a_loader_gives_the_unbroken_batches_whatever_the_script_does(tmp_path_factory, kind, scripts, sampled):
    dist_repro.init(3)
    if kind is InARunWithADirectory:
        kind = functools.partial(kind, lambda: tmp_path_factory.mktemp("run"))
    unbroken, done = Unbroken(sampled), Counter()
    for seed in range(scripts):
        rng = random.Random(f"{sampled} {seed}")
        script = kind(rng, lambda: new_loader(sampled), unbroken)
        done.update(play(script, rng, 60))
    assert done.keys() == script.choices().keys()
    batches = [tuple(batch) for epoch in range(6) for batch in unbroken.epoch(epoch)]
    assert len(set(batches)) == 6 * LENGTH  # or a wrong place could go unnoticed
