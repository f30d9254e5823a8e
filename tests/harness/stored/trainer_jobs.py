"""The trainers' jobs of the stored runs. See runs.py."""

import torch

import dist_repro
from tests.harness.stored.runs import EPOCHS, SAVED, SEED, Stop
from tests.harness.stored.torch_jobs import Net, Rows, numbers, optimizer_of, trained


def lightning(path, *, stop=None, seed=SEED, exact=True):
    import lightning.pytorch as pl

    from dist_repro.integrations.lightning import ReproCallback

    class Module(pl.LightningModule):
        def training_step(self, batch):
            if self.global_step == stop:
                raise Stop
            return self.net(batch)

        def on_train_batch_end(self, outputs, batch, index):
            steps.append([self.current_epoch, index, numbers(self.net.weight)])

        def configure_optimizers(self):
            optimizer = optimizer_of(self)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class Saver(pl.callbacks.ModelCheckpoint):
        def state_dict(self):
            return {}  # it would hold absolute paths

    dist_repro.init(seed)
    module, steps, file = Module(), [], path / f"step={SAVED}.ckpt"
    module.net = Net()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=3,
        strategy="ddp",
        max_epochs=EPOCHS,
        callbacks=[Saver(path, "{step}", every_n_train_steps=SAVED, save_top_k=-1), ReproCallback(exact=exact)],
        **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
    )
    loader = torch.utils.data.DataLoader(Rows(29), batch_size=2, shuffle=True)
    trainer.fit(module, loader, ckpt_path=file if file.exists() else None)
    return {"steps": steps, "end": trained(module.net, *trainer.optimizers)}


def hugging_face(path, *, stop=None, seed=SEED, exact=True):
    import transformers

    from dist_repro.integrations.transformers import ReproTrainer

    class Model(Net):
        def forward(self, x):
            return {"loss": super().forward(x)}

    class Recorder(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == stop:
                raise Stop

        def on_step_end(self, args, state, control, **_):
            steps.append([state.global_step, numbers(net.weight)])

    dist_repro.init(seed)
    net, steps = Model(), []
    optimizer = optimizer_of(net)
    args = transformers.TrainingArguments(
        str(path),
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0,  # clipping would round
        save_steps=SAVED,
        disable_tqdm=True,
    )
    trainer = ReproTrainer(
        net,
        args,
        train_dataset=Rows(59),
        data_collator=lambda rows: {"x": torch.stack(rows)},
        optimizers=(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)),
        callbacks=[Recorder()],
        exact=exact,
    )
    trainer.train(resume_from_checkpoint=True)
    return {"steps": steps, "end": trained(net, optimizer)}
