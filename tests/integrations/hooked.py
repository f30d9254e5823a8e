"""A job under each trainer in which every hook steers training, so that one that is skipped or repeated shows."""

import os
import signal
import time
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from torch import nn

import dist_repro
from dist_repro.integrations.lightning import ReproCallback, VirtualRanksStrategy
from dist_repro.integrations.transformers import reproducible
from tests.torch.sharded import whole
from tests.torch.training import bits


class Rows(torch.utils.data.Dataset):
    def __init__(self, size, noise=0.1):
        self.size, self.noise = size, noise

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": torch.arange(4.0).add(index).sin() + self.noise * torch.randn(4), "labels": index % 3}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size, noise=0.1):
        self.rows = Rows(size, noise)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 3))
        self.rng, self.level = np.random.default_rng(0), 0.0

    def forward(self, x, labels):
        logits = self.layers(x)
        if self.training:  # each rank has a level of its own
            logits = logits * (1 + self.level + self.rng.random() / 8)
            self.level = (self.level + logits.mean().item()) / 8
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Steering:
    """Each event leaves a mark on the learning rate, on the model and on this object."""

    def __init__(self):
        self.events, self.average = [], None

    def begin(self, net, optimizer):
        self.average = nn.Linear(2, 2)
        self.note("begin", net, optimizer)

    def note(self, event, net, optimizer):
        self.events.append(event)
        optimizer.param_groups[0]["lr"] *= 1 - len(event) / 200
        net.layers[1].p *= 0.99
        for mean in self.average.parameters():
            mean.data += len(self.events)

    def result(self, net, optimizer):
        state = whole({"weights": net.state_dict(), "moments": optimizer.state_dict()["state"]})
        average = self.average and bits(self.average)
        return {"bits": bits(state), "events": self.events, "p": net.layers[1].p, "average": average}


def terminate(step, at):
    """The last rank gets SIGTERM. The steps that follow are slow, so that the job is still running when all know."""
    if at is not None and step >= at:
        if step == at and dist_repro.current().rank == dist_repro.current().world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05)


def processes():
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def shard(net, mesh=None):
    from torch.distributed.fsdp import fully_shard

    fully_shard(net.layers[0], mesh=mesh)
    fully_shard(net, mesh=mesh)


# Lightning


class Module(pl.LightningModule):
    dist_repro_exempt = ("evaluated", "taken", "options")

    def __init__(self, **options):
        super().__init__()
        self.net, self.options, self.evaluated, self.taken = Net(), options, [], []
        self.accuracy, self.held_out_accuracy = (torchmetrics.Accuracy("multiclass", num_classes=3) for _ in "12")
        self.outputs, self.history = [], []

    def configure_model(self):
        if self.options.get("sharded"):
            shard(self.net, self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.taken.append(self.trainer.fit_loop.total_batch_idx)
        terminate(self.taken[-1], self.options.get("terminate_at") if self.taken[-2:-1] != self.taken[-1:] else None)
        found = self.net(**batch)
        loss = self.options.get("in_step", lambda module, found: found["loss"])(self, found)
        self.accuracy(found["logits"], batch["labels"])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if self.options.get("reads_batches"):
            self.net.layers[2].bias.data += (outputs["loss"] + batch["x"].sum()).item() / 100

    def validation_step(self, batch, index):
        self.evaluated.append(index)
        found = self.net(**batch)
        self.held_out_accuracy.update(found["logits"], batch["labels"])
        self.outputs.append(found["loss"])
        self.log_dict({"held_out": found["loss"], "held_out_accuracy": self.held_out_accuracy}, sync_dist=True)
        self.options.get("in_validation", id)(self)

    def on_validation_epoch_end(self):
        self.history.append(torch.stack(self.outputs).tolist())
        self.outputs.clear()

    def on_train_epoch_end(self):
        self.history.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        scheduler = {"scheduler": plateau, "monitor": self.options.get("monitor", "held_out")}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class LightningSteering(Steering, pl.Callback):
    def on_train_start(self, trainer, module):
        self.begin(module.net, trainer.optimizers[0])

    def on_train_epoch_start(self, trainer, module):
        self.started = open(os.devnull)  # noqa: SIM115 (no checkpoint holds it)
        self.note("epoch start", module.net, trainer.optimizers[0])

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.note("validation", module.net, trainer.optimizers[0])

    def on_train_epoch_end(self, trainer, module):
        self.started.close()
        self.note("epoch end", module.net, trainer.optimizers[0])

    def on_train_end(self, trainer, module):
        self.note("end", module.net, trainer.optimizers[0])


def lightning(path, *, source=None, ours=True, virtual=None, callbacks=(), module=(), data=None, after=id, **options):
    """`callbacks` is a function that makes them, and `module` has the options of `Module`."""
    if "RANK" in os.environ:  # or Lightning would start the other ranks itself
        os.environ.setdefault("LOCAL_RANK", os.environ["RANK"])
    dist_repro.init(7, per_rank=False)
    model, steering = Module(**dict(module)), LightningSteering()
    savers = callbacks(path) if callbacks else [pl.callbacks.ModelCheckpoint(path, "{step}", save_top_k=-1)]
    if virtual:
        options["strategy"] = VirtualRanksStrategy(virtual)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {
        "accelerator": "cpu",
        "devices": processes(),
        "max_epochs": 2,
        "gradient_clip_val": 0.5,
        **quiet,
        **options,
    }
    trainer = pl.Trainer(callbacks=[*[ReproCallback()] * ours, steering, *savers], default_root_dir=path, **options)
    train, held_out = data or (Rows(8 * (virtual or processes())), Rows(11))
    train = torch.utils.data.DataLoader(train, 2, shuffle=isinstance(train, Rows))
    with mock.patch.dict(os.environ):  # Lightning deletes WORLD_SIZE as it ends
        trainer.fit(model, train, torch.utils.data.DataLoader(held_out, 2), ckpt_path=source)
    after(trainer)
    best = [saver.best_model_score.item() for saver in trainer.checkpoint_callbacks if saver.monitor]
    found = {**steering.result(model.net, trainer.optimizers[0]), "history": model.history, "best": best}
    return {**found, "steps": trainer.global_step}, {"taken": model.taken, "evaluated": model.evaluated}


# Hugging Face


class TrainerSteering(Steering, transformers.TrainerCallback):
    dist_repro_exempt = ("taken", "terminate_at")

    def __init__(self, terminate_at):
        super().__init__()
        self.taken, self.terminate_at = [], terminate_at

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.begin(model, optimizer)

    def on_epoch_begin(self, args, state, control, model, optimizer, **_):
        self.started = open(os.devnull)  # noqa: SIM115 (no checkpoint holds it)
        self.note("epoch start", model, optimizer)

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.taken.append(state.global_step)
        terminate(state.global_step, self.terminate_at)

    def on_evaluate(self, args, state, control, model, optimizer, **_):
        self.note("evaluation", model, optimizer)

    def on_epoch_end(self, args, state, control, model, optimizer, **_):
        self.started.close()
        self.note("epoch end", model, optimizer)

    def on_save(self, *_, **__):
        self.events.append("save")


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def logs_of(trainer):
    timed = ("runtime", "per_second", "time")
    return [{k: v for k, v in log.items() if not k.endswith(timed)} for log in trainer.state.log_history]


def hugging_face(
    path,
    *,
    source=None,
    ours=True,
    virtual=None,
    callbacks=list,
    data=None,
    terminate_at=None,
    cls=None,
    sharded=False,
    **options,
):
    dist_repro.init(7, per_rank=False)
    net, steering = Net(), TrainerSteering(terminate_at)
    options = {
        "use_cpu": True,
        "ddp_backend": "gloo" if processes() > 1 else None,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"factor": 0.5, "patience": 0, "threshold": 0.5},
        "metric_for_best_model": "loss",
        "eval_strategy": "steps",
        "eval_steps": 2,
        "logging_steps": 2,
        "save_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        **({"optim": "adamw_torch"} if sharded else {}),
        **options,
    }
    args = transformers.TrainingArguments(str(path), **options)
    if sharded:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        shard(net)
    train, held_out = data or (Rows(10 * (virtual or processes())), Rows(11, noise=0))
    cls = cls or transformers.Trainer
    make = (lambda *given, **more: reproducible(cls)(*given, **more, virtual_ranks=virtual)) if ours else cls
    trainer = make(
        net,
        args,
        train_dataset=train,
        eval_dataset=held_out,
        compute_metrics=accuracy,
        callbacks=[steering, *callbacks()],
    )
    trainer.train(source if source in (None, True) else str(source))
    found = {**steering.result(net, trainer.optimizer), "history": logs_of(trainer), "best": trainer.state.best_metric}
    return {**found, "steps": trainer.state.global_step}, {"taken": steering.taken}
