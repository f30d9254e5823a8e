"""The Hugging Face Trainer with dist_repro, and 3 virtual ranks."""

import transformers

import dist_repro  # +
from benchmarks.compare import job
from dist_repro.integrations.transformers import ReproTrainer  # +


def train(path, workers, save_every, shard=lambda model: model):
    dist_repro.init(job.SEED, per_rank=False)  # +
    args = transformers.TrainingArguments(
        str(path),
        use_cpu=True,
        ddp_backend="gloo" if job.world_size() > 1 else None,
        num_train_epochs=job.EPOCHS,
        learning_rate=job.LEARNING_RATE,
        optim="adamw_torch",
        per_device_train_batch_size=job.GLOBAL_BATCH // 3,
        dataloader_num_workers=workers,
        save_steps=save_every,  # +
    )
    trainer = ReproTrainer(shard(job.Net()), args, train_dataset=job.Digits(), virtual_ranks=3)  # +
    trainer.train(resume_from_checkpoint=True)
    return trainer.model
