"""What Keras 3 loses when op determinism turns `jit_compile` off: `train_on_batch` without XLA, beside with it."""

from functools import partial

import numpy as np
from tensorflow import keras

from benchmarks.timing import alternate, report

layers = keras.layers
MODELS = {
    "dense": lambda: [keras.Input((256,)), *(layers.Dense(256, "gelu") for _ in range(8))],
    "convolutional": lambda: [keras.Input((32, 32, 3)), *(layers.Conv2D(32, 3, activation="relu") for _ in range(3))],
}


def step(name, *, xla):
    model = keras.Sequential(MODELS[name]())
    model.compile("adam", "mse", jit_compile=xla)
    x, y = (np.ones((64, *shape[1:]), np.float32) for shape in (model.input_shape, model.output_shape))
    model.train_on_batch(x, y)
    return partial(model.train_on_batch, x, y)


if __name__ == "__main__":
    for name in MODELS:
        seconds = alternate({"off": step(name, xla=False), "on": step(name, xla=True)}, rounds=40)
        report(f"{name} model, XLA off / on", seconds["off"], seconds["on"])
