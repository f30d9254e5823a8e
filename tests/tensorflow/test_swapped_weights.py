"""A Keras model's average, or its NaN, does not take the place of the weights that training goes on from."""

import numpy as np
import pytest
import tensorflow as tf

import dist_repro
from dist_repro import ReproWarning
from tests.harness import files


def launch(path, **options):
    dist_repro.init(1)
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(2)])
    run = dist_repro.Run(path, {"model": model}, **options)
    run.resume()
    return run, model


def shift(model, by):
    model.set_weights([weights + by for weights in model.get_weights()])


def test_swapped_weights_are_not_resumed_from(tmp_path):
    run, model = launch(tmp_path, save_every=2)
    for _ in run.steps(2):
        shift(model, 1)
    trained = [weights.tobytes() for weights in model.get_weights()]
    shift(model, 5)
    assert run.save(tag="average").name.startswith("extra-")
    assert [weights.tobytes() for weights in launch(tmp_path)[1].get_weights()] == trained


def test_the_last_finite_checkpoint_stays(tmp_path):
    run, model = launch(tmp_path, save_every=1, keep=1)
    for step in run.steps(4):
        shift(model, np.nan if step == 2 else 1)
    assert files.saved_steps(tmp_path) == [2, 4]
    with pytest.warns(ReproWarning, match=r"resume\(step=2\)"):
        launch(tmp_path)
