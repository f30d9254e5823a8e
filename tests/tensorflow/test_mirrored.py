"""Custom loops under MirroredStrategy, on 3 logical devices. test_fit_datasets.py has `fit`."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from tests.tensorflow.training import Job, digest, network, samples


def test_replicas_have_their_own_masks(tmp_path, mirrored):
    with mirrored.scope():
        model = network()
    forward = tf.function(lambda: mirrored.run(lambda: model.layers[3](tf.ones((4, 67)), training=True)))
    run = Run(tmp_path, {"model": model})
    masks = [digest([mask]) for _ in run.steps(2) for mask in mirrored.experimental_local_results(forward())]
    assert len(set(masks)) == 2 * mirrored.num_replicas_in_sync


def test_a_loop_over_a_distributed_dataset_resumes(tmp_path, mirrored):
    def launch():
        dist_repro.init(5)
        with mirrored.scope():
            model, optimizer, metric = network(), keras.optimizers.Adam(0.01), keras.metrics.Mean()
        data = mirrored.experimental_distribute_dataset(samples(24, 6))

        def update(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
            metric.update_state(loss)

        step = tf.function(lambda batch: mirrored.run(update, batch))
        run = Run(tmp_path, {"model": model, "optimizer": optimizer, "metric": metric, "data": data}, save_every=7)
        start = run.resume()
        for _ in range(data.epoch, 3):
            for batch in run.steps(data):
                step(batch)
        return start, digest([*model.get_weights(), metric.result()])

    _, straight = launch()
    assert launch() == (7, straight)


def test_fit_on_batches_resumes(tmp_path, mirrored):
    def launch():
        job = Job(tmp_path, strategy=mirrored, save_every=8, metrics=["accuracy"])
        held_out = dist_repro.tensorflow.Batches(job.arrays, batch_size=12, name="validation")
        return job.start, job.fit(validation_data=held_out)

    _, straight = launch()
    assert launch() == (8, straight)
    assert np.isfinite(straight[1]["loss"]).all()


def test_another_way_of_adding_stops_the_resume(tmp_path):
    def launch(ops):
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"], ops).scope():
            return Run(tmp_path, {"model": network()})

    launch(tf.distribute.ReductionToOneDevice()).save()
    with pytest.raises(ReproError, match=r"ReductionToOneDevice.*HierarchicalCopyAllReduce"):
        launch(tf.distribute.HierarchicalCopyAllReduce()).resume()


def test_a_distributed_iterator_is_refused_with_advice_that_works(tmp_path, mirrored):
    with pytest.raises(ReproError, match="Put the dataset itself into `state`"):
        Run(tmp_path, {"data": iter(mirrored.experimental_distribute_dataset(samples()))})


def test_a_tpu_strategy_is_refused(tmp_path, mirrored, monkeypatch):
    with mirrored.scope():
        weights = tf.Variable(0.0)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", type(mirrored))  # a real one needs a TPU
    with pytest.raises(ReproError, match="TPUStrategy"):
        Run(tmp_path, {"weights": weights})


@pytest.mark.parametrize("exempt", [(), ("hidden",)])
def test_each_replicas_value_comes_back(tmp_path, mirrored, exempt):
    def launch():
        dist_repro.init(5)
        hidden = mirrored.run(lambda: tf.distribute.get_replica_context().replica_id_in_sync_group + 1)
        run = Run(tmp_path, {}, save_every=4, trace=False, exempt=exempt)
        run.resume()
        for _ in run.steps(6):
            hidden = mirrored.run(lambda old: old * 2, (hidden,))
        return list(map(int, mirrored.experimental_local_results(hidden)))

    assert launch() == [64, 128, 192]
    assert launch() == ([4, 8, 12] if exempt else [64, 128, 192])


def test_another_precision_stops_the_resume(tmp_path):
    def launch(policy):
        keras.mixed_precision.set_global_policy(policy)
        run = Run(tmp_path, {"model": network()}, save_every=1, trace=False)
        run.resume()
        list(run.steps(run.steps_done + 2))

    launch("float32")
    try:
        with pytest.raises(ReproError, match="policy: float32 -> mixed_bfloat16"):
            launch("mixed_bfloat16")
    finally:
        keras.mixed_precision.set_global_policy("float32")
