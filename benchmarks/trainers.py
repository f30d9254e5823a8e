"""A step of each trainer with dist_repro beside the same trainer without, in one process.

With virtual ranks, the process has one.

Both sides have deterministic algorithms on. A step's time runs from one forward pass to the next.
"""

import argparse
import functools
import logging
import os
import statistics
import tempfile
import time
import warnings
from unittest import mock

import accelerate
import lightning.pytorch as pl
import torch
import transformers
from lightning.fabric import Fabric
from torch import nn

import dist_repro
from benchmarks import models
from benchmarks.timing import report
from dist_repro.integrations.lightning import ReproCallback, VirtualRanksStrategy
from dist_repro.integrations.transformers import ReproTrainer

STEPS, BATCH = 5, 8


class Timed(nn.Module):
    dist_repro_exempt = ("times",)

    def __init__(self, clock):
        super().__init__()
        self.layers, self.times, self.clock = models.transformer(), [], clock

    def forward(self, x):
        self.times.append(self.clock())
        return {"loss": self.layers(x).square().mean()}


class Module(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(data, ours):
    return (dist_repro.torch.DataLoader if ours else torch.utils.data.DataLoader)(data, BATCH, shuffle=True)


def lightning(net, data, path, device, ours, virtual=False):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [ReproCallback()] * ours
    off["strategy"] = VirtualRanksStrategy(1) if ours and virtual else "auto"
    trainer = pl.Trainer(accelerator=device, devices=1, max_epochs=1, default_root_dir=path, callbacks=callbacks, **off)
    trainer.fit(Module(net), loader(data, ours=False))


def hugging_face(net, data, path, device, ours, virtual=False):
    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(path, use_cpu=device == "cpu", **options)
    cls = functools.partial(ReproTrainer, virtual_ranks=1 if virtual else None) if ours else transformers.Trainer
    trainer = cls(net, args, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def lightning_virtual(*arguments):
    with mock.patch.dict(os.environ):  # the other trainers must not find the strategy's process group
        lightning(*arguments, virtual=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def hugging_face_virtual(*arguments):
    hugging_face(*arguments, virtual=True)


def accelerated(net, data, path, device, ours):
    accelerator = accelerate.Accelerator(cpu=device == "cpu")
    model, optimizer, batches = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader(data, ours))
    if ours:
        batches = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": batches}).steps(batches)
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(model(batch["x"].to(device))["loss"])
        optimizer.step()


def own_checkpoints(net, data, path, device, ours):
    optimizer, batches = torch.optim.AdamW(net.to(device).parameters()), loader(data, ours=False)
    if ours:
        batches = dist_repro.torch.DataLoader.from_loader(batches)
        batches = dist_repro.Run(None, {"model": net, "optimizer": optimizer, "loader": batches}).steps(batches)
    for batch in batches:
        optimizer.zero_grad()
        net(batch["x"].to(device))["loss"].backward()
        optimizer.step()


def fabric(net, data, path, device, ours):
    engine = Fabric(accelerator=device, devices=1)
    model, optimizer = engine.setup(net, torch.optim.AdamW(net.parameters()))
    batches = engine.setup_dataloaders(loader(data, ours=False))
    if ours:
        batches = dist_repro.torch.DataLoader.from_loader(batches)
        batches = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": batches}).steps(batches)
    for batch in batches:
        optimizer.zero_grad()
        engine.backward(model(**batch)["loss"])
        optimizer.step()


def step_time(train, data, device, ours, clock):
    dist_repro.init(0)
    net = Timed(clock)
    with tempfile.TemporaryDirectory() as path:
        train(net, data, path, device, ours)
    return statistics.median(later - earlier for earlier, later in zip(net.times[1:], net.times[2:]))


TRAINERS = (lightning, hugging_face, lightning_virtual, hugging_face_virtual, accelerated, fabric, own_checkpoints)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=[train.__name__ for train in TRAINERS])
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, for a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    data = [{"x": row} for _ in range(STEPS) for row in models.batch("cpu")]
    for train in (train for train in TRAINERS if not args.only or train.__name__ in args.only):
        seconds = {True: [], False: []}
        for index in range(args.rounds):
            for ours in (True, False)[:: -1 if index % 2 else 1]:
                seconds[ours].append(step_time(train, data, args.device, ours, clock))
        report(f"{train.__name__}: with / without dist_repro", seconds[True], seconds[False])


if __name__ == "__main__":
    main()
