"""Lightning with dist_repro's callback, and 3 virtual ranks."""

import lightning.pytorch as pl
from torch.utils.data import DataLoader

import dist_repro  # +
from benchmarks.compare import job
from dist_repro.integrations.lightning import ReproCallback, VirtualRanksStrategy  # +


class Module(pl.LightningModule):
    def __init__(self, shard):
        super().__init__()
        self.net, self.shard = job.Net(), shard

    def configure_model(self):
        if self.shard:
            self.shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return job.optimizer_for(self)


def train(path, workers, save_every, shard=None):
    dist_repro.init(job.SEED, per_rank=False)  # +
    module, loader = Module(shard), DataLoader(job.Digits(), job.GLOBAL_BATCH // 3, shuffle=True, num_workers=workers)
    saver = pl.callbacks.ModelCheckpoint(path, save_last=True, every_n_train_steps=save_every)  # +
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=job.world_size(),
        max_epochs=job.EPOCHS,
        logger=False,
        strategy=VirtualRanksStrategy(3),  # +
        callbacks=[ReproCallback(), saver],  # +
    )
    trainer.fit(module, loader, ckpt_path="last")
    return module
