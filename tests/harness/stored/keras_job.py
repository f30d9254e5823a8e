"""The Keras job of the stored runs. See runs.py."""

import numpy as np
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro.tensorflow import Batches, fit
from tests.harness.stored.runs import EPOCHS, SAVED, SEED, Stop

#: The two versions of Keras have other variables, so neither loads the other's run.
NAME = "keras_3" if hasattr(keras, "ops") else "keras_2"


def noisy(batch, seed):
    x, y = batch
    return x + tf.cast(tf.random.stateless_uniform(tf.shape(x), seed, 0, 4, tf.int32), x.dtype), y


def keras_fit(path, *, stop=None, seed=SEED, exact=True):
    """It computes in float32, where the momentum of 15 steps leaves few bits to spare."""
    dist_repro.init(seed)
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.5), dense])
    optimizer, steps = keras.optimizers.SGD(1.0, momentum=0.5), []

    def label(y, output):
        return y

    model.compile(optimizer, lambda y, output: y * output, metrics=[label])
    rows = np.arange(30, dtype=np.float32).reshape(10, 3) % 4, np.arange(10, dtype=np.float32).reshape(10, 1) % 3 - 1
    data = Batches(rows, batch_size=2, shuffle=True, map=noisy)
    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "data": data}, save_every=SAVED)
    run.resume(exact=exact)

    def begin(batch, logs):
        if run.steps_done == stop:
            raise Stop

    def end(batch, logs):
        totals = [variable.numpy().item() for variable in model.metrics[-1].variables]
        steps.append([data.epoch, batch, dense.kernel.numpy().ravel().tolist(), totals])

    recorder = keras.callbacks.LambdaCallback(on_batch_begin=begin, on_batch_end=end)
    history = fit(run, model, data, epochs=EPOCHS, callbacks=[recorder], verbose=0)
    run.close()
    return {"steps": steps, "end": {"kernel": dense.kernel.numpy().ravel().tolist(), "epochs": history.epoch}}
