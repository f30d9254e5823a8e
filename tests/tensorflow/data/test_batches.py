import json

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.tensorflow import Batches
from tests.harness.processes import python


def listed(batches):
    return [batch.numpy().tolist() for batch in batches]


def test_the_order_is_the_torch_loaders():
    dist_repro.init(1234)  # the vector of tests/torch/data/test_loader.py
    assert listed(Batches(np.arange(7), batch_size=4, shuffle=True)) == [[3, 1, 5, 4], [2, 6, 0]]


def test_each_sample_comes_once_and_each_batch_has_a_seed_of_its_own():
    def epochs(rank):
        data = Batches(
            {"x": np.arange(10)},
            batch_size=2,
            shuffle=True,
            map=lambda b, seed: (b["x"], seed),
            rank=rank,
            world_size=3,
        )
        assert len(data) == len(data.as_dataset()) == 2
        return [(x.numpy().tolist(), tuple(seed.numpy())) for _ in range(2) for x, seed in data]

    batches = [batch for rank in range(3) for batch in epochs(rank)]
    assert sorted(index for indices, _ in batches for index in indices) == sorted(2 * list(range(10)))
    assert len({seed for _, seed in batches}) == 12
    assert epochs(0) == batches[:4]


@pytest.mark.parametrize(
    ("arrays", "transform", "message"),
    [
        (
            lambda: np.ones(3),
            lambda x, seed: x + tf.random.normal([], dtype=tf.float64),
            "RandomStandardNormal.*stateless",
        ),
        (lambda: np.ones(3), lambda x, seed: tf.random.get_global_generator().normal([]), "RngReadAndSkip"),
        (lambda: (np.ones(3), np.ones(4)), None, "one row for every sample"),
        (lambda: tf.data.Dataset.range(3), None, "put it into `state` as it is"),
    ],
)
def test_bad_batches(arrays, transform, message):
    with pytest.raises(ReproError, match=message):
        Batches(arrays(), map=transform)


def test_a_random_keras_layer_in_map_is_refused():
    layer = keras.layers.Dropout(0.5)
    with pytest.raises(ReproError, match=r"or a tf.data.Dataset"):
        Batches(np.ones((3, 2), np.float32), map=lambda x, seed: layer(x, training=True))


def test_a_users_reshuffling_pipeline_goes_on_in_a_new_process(tmp_path):
    code = """
        import sys, tensorflow as tf, dist_repro
        dist_repro.init(4)
        iterator = iter(tf.data.Dataset.range(8).shuffle(8).repeat(3).map(lambda x: x, 2).prefetch(3))
        run = dist_repro.Run(sys.argv[1], {"data": iterator}, save_every=13)
        run.resume()
        print("read", [int(x) for x in run.steps(iterator)])
    """
    straight, resumed = (
        json.loads(python(code, tmp_path).finish().partition("read ")[2].splitlines()[0]) for _ in range(2)
    )
    assert straight[:8] != straight[8:16] != straight[16:]
    assert resumed == straight[13:]


def test_a_pipeline_that_cannot_be_saved_is_refused_at_the_start(tmp_path):
    dataset = tf.data.Dataset.range(3)
    with pytest.raises(ReproError, match="Put the dataset itself into `state`"):
        Run(tmp_path, {"data": iter(dataset.map(lambda x: tf.random.uniform([])))})
