"""`set_seed`, the seedable sampler, `save_state`, `load_state` and `skip_first_batches`."""

from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed  # +
from torch.utils.data import DataLoader

from benchmarks.compare import job


def train(path, workers, save_every):
    accelerator = Accelerator(
        cpu=True,
        project_config=ProjectConfiguration(str(path), automatic_checkpoint_naming=True),  # +
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=job.SEED),  # +
    )
    set_seed(job.SEED, device_specific=True, deterministic=True)  # +
    model, loader = job.Net(), DataLoader(job.Digits(), job.batch_size(), shuffle=True, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(model, job.optimizer_for(model), loader)
    if done := save_every * len(list(path.glob("checkpoints/*"))):  # +
        accelerator.load_state()  # +
        accelerator.project_configuration.iteration = done // save_every  # +
    for epoch in range(done // len(loader), job.EPOCHS):
        loader.set_epoch(epoch)  # +
        rest = accelerator.skip_first_batches(loader, done % len(loader)) if done % len(loader) else loader  # +
        for batch in rest:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            done += 1  # +
            if done % save_every == 0:  # +
                accelerator.save_state()  # +
    return model
