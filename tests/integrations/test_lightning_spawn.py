"""Ranks that Lightning starts itself get all the options of the script's `init`."""

import os
import sys

import torch
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed

import dist_repro
from tests.harness.processes import Process, script

JOB = """
    import sys
    from pathlib import Path
    import lightning.pytorch as pl, torch
    import dist_repro
    from dist_repro.integrations.lightning import ReproCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def setup(self, stage):
            self.rows = torch.utils.data.random_split(torch.arange(64.0).view(16, 4), [12, 4])[0]
        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.rows, 2)
        def training_step(self, batch):
            settings = dist_repro.environment()["deterministic"], torch.get_num_threads(), self.rows.indices
            Path(sys.argv[1], f"rank-{self.global_rank}").write_text(repr(settings))
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    if __name__ == "__main__":
        dist_repro.init(7, threads=2, per_rank=False)
        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, default_root_dir=sys.argv[1])
        trainer = pl.Trainer(
            accelerator="cpu", devices=3, strategy="ddp_spawn", max_epochs=1, callbacks=[ReproCallback()], **quiet
        )
        trainer.fit(Module())
"""


def test_spawned_ranks_keep_the_options_of_init(tmp_path):
    Process([sys.executable, script(tmp_path, JOB), tmp_path], {"OMP_NUM_THREADS": None}).finish()
    (settings,) = {(tmp_path / f"rank-{rank}").read_text() for rank in range(3)}
    assert settings.startswith("(True, 2, [")


def test_the_launchers_share_of_the_cores_does_not_replace_the_thread_count(monkeypatch):
    def launched_with():
        _set_num_threads_if_needed(num_processes=os.cpu_count())
        return torch.get_num_threads()

    monkeypatch.setenv("OMP_NUM_THREADS", "")  # so that what Lightning sets is undone
    monkeypatch.delenv("OMP_NUM_THREADS")
    dist_repro.init(7, threads=2)
    assert launched_with() == 2
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert launched_with() == 1
