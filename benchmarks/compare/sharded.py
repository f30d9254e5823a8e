"""The job under FSDP2, saved at epochs' ends. The stock trainers shard only on GPUs, so they are not here."""

import importlib

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import dist_repro
from benchmarks.compare import job
from benchmarks.compare.helpers import seed_all


def plain(path, workers, save_every):
    dist.init_process_group("gloo")
    seed_all(job.SEED)
    optimizer = job.optimizer_for(model := fully_shard(job.Net()))
    sampler = DistributedSampler(data := job.Digits())
    done = len(list(path.iterdir()))

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    if done:
        dcp.load(saved := state(), checkpoint_id=path / str(done))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for epoch in range(done, job.EPOCHS):
        sampler.set_epoch(epoch)
        seed_all(job.SEED + 100 * epoch + dist.get_rank())
        for batch in DataLoader(data, job.batch_size(), sampler=sampler):
            job.update(model, optimizer, batch)
        dcp.save(state(), checkpoint_id=path / str(epoch + 1))
    return model


def ours(path, workers, save_every, count=None):
    dist_repro.init(job.SEED)
    dist.init_process_group("gloo")
    with dist_repro.shared("setup"):
        model = fully_shard(job.Net())
    ranks, optimizer = count and dist_repro.torch.VirtualRanks(count, model), job.optimizer_for(model)
    size = job.GLOBAL_BATCH // (count or job.world_size())
    loader = dist_repro.torch.DataLoader(job.Digits(), size, shuffle=True, virtual_ranks=count)
    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": loader}, save_every=save_every)
    run.resume()
    for _ in range(loader.epoch, job.EPOCHS):
        for batch in run.steps(loader):
            optimizer.zero_grad()
            for part in ranks.each(batch) if ranks else [batch]:
                model(**part)["loss"].backward()
            optimizer.step()
    return model


def virtual(path, workers, save_every):
    return ours(path, workers, save_every, 3)


def ours_lightning(*arguments):
    return importlib.import_module("benchmarks.compare.contenders.ours_lightning").train(*arguments, shard=fully_shard)


def ours_hf_trainer(*arguments):
    return importlib.import_module("benchmarks.compare.contenders.ours_hf_trainer").train(*arguments, shard=fully_shard)


TRAINERS = {train.__name__: train for train in (plain, ours, virtual, ours_lightning, ours_hf_trainer)}
