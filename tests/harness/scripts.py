"""Writes training scripts from habits, stops them with real signals, and starts them again.

A script trains a few numbers with NumPy. Each habit feeds them, so that a variable which is lost changes the result.
"""

import os
import random
import signal
import sys
import sysconfig
import textwrap
import types
from typing import NamedTuple

from tests.harness import legs


class Habit(NamedTuple):
    """Lines for each place in the loop. `$name` is a variable, which a method keeps on `self`."""

    set_up: str = ""
    top: str = ""
    body: str = ""
    #: In a loop with `with run.step():`, these stand before and after that block.
    before: str = ""
    after: str = ""
    end: str = ""
    result: str = "None"


HABITS = {
    "a count": Habit("$count = 0", body="$count += 1\nw[0] += 1 / $count", result="$count"),
    "a count before the block": Habit("$seen = 0", before="$seen += np.size(np.asarray(x))", body="w[1] += $seen % 5"),
    "a clamp after the block": Habit(after="if run.steps_done % 2: np.clip(w, -3, 3, out=w)"),
    "a decay at the top": Habit("$rate = 1.0", top="$rate *= 0.5", body="w[0] += $rate"),
    "weights shrunk at the top": Habit(top="w[:] *= 0.9"),
    "a value that comes round": Habit("$k = 0", top="$k = ($k + epoch) % 3", body="w[2] += $k"),
    "a sum for each epoch": Habit(
        "$means = []", "$total = 0.0", "$total += w[0]", end="$means.append($total)", result="$means"
    ),
    "a best score": Habit(
        "$best, $bad = None, 0",
        end="if $best is None or w[0] < $best: $best, $bad = float(w[0]), 0\nelse: $bad += 1\nw[1] += $bad",
        result="$best, $bad",
    ),
    "an average in place": Habit("$mean = np.zeros(3)", body="$mean *= 0.9\n$mean += w", result="$mean.tobytes()"),
    "the step before": Habit(
        "$last = None", body="w[:] += 0 if $last is None else $last\n$last = np.cos(np.asarray(x))"
    ),
    "a window": Habit("$recent = deque(maxlen=3)", body="$recent.append(float(w[0]))\nw[1] += sum($recent) / 9"),
    "a history": Habit(
        "$log = defaultdict(list)", body="$log['w'].append(w.copy())", result="[a.tobytes() for a in $log['w']]"
    ),
    "a meter": Habit("$meter = Meter()", "$meter.reset()", "$meter.add(w[0])", end="w[2] += $meter.mean"),
    "a new meter for each epoch": Habit(top="$fresh = Meter()", body="$fresh.add(w[1])", end="w[0] += $fresh.mean"),
    "records": Habit("$rows = []", body="$rows.append((Row(len($rows), w[0]), Pair(1, w[1])))", result="repr($rows)"),
    "a helper in place of None": Habit(
        "$late = None", body="if run.steps_done == 2: $late = Meter()\nif $late: w[0] += $late.add(1.0)"
    ),
    "generators": Habit(
        "$rng, $py = np.random.default_rng(1), random.Random(2)", body="w[0] += $rng.random() + $py.random()"
    ),
    "a draw at the top": Habit(top="$noise = np.random.rand()", body="w[1] += $noise"),
    "a schedule as a generator": Habit("$rates = halving()", body="w[2] += next($rates)"),
    "a counter of itertools": Habit("$ticks = itertools.count(5)", body="w[0] += next($ticks) % 3"),
    "a closure": Habit("$tick = make_counter()", body="w[1] += $tick() % 4"),
    "a global of the module": Habit(body="w[2] += bump() % 3"),
    "a default argument": Habit(body="w[1] += remember() % 3"),
    "a class's count": Habit(body="Meter._calls += 1\nw[0] += Meter._calls % 2"),
    "a function that is swapped": Habit("$act = soft", body="w[0] += $act(w[1])", end="$act = hard"),
    "a phase": Habit("$phase = Phase.EARLY", body="w[0] += $phase.value", end="$phase = Phase.LATE"),
    "two names for one list": Habit("$a = $b = []", body="$a.append(1)\nw[1] += len($b) % 3"),
    "settings that training changes": Habit(
        "$args = Namespace(lr=1.0, every=2)", body="w[0] += $args.lr", end="$args.lr /= 3"
    ),
    "a flag for the first step": Habit("$ready = False", body="if not $ready:\n    w[:] += 5\n    $ready = True"),
    "timers": Habit(
        "$began, $spent = time.time(), 0.0",
        "$lap = time.perf_counter()",
        "$spent += time.perf_counter() - $lap\n$lap = time.perf_counter()\nassert time.time() - $began < 60",
    ),
    "records with their time": Habit(
        "$notes = []",
        body="$notes.append((Note(float(w[0])), datetime.datetime.now(), datetime.timedelta(len($notes))))",
        result="[(note.value, note.at > 0, now.year > 0, days.days) for note, now, days in $notes]",
    ),
    "lines of a file": Habit("$lines = open(random.__file__)", body="w[0] += len(next($lines)) / 80"),
    "bytes of a file": Habit("$raw = open(random.__file__, 'rb')", body="w[1] += sum($raw.read(9)) / 900"),
    "a generator over a file": Habit("$widths = lengths()", body="w[2] += next($widths) / 80"),
    "a UserDict": Habit("$table = UserDict(k=0)", body="$table['k'] += 1\nw[0] += $table['k'] % 3"),
    "a file": Habit("$file = open(os.devnull, 'w')", body="print(w, file=$file)"),
}

PRELUDE = """
import csv, dataclasses, datetime, enum, itertools, os, random, time
from argparse import Namespace
from collections import UserDict, defaultdict, deque, namedtuple
import numpy as np
import dist_repro

Pair = namedtuple("Pair", "a b")
Phase = enum.Enum("Phase", "EARLY LATE")
bumps = 0

@dataclasses.dataclass
class Row:
    number: int
    value: float

@dataclasses.dataclass
class Note:
    value: float
    at: float = dataclasses.field(default_factory=time.time)

class Meter:
    _calls = 0
    def __init__(self):
        self.reset()
    def reset(self):
        self.sum, self.count, self.mean = 0.0, 0, 0.0
    def add(self, value):
        self.sum, self.count = self.sum + value, self.count + 1
        self.mean = self.sum / self.count
        return self.sum

def halving():
    rate = 1.0
    while True:
        yield rate
        rate /= 2

def lengths():
    with open(random.__file__) as file:
        for row in csv.reader(file, quoting=csv.QUOTE_NONE):
            yield len("".join(row))

def make_counter():
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    return tick

def bump():
    global bumps
    bumps += 1
    return bumps

def remember(calls=[]):
    calls.append(None)
    return len(calls)

def soft(value): return np.tanh(value)
def hard(value): return np.sign(value)

def shuffled(rows):
    order = np.random.permutation(len(rows))
    for index in order:
        yield rows[index]
"""


class Shape(NamedTuple):
    """A way to write the inner loop. It sets `x` and `i`."""

    head: str
    first: str = "i = 0"
    block: bool = False
    #: Whether it is exact only in `run.epochs`.
    needs_epochs: bool = True


class Data(NamedTuple):
    """What the scripts of one suite read."""

    prelude: str
    set_up: str
    #: The epoch to begin with, where the script does not use `run.epochs`.
    first_epoch: str
    shapes: dict
    habits: dict = HABITS


ROWS = Data(
    "",
    "data, state = [np.sin(np.arange(3.0) + n) for n in range(5)], {}",
    "run.steps_done // 5",
    {
        "a list": Shape("for x in run.steps(data):", needs_epochs=False),
        "enumerate inside": Shape("for i, x in run.steps(enumerate(data)):", "pass", needs_epochs=False),
        "enumerate outside": Shape("for i, x in enumerate(run.steps(data), 1):", "pass", needs_epochs=False),
        "a shuffled order": Shape(
            "order = np.random.permutation(5)\nfor i in run.steps(order):", "x = data[i]", needs_epochs=False
        ),
        "a generator that shuffles": Shape("for x in run.steps(shuffled(data)):"),
        "a file": Shape("for line in run.steps(itertools.islice(open(random.__file__), 5)):", "i, x = 0, len(line)"),
        "a total": Shape("for i in run.steps(5 * epoch + 5):", "x = data[i % 5]", needs_epochs=False),
        "a while loop": Shape("i = 0\nwhile i < 5:", "x = data[i]\ni += 1", block=True, needs_epochs=False),
    },
)

PLACES = ("module", "function", "epoch function", "method", "generator", "installed package")


class Plan(NamedTuple):
    place: str
    shape: str
    epochs: bool
    habits: tuple
    #: A number of steps, or "by hand" for a `run.save()` at the end of each epoch.
    save_every: object
    #: Each launch but the last gets this signal in this step.
    stops: tuple


def draw(seed, data):
    choose = random.Random(seed)
    shape = choose.choice(list(data.shapes))
    stops = sorted(choose.sample(range(1, 12), choose.choice([1, 1, 2])))
    return Plan(
        choose.choice(PLACES),
        shape,
        data.shapes[shape].needs_epochs or choose.random() < 0.5,
        tuple(choose.sample(list(data.habits), 4)),
        choose.choice([1, 1, 1, 3, 5, "by hand"]),
        tuple((choose.choice(["SIGKILL", "SIGTERM"]), step) for step in stops),
    )


def indented(*parts, by=1):
    return textwrap.indent("\n".join(filter(None, parts)), "    " * by)


def source(plan, data):
    habits, shape = [data.habits[name] for name in plan.habits], data.shapes[plan.shape]

    def lines(place):
        return "\n".join(filter(None, (getattr(habit, place) for habit in habits)))

    step = "\n".join(
        ["reach(run.steps_done)", "w[:] += np.random.rand(3) * np.sin(np.asarray(x) + w + i)", lines("body")]
    )
    step = "with run.step():\n" + indented(step) if shape.block else step
    inner = f"{lines('top')}\n{shape.head}\n" + indented(shape.first, lines("before"), step, lines("after"))
    end = lines("end") + ("\nrun.save()" if plan.save_every == "by hand" else "")
    head = "for epoch in run.epochs(3):" if plan.epochs else f"for epoch in range({data.first_epoch}, 3):"
    every = None if plan.save_every == "by hand" else plan.save_every
    start = f"dist_repro.init(3)\nw = np.zeros(3)\n{data.set_up}\n"
    start += f"run = dist_repro.Run(PATH, dict(state, w=w), save_every={every}, per_rank=list(state))\n"
    start += f"run.resume()\n{lines('set_up')}"
    result = f"w.tobytes(), run.steps_done, {', '.join(f'({habit.result})' for habit in habits)}"
    loop = f"{head}\n{indented(inner, end)}"
    if plan.place == "module":
        text = f"{start}\n{loop}\nRESULT = {result}"
    elif plan.place == "generator":
        body = indented(start, loop, indented("yield None"), f"yield {result}")
        text = f"def train():\n{body}\nRESULT = list(train())[-1]"
    elif plan.place in ("function", "installed package"):
        text = f"def train():\n{indented(start, loop, f'return {result}')}\nRESULT = train()"
    else:
        epoch = f"def one_epoch(self, run, w, data, state, epoch):\n{indented(inner)}"
        call = (
            "self.one_epoch(run, w, data, state, epoch)"
            if plan.place == "method"
            else "one_epoch(self, run, w, data, state, epoch)"
        )
        train = "def train(self):\n" + indented(start, head, indented(call, end), f"return {result}")
        text = f"class Trainer:\n{indented(epoch, train)}\nRESULT = Trainer().train()"
        if plan.place != "method":
            text = f"{epoch}\n{train}\nRESULT = train(Namespace())"
    return PRELUDE + data.prelude + text.replace("$", "self." if plan.place in ("method", "epoch function") else "")


def execute(text, path, stop=None, installed=False):
    """Run a script as a module of its own, and return its result."""
    folder = sysconfig.get_path("purelib") if installed else os.path.dirname(path)
    module = sys.modules["training"] = types.ModuleType("training")

    def reach(step):
        if stop and step == stop[1]:
            signal.raise_signal(signal.Signals[stop[0]])

    vars(module).update(PATH=path, reach=reach, __file__=os.path.join(folder, "training.py"))
    vars(module).update({"__version__": "1.0"} if installed else {})
    exec(compile(text, module.__file__, "exec"), vars(module))
    return module.RESULT


def problem(text, path, stops, *, installed=False, size=1, launch=legs.launch):
    """What is wrong with stopping this script there and starting it again, if anything is."""
    launches = [launch(size, execute, text, path / "straight", None, installed)]
    launches += [launch(size, execute, text, path / "stopped", stop, installed) for stop in [*stops, None]]
    for leg in (leg for ranks in launches for leg in ranks):
        if leg.error or leg.warnings:
            return leg.error[-700:] or leg.warnings[0]
    straight, *_, resumed = ([leg.value for leg in ranks] for ranks in launches)
    return None if straight == resumed and None not in resumed else "It has ended on other bits."


def problems(data, path, seeds, size=1, launch=legs.launch):
    found = []
    for seed in seeds:
        plan = draw(seed, data)
        options = {"installed": "installed" in plan.place, "size": size, "launch": launch}
        if text := problem(source(plan, data), path / str(seed), plan.stops, **options):
            found.append(f"{plan}: {text}")
    return found
