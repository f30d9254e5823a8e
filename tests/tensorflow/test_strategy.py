"""MultiWorkerMirroredStrategy on 3 workers. Keras 3's own `fit` fails under it, so `fit` uses Keras 2."""

import pytest
import tensorflow as tf

import dist_repro
from tests.harness.pool import Pool
from tests.harness.processes import tf_workers
from tests.tensorflow.training import Job, digest, network


def start_strategy():
    rank = dist_repro.init(0).rank
    tf.distribute.experimental_set_strategy(tf.distribute.MultiWorkerMirroredStrategy())
    return rank


def workers(env=None):
    pool = Pool(lambda: tf_workers(3), 3, start_strategy, env)
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def three():
    yield from workers()


@pytest.fixture
def keras_2(request):
    if tf.__version__.startswith("2.15"):
        yield request.getfixturevalue("three")
    else:
        yield from workers({"TF_USE_LEGACY_KERAS": 1})


def test_masks_differ_by_step_and_rank_and_resume(three, tmp_path):
    def case():
        dist_repro.init(1)
        with dist_repro.shared("setup"):
            model = network()
        strategy = tf.distribute.get_strategy()
        sources = [
            lambda: model.layers[3](tf.ones((4, 67)), training=True),
            lambda: tf.random.normal([4]),
            lambda: tf.random.normal([4], seed=1),
        ]
        forward = tf.function(lambda: [strategy.run(source) for source in sources])
        run = dist_repro.Run(tmp_path, {"model": model}, save_every=2)
        run.resume()
        return [[digest([drawn]) for drawn in forward()] for _ in run.steps(3)]

    straight = three.run(case)
    assert len(set(tf.nest.flatten(straight))) == 27
    assert three.run(case) == [masks[2:] for masks in straight]


def test_a_custom_loop_resumes(three, tmp_path):
    def case():
        job = Job(tmp_path, save_every=8)
        strategy = tf.distribute.get_strategy()
        return job.start, job.loop(tf.function(lambda x, y: strategy.run(job.update, (x, y))))

    straight = three.run(case)
    assert three.run(case) == [(8, result) for _, result in straight]


def test_fit_resumes(keras_2, tmp_path):
    def case():
        job = Job(tmp_path, save_every=8, metrics=["accuracy"])
        return job.start, job.fit(validation_data=dist_repro.tensorflow.Batches(job.arrays, name="validation"))

    straight = keras_2.run(case)
    assert keras_2.run(case) == [(8, result) for _, result in straight]
