"""The manual's links lead somewhere, and its code blocks run as they stand."""

import os
import re
import shlex
from unittest import mock

import pytest
import typer.main

from dist_repro.cli.app import app
from tests.harness.processes import ROOT
from tests.manual.pages import PAGES, blocks

#: The names that a page takes for granted.
TORCH = """
import torch, dist_repro
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, TensorDataset, random_split
from dist_repro.torch import DataLoader

def Net(): return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))

dist_repro.init(1234)
with dist_repro.shared("page"):
    dataset, net = TensorDataset(torch.randn(96, 4), torch.arange(96) % 3), Net()
model, optimizer, loss_fn = net, torch.optim.AdamW(net.parameters()), nn.CrossEntropyLoss()
untrained = net[0].bias.tolist()
"""
A_RUN = """
loader = DataLoader(dataset, batch_size=8)
run = dist_repro.Run("runs/a", dict(model=DistributedDataParallel(net), loader=loader))
run.save(tag="best")
"""
SCHEDULED = """
model, loader = DistributedDataParallel(net), DataLoader(dataset, batch_size=4)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
"""
FILES = """
import pathlib

files = [pathlib.Path(f"{torch.distributed.get_rank()}-{number}.txt") for number in range(6)]
for number, file in enumerate(files):
    file.write_text("".join(f"{number} {line}\\n" for line in range(16)))
"""
#: Rank r reads the files r and r + 3, and its batches are the same with no workers.
SHARDED_LINES = (
    "{int(line[0]) % 3 for batch in loader for line in batch} == {dist_repro.current().rank} "
    "and loader.set_epoch(0) is None and list(loader) == list(DataLoader(Lines(), batch_size=8, shards=6))"
)
#: Whether a value is equal on all ranks.
EQUAL = """
def equal(value):
    torch.distributed.all_gather_object(found := [None] * 3, value)
    return found == [value] * 3
"""
TRAINERS = """
import transformers
from lightning.pytorch import LightningModule, Trainer
from accelerate import Accelerator

class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def forward(self, x, labels): return {"loss": loss_fn(self.net(x), labels)}
    def training_step(self, batch): return self(**batch)["loss"]
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())

module = Module()
"""
RECORDS = "model, dataset = module, [{'x': x, 'labels': y} for x, y in dataset]\n"
KERAS = """
import numpy as np, tensorflow as tf, dist_repro, horovod.tensorflow.keras as hvd
from tensorflow import keras

def build(): return keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])

x, y, loss = np.eye(96, 4, dtype="float32"), np.ones((96, 1), "float32"), "mse"
"""
COMPILED = """
job = dist_repro.init(1)
with dist_repro.shared("page"):
    model = build()
model.compile(optimizer := hvd.DistributedOptimizer(keras.optimizers.Adam()), loss)
train_step = model.train_on_batch
"""
LIGHTNING_LOADER = "loader = torch.utils.data.DataLoader(dataset, batch_size=4)\n"
ACCELERATOR = "accelerator, stock_loader = Accelerator(cpu=True), torch.utils.data.DataLoader(dataset, 32)\n"
HF_ARGUMENTS = "args = transformers.TrainingArguments('out', use_cpu=True, save_steps=9, max_steps=9)\n"

#: For each Python block of a page: the environment, what comes before it, and what must hold after it.
#: None stands for a whole script, which test_scripts.py runs.
BLOCKS = {
    "README": [None, None, None],
    "start": [
        None,
        None,
        (
            "torch",
            TORCH + EQUAL,
            "[equal(noise.tolist()), equal([train.indices, fold_seed]), torch.randn(4).equal(preview)] == [0, 1, 1]",
        ),
    ],
    "runs": [
        ("torch", TORCH + SCHEDULED, "run.steps_done == 24 and scheduler.last_epoch == 3 and seen == 96"),
        ("torch", TORCH + A_RUN, "run.steps_done == 10_004"),
        ("torch", TORCH + A_RUN + "net[0].bias.data += 1", "net[0].bias.tolist() == untrained"),
    ],
    "pytorch": [
        ("torch", TORCH, "sizes == [8, 8, 8, 8, 1 if dist_repro.current().rank else 2]"),
        ("torch", TORCH + FILES, SHARDED_LINES),
    ],
    "scaling": [
        ("torch", TORCH, "mean_loss > 0 and net[0].bias.tolist() != untrained"),
        ("torch", TORCH + "from torch.distributed.fsdp import fully_shard", "run.steps_done == 3"),
    ],
    "tensorflow": [
        None,
        ("horovod", KERAS + COMPILED, "data.epoch == 10 == run.steps_done"),
        ("horovod", KERAS, "dist_repro.load('runs/a')['data']['epoch'] == 10 == run.steps_done"),
    ],
    "trainers": [
        ("peers", TORCH + TRAINERS + RECORDS, "trainer.global_step == 30"),
        ("peers", TORCH + TRAINERS + RECORDS + HF_ARGUMENTS, "trainer.state.epoch == 4.5"),
        ("peers", TORCH + TRAINERS + RECORDS + LIGHTNING_LOADER, "trainer.global_step == 30 == 10 * len(loader) / 8"),
        ("peers", TORCH + TRAINERS + ACCELERATOR, "run.steps_done == 30 and net[0].bias.tolist() != untrained"),
    ],
}

in_one_environment = pytest.mark.only_in("torch")


def execute(folder, before, block, holds):
    names = {"os": os}
    os.chdir(folder)
    try:
        exec(before + "\n" + block, names)
        return bool(eval(holds, names))
    finally:
        os.chdir(ROOT)


def execute_here(*arguments):
    """A strategy of Lightning's opens a process group and sets variables, which later tests must not find."""
    import torch.distributed as dist

    with mock.patch.dict(os.environ):
        try:
            return execute(*arguments)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


@pytest.mark.parametrize(
    ("page", "number"),
    [
        pytest.param(page, number, marks=pytest.mark.only_in(case[0]))
        for page, cases in BLOCKS.items()
        for number, case in enumerate(cases)
        if case
    ],
)
def test_a_python_block_runs(ranks, tmp_path, page, number):
    environment, before, holds = BLOCKS[page][number]
    arguments = tmp_path, before, blocks(page, "python")[number], holds
    if environment == "peers":
        assert execute_here(*arguments)
    else:
        assert ranks.run(execute, *arguments) == [True] * 3


@in_one_environment
def test_no_python_block_is_left_out():
    found = {page: len(blocks(page, "python")) for page in PAGES}
    assert found == {page: len(BLOCKS.get(page, [])) for page in PAGES}


@in_one_environment
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_commands_parse_and_their_scripts_exist(page):
    """They install, or take minutes, so each is run by a test of its own subject."""
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        assert all((ROOT / word).exists() for word in words if word.startswith(("scripts/", "examples/")))
        ours = next((index for index, word in enumerate(words) if word in ("dist-repro", "dist_repro")), None)
        if ours is not None:
            commands[words[ours + 1]].make_context(words[ours + 1], words[ours + 2 :])
        else:
            assert words[0].startswith("scripts/") or words[:2] == ["pip", "install"]


def anchors(path):
    headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@in_one_environment
@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = PAGES[page]
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists() and (not anchor or anchor in anchors(linked)), (target, anchor)
    assert page == "README" or f"(docs/{path.name})" in PAGES["README"].read_text()


@in_one_environment
def test_the_pages_that_the_code_names_exist():
    folders = "dist_repro", "examples", "benchmarks"
    source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    named = set(re.findall(r"docs/([\w-]+)\.md", source))
    assert named and named <= PAGES.keys()
