"""TFRecord files in a tf.data pipeline, with Keras's `fit` and Horovod's usual callbacks.

RANKS=3 launch/horovodrun.sh examples/horovod_records.py runs/horovod-records
"""

import sys
import tempfile

import horovod.tensorflow.keras as hvd
import tensorflow as tf
from tensorflow import keras
from tensorflow_loop import build_model, report, split_digits

import dist_repro
from dist_repro.tensorflow import fit

FILES = 12
FEATURES = {"image": tf.io.FixedLenFeature([64], tf.float32), "label": tf.io.FixedLenFeature([], tf.int64)}


def write_records(folder, images, labels):
    for file in range(FILES):
        with tf.io.TFRecordWriter(f"{folder}/{file:02}.tfrecord") as writer:
            for image, label in zip(images[file::FILES], labels[file::FILES]):
                example = tf.train.Example()
                example.features.feature["image"].float_list.value.extend(image)
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())


def parse_and_augment(record):
    example = tf.io.parse_single_example(record, FEATURES)
    return example["image"] + tf.random.normal([64], stddev=0.05), example["label"]


def read_records(folder):
    files = tf.data.Dataset.list_files(f"{folder}/*.tfrecord", shuffle=False).shard(hvd.size(), hvd.rank())
    records = files.shuffle(FILES).interleave(tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE)
    return records.shuffle(200).map(parse_and_augment).batch(16).prefetch(tf.data.AUTOTUNE).repeat()


def train(path, folder):
    dist_repro.init(1234)
    hvd.init()
    with dist_repro.shared("split"):
        (images, labels), held_out = split_digits()
    write_records(folder, images, labels)
    data, model = read_records(folder), build_model()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(5e-3)), "sparse_categorical_crossentropy")
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(5e-3, warmup_epochs=2),
    ]

    run = dist_repro.Run(path, {"model": model, "optimizer": model.optimizer, "data": data}, save_every=35)
    if run.resume() and hvd.rank() == 0:
        print(f"resumed at step {run.steps_done}")
    steps = len(labels) // (16 * hvd.size())
    fit(run, model, data, epochs=4, steps_per_epoch=steps, callbacks=callbacks, verbose=2 if hvd.rank() == 0 else 0)
    run.save()
    if hvd.rank() == 0:
        report(model, held_out)


def main(path):
    with tempfile.TemporaryDirectory() as folder:  # a real job has its files already
        train(path, folder)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
