"""Users' own pipelines over 12 samples, in batches of 3. Each function takes a folder that `write_files` has filled."""

import random

import numpy as np
import tensorflow as tf
from tensorflow import keras

AUTOTUNE = tf.data.AUTOTUNE
Dataset = tf.data.Dataset


def write_files(folder):
    pixels = np.random.default_rng(0).integers(256, size=(12, 6, 6, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        (folder / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        (folder / "images" / str(index % 2) / f"{index}.png").write_bytes(tf.io.encode_png(image).numpy())
    for shard in range(3):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for image in pixels[shard::3]:
                writer.write(image.tobytes())


def decode(record):
    return tf.cast(tf.reshape(tf.io.decode_raw(record, tf.uint8), (6, 6, 3)), tf.float32) / 255


def augment(image):
    return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.3)


def names(folder):
    return Dataset.list_files(str(folder / "*.tfrecord"))


def read(files):
    return files.interleave(tf.data.TFRecordDataset, num_parallel_calls=AUTOTUNE)


def records(folder):
    return read(names(folder)).shuffle(5).map(decode, AUTOTUNE).batch(3).prefetch(AUTOTUNE)


def images(folder):
    return keras.utils.image_dataset_from_directory(folder / "images", image_size=(6, 6), batch_size=3)


def with_layers(folder):
    layers = keras.Sequential([keras.layers.RandomFlip(), keras.layers.RandomRotation(0.2)])
    return images(folder).map(lambda x, y: (layers(x, training=True), y), AUTOTUNE).prefetch(AUTOTUNE)


class Noisy(keras.utils.Sequence):
    def __init__(self, folder=None):
        super().__init__()
        self.order = np.arange(12)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[3 * index : 3 * index + 3]
        x = rows[:, None] + np.random.randn(3, 8) + random.random()
        return x.astype(np.float32), rows % 4

    def on_epoch_end(self):
        np.random.shuffle(self.order)


FINITE = {
    "records": records,
    "cached": lambda folder: read(names(folder)).map(decode).cache().shuffle(12).map(augment, AUTOTUNE).batch(3),
    "augmented before the cache": lambda folder: records(folder).map(augment).cache().shuffle(4),
    "images": images,
    "Keras layers": with_layers,
    "filtered": lambda folder: Dataset.range(24).shuffle(24).filter(lambda x: x % 2 == 0).batch(3),
    "PyDataset": Noisy,
}
ENDLESS = {
    "repeat last": lambda folder: records(folder).repeat(),
    "repeat first": lambda folder: read(names(folder).repeat()).shuffle(5).map(decode).batch(3).prefetch(2),
    "repeat after shuffle": lambda folder: Dataset.range(12).shuffle(12).repeat().batch(3).prefetch(2),
    "repeat in the middle": lambda folder: records(folder).repeat().unbatch().map(augment, AUTOTUNE).batch(3),
    "Keras layers, repeated": lambda folder: with_layers(folder).repeat(),
}
