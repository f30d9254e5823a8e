"""Each checkpoint that a trainer writes resumes exactly, whichever hooks came before it and whichever were to come."""

import os
import time

import lightning.pytorch as pl
import pytest
import torch
import transformers

import dist_repro
from dist_repro import ReproError
from tests.integrations import hooked

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::ResourceWarning")


def wrong_resumes(job, folder, pattern, at_least, **options):
    """By checkpoint of the unbroken run, what a resume from it ends on instead of that run's result."""
    straight, _ = job(folder / "straight", **options)
    sources = sorted((folder / "straight").glob(pattern))
    assert len(sources) >= at_least, sources
    resumed = {source.name: job(folder / source.stem, source=source, **options)[0] for source in sources}
    differing = {
        name: {key: (straight[key], value) for key, value in one.items() if value != straight[key]}
        for name, one in resumed.items()
    }
    return {name: found for name, found in differing.items() if found}


def saver(path, name, **options):
    return pl.callbacks.ModelCheckpoint(path, name + "{step}", **{"save_top_k": -1, **options})


class SavesInHooks(pl.Callback):
    def __init__(self, path):
        self.path = path

    def save(self, trainer, hook):
        if not trainer.sanity_checking and trainer.current_epoch != 1:
            trainer.save_checkpoint(self.path / f"{hook}{trainer.global_step}.ckpt")

    def on_train_start(self, trainer, module):
        self.save(trainer, "start")

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, "epoch_start")

    def on_validation_epoch_end(self, trainer, module):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "epoch_end")

    def on_train_end(self, trainer, module):
        self.save(trainer, "end")


class StopsAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.should_stop = True


def every_batch(path):
    return [saver(path, "batch", every_n_train_steps=1)]


LIGHTNING = {
    "batches": (8, {"callbacks": every_batch, "val_check_interval": 2, "module": {"reads_batches": True}}),
    "epochs, steered by the training loss": (2, {"module": {"monitor": "loss_epoch"}, "enable_progress_bar": True}),
    "validations inside accumulations": (
        2,
        {
            "callbacks": lambda path: [saver(path, "", monitor="held_out")],
            "val_check_interval": 3,
            "accumulate_grad_batches": 2,
        },
    ),
    "the user's own saves": (
        5,
        {"callbacks": lambda path: [SavesInHooks(path)], "enable_checkpointing": False, "enable_progress_bar": True},
    ),
    "early stopping and the best model": (
        7,
        {
            "callbacks": lambda path: [
                pl.callbacks.EarlyStopping("held_out", min_delta=9, patience=2),
                saver(path, "best", monitor="held_out", save_top_k=1),
                *every_batch(path),
            ],
            "val_check_interval": 2,
            "max_epochs": 3,
        },
    ),
    "a stop by the user": (6, {"callbacks": lambda path: [StopsAt(6), *every_batch(path)]}),
    "a stream, to max_steps": (
        6,
        {
            "callbacks": every_batch,
            "data": (hooked.Stream(8), hooked.Rows(3)),
            "max_steps": 6,
            "module": {"monitor": "loss_epoch"},
        },
    ),
}


@pytest.mark.parametrize("name", LIGHTNING)
def test_lightning(tmp_path, name):
    at_least, options = LIGHTNING[name]
    assert wrong_resumes(hooked.lightning, tmp_path, "*.ckpt", at_least, **options) == {}


class CutsEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop |= state.global_step == 2


HUGGING_FACE = {
    "steps": (6, {"eval_on_start": True}),
    "epochs": (2, {"save_strategy": "epoch", "eval_strategy": "epoch", "logging_strategy": "epoch"}),
    "steps, evaluated by epochs": (6, {"eval_strategy": "epoch"}),
    "an epoch that is cut short": (5, {"callbacks": lambda: [CutsEpochs()]}),
    "early stopping": (
        3,
        {
            "callbacks": lambda: [transformers.EarlyStoppingCallback(2, 9.0)],
            "eval_steps": 1,
            "load_best_model_at_end": True,
        },
    ),
    "a stream, to max_steps": (5, {"data": (hooked.Stream(8), hooked.Rows(3)), "max_steps": 5}),
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face(tmp_path, name):
    at_least, options = HUGGING_FACE[name]
    assert wrong_resumes(hooked.hugging_face, tmp_path, "checkpoint-*", at_least, **options) == {}


@pytest.mark.only_in("peers")
def test_on_three_ranks_and_the_controls(three, tmp_path):
    def launch(ours):
        by_batch = {"callbacks": lambda path: [saver(path, "", every_n_train_steps=3)], "ours": ours}
        return [
            len(wrong_resumes(hooked.lightning, tmp_path / f"a{ours}", "*.ckpt", 2, **by_batch)),
            len(wrong_resumes(hooked.hugging_face, tmp_path / f"b{ours}", "checkpoint-[13]", 2, ours=ours)),
        ]

    # The stock trainers do not call the hook that opens the file.
    def control():
        with pytest.MonkeyPatch.context() as patch, open(os.devnull) as file:
            patch.setattr(hooked.Steering, "started", file, raising=False)
            return launch(False)

    assert three.run(launch, True) == [[0, 0]] * 3 and three.run(control) == [[2, 2]] * 3


def test_a_finished_run_stays_finished_until_its_limit_is_raised(tmp_path):
    def save(trainer):
        trainer.save_checkpoint(tmp_path / "end.ckpt")

    straight, _ = hooked.lightning(tmp_path / "a", max_steps=6, after=save)
    again, seen = hooked.lightning(tmp_path / "a", max_steps=6, source=tmp_path / "end.ckpt")
    assert again == straight and seen == {"taken": [], "evaluated": []}
    assert hooked.lightning(tmp_path / "a", max_steps=8, source=tmp_path / "end.ckpt")[1]["taken"] == [6, 7]

    def train(patience, source):
        options = {"callbacks": lambda: [transformers.EarlyStoppingCallback(patience, 9.0)], "eval_steps": 1}
        return hooked.hugging_face(tmp_path / "b", source=source, **options)[1]["taken"]

    assert [train(1, None), train(1, True), train(2, True)] == [[0, 1], [], [2]]


def test_a_time_limit_does_not_finish_a_run(tmp_path):
    class Deadline(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if time.monotonic() > deadline:
                control.should_training_stop = control.should_save = True

    deadline = 0
    assert hooked.hugging_face(tmp_path / "a", callbacks=lambda: [Deadline()])[1]["taken"] == [0]
    deadline = float("inf")
    resumed, _ = hooked.hugging_face(tmp_path / "a", callbacks=lambda: [Deadline()], source=True)
    assert resumed == hooked.hugging_face(tmp_path / "b")[0]

    hooked.lightning(tmp_path / "c", callbacks=lambda path: [StopsAt(2), *every_batch(path)])
    source = tmp_path / "c" / "batchstep=2.ckpt"
    resumed, _ = hooked.lightning(tmp_path / "c", callbacks=lambda path: [StopsAt(None)], source=source)
    assert resumed == hooked.lightning(tmp_path / "d")[0]


def test_a_save_inside_a_step_is_refused(tmp_path):
    def in_step(module, found):
        module.trainer.save_checkpoint(tmp_path / "inside.ckpt")
        return found["loss"]

    hooked.lightning(tmp_path / "a", module={"in_step": in_step}, max_epochs=1)
    with pytest.raises(ReproError, match="saved inside a step"):
        hooked.lightning(tmp_path / "b", source=tmp_path / "inside.ckpt")


def test_seeds_of_the_arguments_choose_the_order(tmp_path):
    def train(name, **options):
        return str(hooked.hugging_face(tmp_path / name, num_train_epochs=1, **options)[0]["bits"])

    assert train("a") == train("b", data_seed=7) == train("c", seed=7)
    assert len({train("a"), train("d", data_seed=1), train("e", seed=2)}) == 3
    assert train("f", data_seed=1, source=tmp_path / "d" / "checkpoint-1") == train("g", seed=5, data_seed=1)
    with pytest.raises(ReproError, match="data_seed was 1 and is 2"):
        train("h", data_seed=2, source=tmp_path / "d" / "checkpoint-1")


def built_unseeded(path, trainer, when):
    torch.seed()
    if when == "seeded":
        transformers.set_seed(3)
    model = hooked.Module() if trainer == "lightning" else hooked.Net()
    if when == "late":
        dist_repro.init(1)
    if trainer == "lightning":
        trainer = pl.Trainer(max_steps=0, logger=False, default_root_dir=path, callbacks=[hooked.ReproCallback()])
        trainer.fit(model, torch.utils.data.DataLoader(hooked.Rows(4)))
    else:
        hooked.reproducible(transformers.Trainer)(model, transformers.TrainingArguments(path, use_cpu=True))


@pytest.mark.parametrize("trainer", ["lightning", "hugging_face"])
def test_a_model_that_was_built_with_no_seed_is_refused(launch, tmp_path, trainer):
    never, late, seeded = (
        launch(1, built_unseeded, str(tmp_path), trainer, when)[0] for when in ("never", "late", "seeded")
    )
    assert "built before any seed was set" in never.error and "built before any seed was set" in late.error
    assert (seeded.status, seeded.error) == (0, "")
