"""A traced Keras step of about 20 ms, with and without `run.step()` around it, and in our `fit` and Keras's own."""

import statistics
import tempfile
import time
from functools import partial

import tensorflow as tf
from tensorflow import keras

import dist_repro
from benchmarks.timing import alternate, report
from dist_repro.tensorflow import fit


def measure(dropouts):
    dist_repro.init(0)
    blocks = []
    for index in range(24):
        blocks.append(keras.layers.Dense(128, "relu"))
        blocks += [keras.layers.Dropout(0.1)] * (index % (24 // dropouts) == 0)
    model = keras.Sequential([keras.Input((128,)), *blocks])
    optimizer = keras.optimizers.Adam()

    @tf.function
    def update(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - x))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    rows = 256
    for _ in range(8):  # find the batch size that takes 20 ms here
        plain = partial(update, tf.random.normal((rows, 128)))
        factor = 0.02 / statistics.median(alternate({"plain": plain}, rounds=100)["plain"])
        if 0.97 < factor < 1.03:
            break
        rows = max(1, round(rows * factor))
    traces = update.experimental_get_tracing_count()
    with tempfile.TemporaryDirectory() as path:
        state = {"model": model, "optimizer": optimizer}
        seconds = alternate({"plain": plain, "ours": dist_repro.Run(path, state).step()(plain)}, rounds=160, calls=4)
    report(f"in run.step() / plain, {dropouts} dropout layers", seconds["ours"], seconds["plain"])
    print(f"retraces: {update.experimental_get_tracing_count() - traces}")
    measure_fit(model, tf.random.normal((rows * 12, 128)).numpy(), rows, dropouts)


def note_time(times, batch, logs):
    times.append(time.perf_counter())


def measure_fit(model, x, rows, dropouts):
    """Each round is a short call. It counts the time from one step's beginning to the next one's."""
    model.compile(keras.optimizers.Adam(), "mse")
    seconds = {"stock": [], "ours": []}
    with tempfile.TemporaryDirectory() as path:
        run = dist_repro.Run(path, {"model": model, "optimizer": model.optimizer})
        for index in range(60):
            name, times = ("stock", "ours", "ours", "stock")[index % 4], []
            clock = keras.callbacks.LambdaCallback(on_batch_begin=partial(note_time, times))
            (model.fit if name == "stock" else partial(fit, run, model))(x, x, rows, callbacks=[clock], verbose=0)
            seconds[name].append(statistics.median(after - before for before, after in zip(times, times[1:])))
    report(f"a step of fit / model.fit, {dropouts} dropout layers", seconds["ours"], seconds["stock"])


if __name__ == "__main__":
    measure(8)
    measure(24)
