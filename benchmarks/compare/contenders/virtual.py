"""dist_repro with 3 virtual ranks in the place of DDP."""

import dist_repro  # +
from benchmarks.compare import job


def train(path, workers, save_every):
    dist_repro.init(job.SEED)  # +
    model = job.Net()
    ranks = dist_repro.torch.VirtualRanks(3, model)  # +
    optimizer = job.optimizer_for(model)
    options = {"shuffle": True, "num_workers": workers, "virtual_ranks": ranks.count}
    loader = dist_repro.torch.DataLoader(job.Digits(), job.GLOBAL_BATCH // ranks.count, **options)
    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": loader}, save_every=save_every)  # +
    run.resume()  # +
    for _ in range(loader.epoch, job.EPOCHS):
        for batch in run.steps(loader):
            optimizer.zero_grad()
            for part in ranks.each(batch):  # +
                model(**part)["loss"].backward()
            optimizer.step()
    return model
