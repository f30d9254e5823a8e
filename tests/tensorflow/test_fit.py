import random
from contextlib import suppress
from pathlib import Path

import pytest
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.tensorflow import Batches, fit
from tests.harness import files
from tests.tensorflow.training import Job


class Mine(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events, self.rng, self.lock = [], random.Random(0), print

    def on_train_begin(self, logs=None):
        self.events = ["begin"]

    def on_epoch_begin(self, epoch, logs=None):
        self.events.append(f"epoch {epoch}")

    def on_train_batch_end(self, batch, logs=None):
        self.events.append((batch, float(logs["loss"]), random.random(), self.rng.random()))

    def on_epoch_end(self, epoch, logs=None):
        self.events.append(f"end {epoch}")


def train(path, stop=None, **options):
    job = Job(path, save_every=1, optimizer=lambda: keras.optimizers.Adam(0.05, use_ema=True), metrics=["accuracy"])
    stock = keras.callbacks
    callbacks = [
        mine := Mine(),
        stock.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        stock.ReduceLROnPlateau(patience=1, min_delta=10),
        stock.EarlyStopping("val_accuracy", patience=3, min_delta=10, restore_best_weights=True),
    ]
    validation = Batches(job.arrays, batch_size=32, name="validation")
    result = job.fit(stop, callbacks, epochs=9, validation_data=validation, **options)
    return job, result and (*result, mine.events)


def test_resumes_anywhere_equal_straight_with_all_callback_state(tmp_path):
    job, straight = train(tmp_path / "straight")
    assert job.run.steps_done == 20  # stopped early
    assert [event[0] for event in straight[2][2:7]] == [0, 1, 2, 3, 4]
    for stop in (2, 5, 9, 13):
        train(tmp_path / "stopped", stop)
        assert files.saved_steps(tmp_path / "stopped")[-1] == stop
    job, resumed = train(tmp_path / "stopped", verbose=1)
    assert (job.start, resumed) == (13, straight)

    job.run.save()
    job, again = train(tmp_path / "stopped")
    assert (job.run.steps_done, again[:2]) == (20, straight[:2])


def test_stock_fit_with_its_own_backup_differs(tmp_path):
    def stock(stops):
        for stop in stops:
            job = Job(tmp_path, metrics=[])
            crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _, stop=stop: 1 / (epoch != stop))
            with suppress(ZeroDivisionError):
                backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
                job.model.fit(job.data.as_dataset(), epochs=2, verbose=0, shuffle=False, callbacks=[backup, crash])
        return job.result()

    assert stock([None]) == stock([None]) != stock([1, None])


def test_a_callback_that_freezes_a_layer_and_retraces_and_a_csv_log(tmp_path):
    def launch(path, stop=None):
        job = Job(path, save_every=4, metrics=[])

        def freeze(epoch, logs):
            if epoch == 1:
                job.model.layers[1].trainable = False
                job.model.make_train_function(force=True)

        log = keras.callbacks.CSVLogger(f"{path}.csv")
        result = job.fit(stop, [keras.callbacks.LambdaCallback(on_epoch_begin=freeze), log], epochs=4)
        return result, job.data.epoch, Path(log.filename).read_text().split()

    straight = launch(tmp_path / "a")
    assert straight[1] == 4 and [row[0] for row in straight[2]] == list("e0123")
    launch(tmp_path / "b", 15)  # it goes on from step 12, in the epoch whose row it has just written
    assert launch(tmp_path / "b") == straight


def test_a_finished_fit_can_be_extended(tmp_path):
    straight = Job(tmp_path / "a", metrics=[]).fit()
    job = Job(tmp_path / "b", metrics=[])
    job.fit(epochs=1)
    job.run.save()
    assert Job(tmp_path / "b", metrics=[]).fit() == straight


def test_two_phases_in_one_script(tmp_path):
    def phases(path, stop=None):
        job, mine = Job(path, save_every=1, metrics=[]), Mine()
        return job.fit(stop, epochs=1) and (job.fit(stop, [mine], epochs=2), mine.events)

    phases(tmp_path / "b", 5)
    phases(tmp_path / "b", 7)
    assert phases(tmp_path / "b") == phases(tmp_path / "a")


def test_a_callback_that_stops_in_mid_epoch(tmp_path):
    job = Job(tmp_path, save_every=7, metrics=[])
    stopper = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: setattr(job.model, "stop_training", job.run.steps_done == 6)
    )
    assert len(job.fit(callbacks=[stopper])[1]["loss"]) == 2
    assert (job.run.steps_done, files.saved_steps(tmp_path)) == (7, [])


def test_a_callbacks_save_on_an_epochs_last_batch(tmp_path):
    job = Job(tmp_path, metrics=[])
    saver = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: job.run.steps_done == 4 and job.run.save(tag="a")
    )
    straight = job.fit(callbacks=[saver], epochs=2)
    resumed = Job(tmp_path, metrics=[])
    assert (resumed.start, resumed.fit(epochs=2)) == (5, straight)
    assert dist_repro.load(tmp_path, tag="a")["data"]["epoch"] == 1


def test_bad_calls(tmp_path):
    job = Job(tmp_path, metrics=[])
    for arguments, options, message in [
        ((job.run, job.model, map(abs, ())), {}, "is a map, which cannot be resumed"),
        ((job.run, job.model, job.data, job.arrays[1]), {}, "go only with arrays"),
        ((job.run, job.model, *job.arrays), {"validation_split": 0.999}, "leaves no rows"),
        ((job.run, job.model, *job.arrays), {"initial_epoch": 1}, "nothing to do"),
        ((job.run, job.model, (one for one in [job.arrays])), {"epochs": 2}, "can be read only once"),
        ((job.run, job.model, job.data), {"shuffle": True}, "does not take shuffle"),
        ((Run(tmp_path, {"data": job.data}), job.model, job.data), {}, "model is not in"),
    ]:
        with pytest.raises(ReproError, match=message):
            fit(*arguments, **options)
    with pytest.raises(ReproError, match="steps_per_execution=1"):
        Job(tmp_path, steps_per_execution=2).fit()
