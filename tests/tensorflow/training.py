"""A small Keras job that uses every source of randomness, and can be stopped at a chosen step."""

import hashlib
from contextlib import nullcontext

import numpy as np
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro.tensorflow import Batches, fit, private, variables

# Earlier releases run this job too, and have all their private names in one module.
private_keras = getattr(dist_repro.tensorflow, "private_keras", private)


class Stop(Exception):
    """Leaves the job with only its checkpoints to show for it. tests/cluster/launch resumes in new processes."""


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


def network():
    layers = keras.layers
    hidden = [layers.GaussianNoise(0.1), layers.Dense(67), layers.BatchNormalization(), layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(4)])


def noisy(batch, seed):
    x, y = batch
    return x + tf.random.stateless_normal(tf.shape(x), seed), y


def samples(size=14, batch_size=4):
    """A user's own pipeline for `network`."""
    rng = np.random.default_rng(0)
    data = tf.data.Dataset.from_tensor_slices((rng.normal(size=(size, 8)).astype("f"), rng.integers(4, size=size)))
    return data.shuffle(size).map(lambda x, y: (x + tf.random.normal([8]), y)).batch(batch_size).prefetch(2)


class Job:
    """Epochs of 5 steps, on any number of ranks."""

    def __init__(
        self,
        path,
        *,
        optimizer=lambda: keras.optimizers.Adam(0.01),
        strategy=None,
        net=network,
        save_every=None,
        **compiling,
    ):
        size = 19 * dist_repro.init(77).world_size
        with dist_repro.shared("setup"), strategy.scope() if strategy else nullcontext():
            self.arrays = np.random.randn(size, 8).astype(np.float32), np.random.randint(4, size=size)
            self.model = net()
            self.optimizer = optimizer()
            if compiling:
                loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
                self.model.compile(self.optimizer, loss, **compiling)
                self.optimizer = self.model.optimizer
            self.generator = tf.random.Generator.from_seed(0)
        self.data = Batches(self.arrays, batch_size=4, shuffle=True, map=noisy)
        state = {name: getattr(self, name) for name in ("model", "optimizer", "data", "generator")}
        self.run = dist_repro.Run(path, state, save_every=save_every)
        self.start = self.run.resume()

    def result(self):
        return digest(variables.read([*self.model.weights, *private_keras.optimizer_variables(self.optimizer)]))

    def update(self, x, y, wrap_tape=lambda tape: tape):
        x += self.generator.normal(tf.shape(x)) + tf.random.get_global_generator().uniform([])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, self.model(x, training=True)))
        trained = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(wrap_tape(tape).gradient(loss, trained), trained))

    def loop(self, update, stop=None):
        for _ in range(self.data.epoch, 3):
            for x, y in self.run.steps(self.data):
                if self.run.steps_done == stop:
                    return None
                update(x + tf.random.uniform([]), y)
        return self.result()

    def fit(self, stop=None, callbacks=(), epochs=3, **options):
        def at_step(batch, logs):
            if self.run.steps_done == stop:
                raise Stop

        stopper = keras.callbacks.LambdaCallback(on_batch_begin=at_step)
        try:
            history = fit(
                self.run,
                self.model,
                self.data,
                epochs=epochs,
                callbacks=[*callbacks, stopper],
                **{"verbose": 0, **options},
            )
        except Stop:
            return None
        return self.result(), history.history
