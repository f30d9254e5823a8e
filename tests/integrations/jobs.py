"""One small job under each trainer, with or without dist_repro. As a script: jobs.py TRAINER PATH."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from tests.torch.training import Stop, bits, network


class Data(torch.utils.data.Dataset):
    """6 batches of 4 on each of 3 ranks."""

    def __len__(self):
        return 70

    def __getitem__(self, index):
        return {"x": torch.randn(8) + index / 70 + random.random() + np.random.rand(), "labels": index % 4}


class Net(nn.Module):
    dist_repro_exempt = ("draws",)

    def __init__(self):
        super().__init__()
        self.layers = network()
        #: A draw from each training step's stream.
        self.draws = []

    def forward(self, x, labels):
        self.draws += [torch.rand(()).item()] * self.training
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


def start(ours):
    if ours:
        dist_repro.init(7)
    torch.manual_seed(7), np.random.seed(7), random.seed(7)
    return dist_repro.torch.DataLoader if ours else torch.utils.data.DataLoader


def lightning(
    path,
    *,
    ours=True,
    workers=0,
    stop=None,
    ckpt_path=None,
    saving=(),
    in_step=int,
    after_fit=id,
    **options,
):
    import lightning.pytorch as pl

    from dist_repro.integrations.lightning import ReproCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            if self.trainer.fit_loop.total_batch_idx == stop:
                raise Stop
            in_step(self.trainer.fit_loop.total_batch_idx)
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.log("held_out", self.net(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    loader = start(ours)(Data(), batch_size=4, shuffle=True, num_workers=workers)
    module = Module()
    saver = pl.callbacks.ModelCheckpoint(path, "{step}", save_top_k=-1, **dict(saving or {"every_n_train_steps": 1}))
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    options = {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "accumulate_grad_batches": 2, **options}
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"accelerator": "cpu", "max_epochs": 3, **quiet, **options}
    trainer = pl.Trainer(callbacks=[saver, *[ReproCallback()] * ours], **options)
    trainer.fit(module, loader, torch.utils.data.DataLoader(Data(), batch_size=35), ckpt_path=ckpt_path)
    after_fit(trainer)
    return bits([module, *trainer.optimizers]), module.net.draws


def hugging_face(path, *, ours=True, workers=0, resume=None, data=None, make=None, **options):
    import transformers

    from dist_repro.integrations.transformers import ReproTrainer

    start(ours)
    args = transformers.TrainingArguments(
        str(path),
        **{
            "use_cpu": True,
            "ddp_backend": "gloo" if dist.is_initialized() else None,
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "dataloader_num_workers": workers,
            "learning_rate": 0.01,
            "save_steps": 1,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "disable_tqdm": True,
            **options,
        },
    )
    trainer = (make or (ReproTrainer if ours else transformers.Trainer))(
        Net(), args, train_dataset=data or Data(), eval_dataset=Data()
    )
    trainer.train(resume_from_checkpoint=resume and (resume is True or str(resume)))
    return bits([trainer.model, trainer.optimizer]), trainer.model.draws


def accelerate(path, *, workers=0, stop=None, forget=()):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True), GradientState._reset_state()  # a trainer may have run in this process
    loader = start(True)(Data(), batch_size=4, shuffle=True, num_workers=workers)
    accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=4), Net()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    held_out = torch.utils.data.DataLoader(Data(), batch_size=12)
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(net, optimizer, scheduler, loader, held_out)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "accelerator": accelerator,
    }
    run = dist_repro.Run(path, {name: item for name, item in state.items() if name not in forget}, save_every=1)
    run.resume()
    for _ in range(loader.epoch, 3):
        for batch in run.steps(loader):
            if run.steps_done == stop:
                return None
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for batch in held_out:
                accelerator.gather_for_metrics(model.eval()(**batch)["loss"].reshape(1))
        model.train()
    return bits([net, optimizer]), net.draws


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), **eval(f"dict({''.join(sys.argv[3:])})"))
