"""`fit` on a user's own data, and on models that train in their own way."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.tensorflow import fit
from tests.harness.cli import diff, found
from tests.tensorflow.pipelines import Dataset, Noisy, with_layers
from tests.tensorflow.training import digest, network, samples

LOSS = keras.losses.SparseCategoricalCrossentropy


def train(path, make, *, resume_at=None, net=network, strategy=None, **options):
    dist_repro.init(5)
    with strategy.scope() if strategy else nullcontext():
        model = net()
        model.compile(keras.optimizers.Adam(0.01), LOSS(from_logits=True), metrics=["accuracy"])
    data = make()
    state = {"model": model, "optimizer": model.optimizer, "data": data}
    run = Run(path, state, save_every=None if resume_at else 1, keep=99)
    run.resume(step=resume_at)
    history = fit(run, model, data, **{"epochs": 3, "verbose": 0, **options})
    run.close()
    return run.steps_done, digest(model.get_weights()), history.history


def check(tmp_path, make, stops, **options):
    straight = train(tmp_path / "straight", make, **options)
    for step in stops:
        copy = shutil.copytree(tmp_path / "straight", tmp_path / str(step))
        assert train(copy, make, resume_at=step, **options) == straight
    return straight[0]


def convolution():
    layers = [keras.layers.Conv2D(2, 2), keras.layers.Flatten(), keras.layers.Dropout(0.2), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((6, 6, 3)), *layers])


@pytest.mark.parametrize(
    ("make", "options", "steps"),
    [
        pytest.param(samples, {"class_weight": {0: 2.0, 1: 1.0, 2: 0.5, 3: 1.0}}, 12, id="finite"),
        pytest.param(lambda: samples().filter(lambda x, y: True), {"verbose": 1}, 12, id="of unknown length"),
        pytest.param(lambda: samples().repeat(), {"steps_per_epoch": 3}, 9, id="repeated"),
        pytest.param(samples, {"steps_per_epoch": 3}, 9, id="finite, with steps_per_epoch"),
        pytest.param(Noisy, {}, 12, id="PyDataset"),
    ],
)
def test_resumes_in_mid_epoch_and_at_its_end(tmp_path, make, options, steps):
    assert check(tmp_path, make, (3, 4), **options) == steps  # an epoch has one of these lengths


def test_images_with_random_layers_and_validation(tmp_path, folder):
    held_out = Dataset.from_tensors((np.ones((2, 6, 6, 3), np.float32), [0, 1]))
    assert check(tmp_path, lambda: with_layers(folder), [6], net=convolution, validation_data=held_out) == 12


def test_it_trains_as_stock_fit_does(tmp_path):
    def net():
        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, kernel_initializer="ones")])

    def make():
        return Dataset.from_tensor_slices((np.linspace(0, 1, 96, dtype="f").reshape(12, 8), np.arange(12) % 4)).batch(3)

    options = {"class_weight": {0: 2.0, 1: 1.0, 2: 0.5, 3: 1.0}, "epochs": 2, "verbose": 0, "shuffle": False}
    model = net()
    model.compile(keras.optimizers.Adam(0.01), LOSS(from_logits=True), metrics=["accuracy"])
    history = model.fit(make(), **options).history
    assert train(tmp_path, make, net=net, **options) == (8, digest(model.get_weights()), history)


@pytest.mark.parametrize("distribute", ["by fit", "dataset", "function"])
def test_under_mirrored_strategy(tmp_path, mirrored, distribute):
    def make():
        if distribute == "function":
            return mirrored.distribute_datasets_from_function(lambda _: samples().repeat())
        data = samples(17, 6).repeat()
        return mirrored.experimental_distribute_dataset(data) if distribute == "dataset" else data

    assert check(tmp_path, make, [4], strategy=mirrored, steps_per_epoch=3) == 9


def test_the_trace_sees_the_batches(tmp_path):
    for name, shift in [("a", 0.0), ("b", 1.0)]:
        train(tmp_path / name, lambda shift=shift: samples().map(lambda x, y: (x + shift, y)), epochs=1)
    assert found(diff(tmp_path / "a", tmp_path / "b"))[:3] == (0, [0], "batch")


def test_what_fit_could_not_resume_is_refused(tmp_path):
    with pytest.raises(ReproError, match="Pass steps_per_epoch"):
        train(tmp_path / "a", lambda: samples().repeat())
    with pytest.raises(ReproError, match="in place of its iterator"):
        train(tmp_path / "b", lambda: iter(Dataset.range(3)))
    with pytest.raises(ReproError, match="BackupAndRestore would load its own weights"):
        train(tmp_path / "c", samples, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))])


class Pair(keras.Model):
    """Compiled as Keras's own example of a GAN is, which leaves it a default optimizer that it never uses."""

    def __init__(self):
        super().__init__()
        self.parts = [keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)]) for _ in range(2)]
        self.first, self.second = keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.2)
        super().compile()

    def train_step(self, batch):
        for part, optimizer in zip(self.parts, (self.first, self.second)):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.parts[1](self.parts[0](batch[0])) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, part.trainable_weights), part.trainable_weights))
        return {"loss": loss}


def test_a_gans_optimizers_come_back_without_being_in_state(tmp_path):
    def launch():
        dist_repro.init(5)
        model, data = Pair(), samples()
        run = Run(tmp_path, {"model": model, "data": data}, save_every=5)
        start = run.resume()
        fit(run, model, data, epochs=2, verbose=0)
        return start, digest(model.get_weights())

    _, straight = launch()
    assert launch() == (5, straight)
