"""An epoch of a user's TFRecord pipeline in `state`, and with empty steps, beside it under op determinism alone."""

import tempfile

import numpy as np
import tensorflow as tf

import dist_repro
from benchmarks.timing import alternate, report

FILES, IMAGES = 8, 4096


def pipeline(folder):
    def prepare(record):
        image = tf.image.resize(tf.image.random_crop(tf.io.decode_jpeg(record, 3), (96, 96, 3)), (64, 64))
        return tf.image.random_flip_left_right(image) / 255

    files = tf.data.Dataset.list_files(f"{folder}/*.tfrecord")
    records = files.interleave(tf.data.TFRecordDataset, 4, num_parallel_calls=tf.data.AUTOTUNE).shuffle(256)
    return records.map(prepare, tf.data.AUTOTUNE).batch(32).prefetch(tf.data.AUTOTUNE)


def drain(batches):
    for _ in batches:
        pass


def main(folder):
    dist_repro.init(0)
    jpeg = tf.io.encode_jpeg(np.random.randint(256, size=(128, 128, 3), dtype=np.uint8)).numpy()
    for file in range(FILES):
        with tf.io.TFRecordWriter(f"{folder}/{file}.tfrecord") as writer:
            for _ in range(IMAGES // FILES):
                writer.write(jpeg)
    plain, ours = pipeline(folder), pipeline(folder)
    run = dist_repro.Run(f"{folder}/run", {"data": ours})
    sides = {"plain": lambda: drain(plain), "in state": lambda: drain(ours), "in steps": lambda: drain(run.steps(ours))}
    seconds = alternate(sides, rounds=60)
    for name in ("in state", "in steps"):
        report(f"an epoch {name} / plain", seconds[name], seconds["plain"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
