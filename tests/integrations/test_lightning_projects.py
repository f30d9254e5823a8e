"""Lightning projects as they are found: the port is `init` and the callback."""

import importlib

import pytest
import torch
from torch.utils import data

import dist_repro
from tests.integrations import jobs
from tests.torch.sharded import whole
from tests.torch.training import bits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def loaders(pl, kind, workers):
    """An epoch has 6 batches on 3 ranks, and the short loader 4."""
    long, short = (
        data.DataLoader(data.Subset(jobs.Data(), range(size)), 4, shuffle=True, num_workers=workers)
        for size in (70, 48)
    )
    if kind == "split by hand":
        return data.DataLoader(data.Subset(jobs.Data(), torch.randperm(70)[:60].tolist()), 4)
    if kind == "split":
        return data.DataLoader(data.random_split(jobs.Data(), [60, 10])[0], 4)
    if kind in ("min_size", "max_size"):
        return pl.utilities.CombinedLoader([long, short], kind)
    return {"long": long, "short": short} if kind == "cycled" else long


def fit(path, kind, *, package="lightning.pytorch", ours=True, source=None, per_rank=True, sharded=None):
    from dist_repro.integrations.lightning import ReproCallback

    pl = importlib.import_module(package)

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loaders(pl, kind, workers=int(source is not None))

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.batches = jobs.Net(), []

        def training_step(self, batch):
            parts = batch if kind == "min_size" else list(batch.values()) if kind == "cycled" else [batch]
            self.batches += [bits(part["x"]) for part in parts]
            return self.net(*(torch.cat([part[name] for part in parts]) for name in ("x", "labels")))["loss"]

        def configure_model(self):
            if sharded:
                from torch.distributed.fsdp import fully_shard

                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    dist_repro.init(7, per_rank=per_rank) if ours else pl.seed_everything(7, workers=True)
    saver = pl.callbacks.ModelCheckpoint(path, "{step}", save_top_k=-1, every_n_train_steps=1)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [saver, *[ReproCallback()] * ours]
    if sharded:
        quiet.update(strategy=pl.strategies.ModelParallelStrategy(*sharded), accumulate_grad_batches=2)
    trainer = pl.Trainer(accelerator="cpu", devices=3, max_epochs=3, callbacks=callbacks, **quiet)
    trainer.fit(module := Module(), Data(), ckpt_path=source)
    assert len(set(module.batches)) == len(module.batches)
    return bits(whole({"weights": module.state_dict(), "moments": trainer.optimizers[0].state_dict()["state"]}))


def resumes_exactly(folder, kind, steps, **options):
    straight = fit(folder / "a", kind, **options)
    sources = {step: folder / "a" / f"step={step}.ckpt" for step in steps}
    return [fit(folder / str(step), kind, source=source, **options) == straight for step, source in sources.items()]


@pytest.mark.parametrize(
    ("package", "kind", "steps"),
    [
        ("pytorch_lightning", "one", [8]),
        ("lightning.pytorch", "cycled", [6, 8, 10, 11]),
        ("lightning.pytorch", "min_size", [4, 6]),
    ],
)
def test_a_data_module_with_stock_loaders_resumes(three, tmp_path, package, kind, steps):
    assert three.run(lambda: resumes_exactly(tmp_path, kind, steps, package=package)) == [[True] * len(steps)] * 3


@pytest.mark.only_in("peers")
def test_control_without_the_callback_differs(three, tmp_path):
    def launch():
        import os

        try:
            return resumes_exactly(tmp_path, "cycled", [8], ours=False)
        finally:
            del os.environ["PL_GLOBAL_SEED"], os.environ["PL_SEED_WORKERS"]

    assert three.run(launch) == [[False]] * 3


@pytest.mark.only_in("peers")
def test_what_is_refused_and_that_the_advice_works(three, tmp_path):
    assert "'max_size_cycle' or 'min_size'" in three.refusal(lambda: fit(tmp_path / "b", "max_size"))
    message = three.refusal(lambda: fit(tmp_path / "c", "split by hand"))
    assert "init(seed, per_rank=False)" in message and "Run(" not in message
    assert three.run(lambda: resumes_exactly(tmp_path, "split by hand", [7], per_rank=False)) == [[True]] * 3
    assert three.run(lambda: resumes_exactly(tmp_path / "d", "split", [7])) == [[True]] * 3


@pytest.mark.only_in("peers")
def test_fsdp2_through_the_model_parallel_strategy(three, tmp_path):
    def launch(ours):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("lightning.pytorch.seed_everything", lambda seed, workers: torch.manual_seed(seed))
            return resumes_exactly(tmp_path / str(ours), "one", [4], ours=ours, sharded=(3, 1))

    assert three.run(launch, True) == [[True]] * 3 and three.run(launch, False) == [[False]] * 3
    assert "tensor_parallel_size=1" in three.refusal(lambda: fit(tmp_path / "b", "one", sharded=(1, 3)))
