"""Custom traced loops."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from tests.tensorflow.training import Job, digest, network


def nadam():
    return (keras.optimizers.legacy if tf.__version__.startswith("2.15") else keras.optimizers).Nadam()


OPTIMIZERS = [
    pytest.param(lambda: keras.optimizers.Adam(0.01), id="Adam"),
    pytest.param(lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 20), 0.9), id="schedule"),
    pytest.param(lambda: keras.mixed_precision.LossScaleOptimizer(nadam(), dynamic_growth_steps=3), id="scaled"),
    pytest.param(lambda: keras.optimizers.legacy.Adam(0.01), id="legacy", marks=pytest.mark.only_in("horovod")),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resume_equals_straight(tmp_path, optimizer):
    def train():
        job = Job(tmp_path, optimizer=optimizer, save_every=8)
        return job.start, job.loop(tf.function(job.update))

    _, straight = train()
    assert train() == (8, straight)


@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("xla", [False, True])
def test_convolutions_and_xla(tmp_path, device, xla):
    def net():
        layers = keras.layers
        return keras.Sequential(
            [
                keras.Input((8,)),
                layers.Reshape((4, 2, 1)),
                layers.Conv2D(8, 2),
                layers.Flatten(),
                layers.Dropout(0.3),
                layers.Dense(4),
            ]
        )

    def train():
        with tf.device(device):
            job = Job(tmp_path, net=net, save_every=8)
            return job.loop(tf.function(job.update, jit_compile=xla))

    assert train() == train()


def test_the_control_that_restores_only_weights_differs():
    def masks(model):
        return digest([model(tf.ones((4, 8)), training=True)])

    model = network()
    weights, first = model.get_weights(), masks(model)
    model.set_weights(weights)
    assert masks(model) != first


def test_a_tf_module_and_loose_values(tmp_path):
    class Net(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(tf.random.normal([4]))
            self.half = tf.Variable(tf.ones([2], tf.bfloat16), trainable=False)
            self.generator = tf.random.Generator.from_seed(0)

    def train():
        dist_repro.init(1)
        net, loose, values = Net(), tf.Variable(1.0), {"text": tf.constant(["a", "é"])}
        optimizer, metric = keras.optimizers.Adam(), keras.metrics.Mean()
        state = {"net": net, "loose": loose, "optimizer": optimizer, "metric": metric, "values": values}
        run = Run(tmp_path, state, save_every=3)
        start = run.resume()
        for _ in run.steps(5):
            optimizer.apply_gradients([(net.generator.normal([4]), net.weight), (tf.random.normal([]), loose)])
            net.half.assign(net.half * 1.5)
            metric.update_state(loose)
        return start, digest([net.weight, net.half.numpy(), loose, metric.result()]), values["text"].numpy().tolist()

    assert train()[1:] == (resumed := train())[1:]
    assert resumed[0] == 3


def test_a_block_that_has_thawed_gets_each_weight_back_in_its_place(tmp_path):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = keras.layers.BatchNormalization(), keras.layers.BatchNormalization()

        def call(self, x, training=None):
            return self.second(self.first(x, training=training) ** 2, training=training)

    def train():
        dist_repro.init(1)
        model = keras.Sequential([keras.Input((3,)), block := Block()])
        block.trainable = False
        run = Run(tmp_path, {"model": model}, save_every=3)
        start = run.resume()
        assert block.trainable == bool(model.trainable_weights) == bool(start)
        for step in run.steps(5):
            block.trainable = step >= 1
            model(tf.random.normal((4, 3)), training=True)
        return start, digest(model.get_weights())

    _, straight = train()
    assert train() == (3, straight)


def test_load_gives_what_set_weights_takes(tmp_path):
    model, other = network(), network()
    Run(tmp_path, {"model": model}).save()
    other.set_weights(dist_repro.load(tmp_path)["model"])
    assert digest(other.get_weights()) == digest(model.get_weights())
    with pytest.raises(ReproError, match="variable 2 is only in the checkpoint"):
        Run(tmp_path, {"model": keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])}).resume()


def test_a_random_layer_outside_state_comes_back_unless_it_is_out_of_reach(tmp_path):
    def train(path, hold):
        dist_repro.init(1)
        run, holder = Run(path, {}, save_every=2), hold(layer=keras.layers.Dropout(0.5, seed=1))
        start = run.resume()
        for _ in run.steps(3):
            mask = holder.layer(np.ones((9, 9)), training=True)
        return start, digest([mask])

    def hidden(layer):
        holder = threading.local()
        holder.layer = layer
        return holder

    _, straight = train(tmp_path / "a", SimpleNamespace)
    assert train(tmp_path / "a", SimpleNamespace) == (2, straight)
    with pytest.raises(ReproError, match="Add it to `state`"):
        train(tmp_path / "b", hidden)


def test_what_cannot_be_resumed_is_refused(tmp_path):
    with pytest.raises(ReproError, match=r"state\['model'\] is not built"):
        Run(tmp_path, {"model": keras.Sequential([keras.layers.Dense(1)])})
    optimizer = keras.optimizers.Adam()
    optimizer.build([tf.Variable(1.0)])
    with pytest.raises(ReproError, match="variables that are not in `state`"):
        Run(tmp_path, {"optimizer": optimizer})


STOCK = [
    n for n in dir(keras.optimizers) if hasattr(getattr(keras.optimizers, n), "update_step") and "Optimizer" not in n
]


@pytest.mark.parametrize("name", STOCK)
def test_every_stock_optimizer(tmp_path, name):
    optimizers = keras.optimizers

    def train():
        dist_repro.init(1)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        optimizer = getattr(optimizers, name)(learning_rate=0.01)
        run = Run(tmp_path, {"model": model, "optimizer": optimizer}, save_every=3)
        start = run.resume()
        for _ in run.steps(5):
            optimizer.apply_gradients([(tf.random.normal(w.shape), w) for w in model.trainable_variables])
        return start, digest(model.get_weights())

    if name == "Nadam" and tf.__version__.startswith("2.15"):
        with pytest.raises(ReproError, match=r"legacy\.Nadam"):
            train()
        optimizers = keras.optimizers.legacy
    _, straight = train()
    assert train() == (3, straight)
