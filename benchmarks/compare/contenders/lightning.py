"""`seed_everything`, `deterministic=True` and `ModelCheckpoint`, with the stateful loader that its warning asks for."""

import lightning.pytorch as pl
from torchdata.stateful_dataloader import StatefulDataLoader  # +

from benchmarks.compare import job
from benchmarks.compare.helpers import StatefulDigits  # +


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = job.Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return job.optimizer_for(self)


def train(path, workers, save_every):
    pl.seed_everything(job.SEED, workers=True)  # +
    module, loader = Module(), StatefulDataLoader(StatefulDigits(), job.batch_size(), shuffle=True, num_workers=workers)
    # Its own schedule for an epoch's end: from a save by steps there, the stateful loader loses the next epoch.
    steps = None if save_every == job.STEPS_PER_EPOCH else save_every
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=job.world_size(),
        max_epochs=job.EPOCHS,
        logger=False,
        deterministic=True,  # +
        callbacks=[pl.callbacks.ModelCheckpoint(path, save_last=True, every_n_train_steps=steps)],  # +
    )
    trainer.fit(module, loader, ckpt_path="last", weights_only=False)
    return module
