"""`full_determinism`, `data_seed`, `save_steps` and `resume_from_checkpoint`."""

import transformers

from benchmarks.compare import job


def train(path, workers, save_every):
    args = transformers.TrainingArguments(
        str(path),
        use_cpu=True,
        ddp_backend="gloo" if job.world_size() > 1 else None,
        num_train_epochs=job.EPOCHS,
        learning_rate=job.LEARNING_RATE,
        per_device_train_batch_size=job.batch_size(),
        dataloader_num_workers=workers,
        seed=job.SEED,  # +
        data_seed=job.SEED,  # +
        full_determinism=True,  # +
        save_steps=save_every,  # +
    )
    trainer = transformers.Trainer(model_init=lambda: job.Net(), args=args, train_dataset=job.Digits())
    newest = transformers.trainer_utils.get_last_checkpoint(path)  # +
    trainer.train(resume_from_checkpoint=newest)
    return trainer.model
