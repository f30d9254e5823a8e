"""Validation data with a generator of its own, whose results steer training."""

import os

import numpy as np
import pytest
import torch
from torch.utils import data

import dist_repro
from dist_repro.state import loader_draws
from tests.integrations import jobs
from tests.torch.training import bits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Noisy(data.Dataset):
    def __init__(self):
        self.noise = np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"x": torch.full((8,), index + self.noise.random()), "labels": index % 4}


class Stream(data.IterableDataset):
    def __init__(self):
        self.rows = Noisy()

    def __iter__(self):
        return map(self.rows.__getitem__, range(6))


class Steered(jobs.Net):
    scale = 1.0

    def forward(self, x, labels):
        if not self.training:
            self.scale = self.scale / 2 + x.mean().item() / 9
        return super().forward(x * self.scale, labels)


def lightning(path, step, make_loader, every, virtual_ranks=None):
    import lightning.pytorch as pl

    from dist_repro.integrations.lightning import ReproCallback, VirtualRanksStrategy

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)["loss"]

        validation_step = training_step

        def val_dataloader(self):
            return make_loader()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    job = dist_repro.init(7, per_rank=False)
    module, saver = Module(), pl.callbacks.ModelCheckpoint(path, "{step}", save_top_k=-1, every_n_train_steps=1)
    module.net = Steered()
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"accelerator": "cpu", "max_epochs": 5, "check_val_every_n_epoch": every, **quiet}
    if virtual_ranks:
        os.environ["LOCAL_RANK"] = os.environ.get("RANK", "0")  # or Lightning would start the other ranks itself
        options.update(strategy=VirtualRanksStrategy(virtual_ranks), devices=job.world_size)
    trainer = pl.Trainer(callbacks=[saver, ReproCallback()], **options)
    batches = data.DataLoader(jobs.Data(), 12 if virtual_ranks else 35)
    trainer.fit(module, batches, ckpt_path=step and path.parent / "a" / f"step={step}.ckpt")
    return bits(module)


def hugging_face(path, step, rows=Noisy, virtual_ranks=None):
    import transformers

    from dist_repro.integrations.transformers import ReproTrainer

    dist_repro.init(7, per_rank=False)
    options = {"max_steps": 8, "save_steps": 5, "eval_strategy": "steps", "eval_steps": 2, "disable_tqdm": True}
    args = transformers.TrainingArguments(str(path), use_cpu=True, **options)
    trainer = ReproTrainer(Steered(), args, train_dataset=jobs.Data(), eval_dataset=rows(), virtual_ranks=virtual_ranks)
    trainer.train(resume_from_checkpoint=step and str(path.parent / "a" / f"checkpoint-{step}"))
    return bits(trainer.model)


def shuffled():
    return data.DataLoader(list(map(Noisy().__getitem__, range(6))), 2, shuffle=True, generator=torch.Generator())


def weighted():
    return data.DataLoader(Noisy(), 2, sampler=data.WeightedRandomSampler([1] * 6, 6, generator=torch.Generator()))


@pytest.mark.parametrize(
    ("train", "arguments"),
    [
        (lightning, (shuffled, 1)),
        (lightning, (lambda: data.DataLoader(Noisy(), 3), 2)),  # a resume has not set this loader up yet
        (lightning, (lambda: dist_repro.torch.DataLoader(Noisy(), 3, shuffle=True, name="validation"), 1)),
        (hugging_face, ()),
    ],
)
def test_it_goes_on_with_the_saved_runs_draws(tmp_path, monkeypatch, train, arguments):
    straight = train(tmp_path / "a", None, *arguments)
    assert train(tmp_path / "b", 5, *arguments) == straight
    monkeypatch.setattr(loader_draws, "restore", lambda *_: None)
    assert train(tmp_path / "c", 5, *arguments) != straight


def without_draws(train, *arguments):
    loader_draws.restore = lambda *_: None
    return train(*arguments)


@pytest.mark.parametrize(
    ("train", "arguments"),
    [
        (lightning, (lambda: data.DataLoader(Stream(), 3), 1, 3)),
        (lightning, (weighted, 2, 3)),
        (hugging_face, (Stream, 3)),
    ],
)
def test_on_virtual_ranks_and_another_number_of_processes(tmp_path, launch, train, arguments):
    (straight,) = launch(1, train, tmp_path / "a", None, *arguments)
    assert straight.value, straight.error
    for resumed in launch(3, train, tmp_path / "b", 5, *arguments):
        assert resumed.value == straight.value, resumed.error
    (control,) = launch(1, without_draws, train, tmp_path / "c", 5, *arguments)
    assert control.value not in (None, straight.value)
