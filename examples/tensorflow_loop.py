"""A traced TensorFlow loop on the digits, with Keras 2 or 3.

python examples/tensorflow_loop.py runs/tensorflow
"""

import hashlib
import sys

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from tensorflow import keras

import dist_repro
from dist_repro.tensorflow import Batches


def split_digits():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    held_out, train = np.split(np.random.permutation(len(labels)), [360])
    return (images[train], labels[train]), (images[held_out], labels[held_out])


def add_noise(batch, seed):
    x, y = batch
    return x + 0.05 * tf.random.stateless_normal(tf.shape(x), seed), y


def build_model():
    layers = keras.layers
    hidden = [layers.Dense(128), layers.BatchNormalization(momentum=0.8), layers.ReLU(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, activation="softmax")])


def report(model, held_out):
    x, y = held_out
    print(f"held-out accuracy: {np.mean(np.argmax(model(x), 1) == y):.4f}")
    print(f"weights sha256: {hashlib.sha256(b''.join(w.tobytes() for w in model.get_weights())).hexdigest()}")


def main(path):
    dist_repro.init(1234)
    with dist_repro.shared("setup"):
        train, held_out = split_digits()
        model = build_model()
    optimizer = keras.optimizers.Adam(5e-3)
    data = Batches(train, batch_size=32, shuffle=True, map=add_noise)

    @tf.function
    def update(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, model(x, training=True)))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "data": data}, save_every=50)
    if run.resume():
        print(f"resumed at step {run.steps_done}")
    for _ in run.epochs(4):
        for x, y in run.steps(data):
            update(x, y)
    run.save()
    report(model, held_out)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
