"""`from_loader` after Accelerate or Fabric has wrapped the loader."""

import itertools

import pytest
import torch
from torch.utils import data

import dist_repro
from dist_repro.torch import DataLoader
from tests.integrations import jobs
from tests.torch.training import bits

ROWS = list(range(36))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def accelerator(**options):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True), accelerate.state.GradientState._reset_state()
    return accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options))


def fabric():
    from lightning.fabric import Fabric

    (made := Fabric(accelerator="cpu", devices=3)).launch()
    return made


def weighted():
    return data.DataLoader(ROWS, 4, sampler=data.WeightedRandomSampler([1] * 36, 36, replacement=False))


WRAPPED = {
    "shuffled": lambda: accelerator().prepare(data.DataLoader(ROWS, 4, True)),
    "seedable": lambda: accelerator(use_seedable_sampler=True).prepare(data.DataLoader(ROWS, 4, True)),
    "weighted": lambda: accelerator().prepare(weighted()),
    "split": lambda: accelerator(split_batches=True).prepare(data.DataLoader(ROWS, 12, True)),
    "dispatched": lambda: accelerator().prepare(data.DataLoader(Stream(), 4)),
    "a sharded stream": lambda: accelerator(dispatch_batches=False).prepare(data.DataLoader(Stream(), 4)),
    "a split stream": lambda: accelerator(dispatch_batches=False, split_batches=True).prepare(
        data.DataLoader(Stream(), 12)
    ),
    "Fabric": lambda: fabric().setup_dataloaders(data.DataLoader(ROWS, 4, True)),
    "Fabric, weighted": lambda: fabric().setup_dataloaders(weighted()),
    "Fabric, ours": lambda: fabric().setup_dataloaders(DataLoader(ROWS, 4, True)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_each_row_comes_once_in_batches_of_the_same_size(three, name):
    def launch():
        dist_repro.init(3)
        return [batch.tolist() for batch in DataLoader.from_loader(WRAPPED[name]())]

    batches = list(itertools.chain(*three.run(launch)))
    assert sorted(itertools.chain(*batches)) == ROWS and set(map(len, batches)) == {4}


def test_batches_still_go_to_the_device():
    from accelerate.data_loader import prepare_data_loader
    from lightning.fabric.wrappers import _FabricDataLoader

    dist_repro.init(3)
    stock, meta = data.DataLoader(ROWS, 4), torch.device("meta")
    for wrapped in (prepare_data_loader(stock, meta, 1, 0, put_on_device=True), _FabricDataLoader(stock, meta)):
        assert next(iter(DataLoader.from_loader(wrapped))).device == meta


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_a_job_resumes_from_its_own_checkpoint(three, tmp_path, library):
    def train(resume, ours):
        dist_repro.init(7)
        with dist_repro.shared("setup"):
            net = jobs.Net()
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        loader = data.DataLoader(jobs.Data(), 4, True, num_workers=int(resume))
        if library == "fabric":
            engine = fabric()
            (model, optimizer), loader = engine.setup(net, optimizer), engine.setup_dataloaders(loader)
        else:
            model, optimizer, loader = (engine := accelerator()).prepare(net, optimizer, loader)
        parts, batches = [net, optimizer], itertools.islice(enumerate(loader), 3 * resume, None)
        if ours:
            loader = DataLoader.from_loader(loader)
            parts.append(run := dist_repro.Run(None, {"model": model, "optimizer": optimizer, "loader": loader}))
        for part, saved in zip(parts, torch.load(tmp_path / "last.pt") if resume else ()):
            part.load_state_dict(saved)
        for index, batch in run.steps(enumerate(loader)) if ours else batches:
            optimizer.zero_grad()
            engine.backward(model(**batch)["loss"])
            optimizer.step()
            if index == 2 and torch.distributed.get_rank() == 0:
                torch.save([part.state_dict() for part in parts], tmp_path / "last.pt")
        return bits([list(net.parameters()), optimizer])

    for ours in (True, False):
        assert three.run(lambda ours: train(False, ours) == train(True, ours), ours) == [ours] * 3


def test_the_wrapper_of_fabric_is_refused_with_the_remedy(three):
    def launch():
        dist_repro.init(3)
        dist_repro.Run(None, {"loader": WRAPPED["Fabric, ours"]()})

    assert "from_loader(loader)" in three.refusal(launch)


def test_a_loop_over_the_wrapper_of_fabric_is_told_unless_its_loader_is_in_state():
    from lightning.fabric.wrappers import _FabricDataLoader

    dist_repro.init(3)
    ours = DataLoader(ROWS, 4)
    run = dist_repro.Run(None, {"loader": ours})
    assert len(list(run.steps(_FabricDataLoader(ours)))) == 9
    for inner in (data.DataLoader(ROWS, 4), DataLoader(ROWS, 4)):
        with pytest.warns(dist_repro.ReproWarning, match="Fabric's copy"):
            run.steps(_FabricDataLoader(inner))
