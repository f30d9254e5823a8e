"""A checkpoint holds no `tf.function`, nor the Python values that one has kept from when it was traced."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.tensorflow import fit


def test_a_custom_loop_whose_trace_has_kept_an_old_value_stops(tmp_path):
    def launch(path, total, anew):
        dist_repro.init(1)
        rate, bias = 0.1, tf.Variable(0.0)

        def add():
            bias.assign_add(rate)

        update = tf.function(add)
        with Run(path, {"bias": bias}) as run:
            run.resume()
            for _ in run.steps(total):
                (tf.function(add) if anew else update)()
                rate *= 0.5
        return bias.numpy()

    for saved in (1, 2):
        launch(tmp_path / f"kept {saved}", saved, anew=False)
        with pytest.raises(ReproError, match="traced with other Python values"):
            launch(tmp_path / f"kept {saved}", 4, anew=False)
    launch(tmp_path / "anew", 1, anew=True)
    assert launch(tmp_path / "anew", 4, anew=True) == launch(tmp_path / "straight", 4, anew=True)


class Kept:
    """Ways to hold a traced function in a loop that halves `rate` after each epoch."""

    def __init__(self):
        self.bias, self.rate, self.function, self.cache = tf.Variable(0.0), 1.0, None, {}

    def traced(self):
        return tf.function(lambda: self.bias.assign_add(self.rate), autograph=False)

    def train(self, run):
        for _ in run.steps(range(2)):
            self.function()
        self.rate /= 2

    def replace(self):
        self.function = self.traced()

    def make_if_missing(self):
        if self.function is None:
            self.replace()

    # These keep a function

    def made_after_the_resume(self, run, epochs):
        function = self.traced()
        for _ in run.epochs(epochs):
            for _ in run.steps(range(2)):
                function()
            self.rate /= 2

    def made_on_first_use(self, run, epochs):
        for _ in run.epochs(epochs):
            for _ in run.steps(range(2)):
                self.function = self.function or self.traced()
                self.function()
            self.rate /= 2

    def made_by_a_method_if_missing(self, run, epochs):
        for _ in run.epochs(epochs):
            self.make_if_missing()
            self.train(run)

    def called_only_between_epochs(self, run, epochs):
        function, score = tf.function(lambda: self.bias * self.rate, autograph=False), 1.0
        for _ in run.epochs(epochs):
            for _ in run.steps(range(2)):
                self.bias.assign_add(score)
            score = float(function())
            self.rate /= 2

    def replaced_for_a_while(self, run, epochs):
        self.replace()
        for epoch in run.epochs(epochs):
            if epoch < 2:
                self.replace()
            self.train(run)

    def replaced_for_a_while_or_if_missing(self, run, epochs):
        for epoch in run.epochs(epochs):
            if epoch < 2 or self.function is None:
                self.function = self.traced()
            self.train(run)

    def taken_from_a_cache(self, run, epochs):
        for epoch in run.epochs(epochs):
            self.function = self.cache.setdefault(min(epoch, 1), self.traced())
            self.train(run)

    # These make it anew

    def made_in_each_epoch(self, run, epochs):
        for _ in run.epochs(epochs):
            function, other = self.traced(), tf.function(lambda _: self.bias * self.rate, autograph=False)
            for _ in run.steps(range(2)):
                function()
            other(0)
            self.rate /= 2
        function()

    def replaced_in_each_epoch(self, run, epochs):
        for _ in run.epochs(epochs):
            self.function = self.traced()
            self.train(run)

    def replaced_by_a_method(self, run, epochs):
        for _ in run.epochs(epochs):
            self.replace()
            self.train(run)

    def replaced_in_either_branch(self, run, epochs):
        for epoch in run.epochs(epochs):
            if epoch % 2:
                self.replace()
            else:
                self.function = self.traced()
            self.train(run)

    def held_by_a_module(self, run, epochs):
        module = tf.Module()
        for _ in run.epochs(epochs):
            module.function = self.traced()
            for _ in run.steps(range(2)):
                module.function()
            self.rate /= 2

    def made_after_each_epoch(self, run, epochs):
        for _ in run.epochs(epochs):
            for _ in run.steps(range(2)):
                self.bias.assign_add(1.0)
            function = self.traced()
            function()
            self.rate /= 2


def launch_kept(path, loop, epochs, *, in_state=True):
    dist_repro.init(1)
    kept = Kept()
    with Run(path, {"bias": kept.bias} if in_state else {}) as run:
        run.resume()
        loop(kept, run, epochs)
        return float(kept.bias.numpy())


@pytest.mark.only_in("tensorflow")
@pytest.mark.parametrize(
    ("loop", "in_state", "epochs"),
    [
        (Kept.made_after_the_resume, True, 1),
        (Kept.made_after_the_resume, False, 1),
        (Kept.made_on_first_use, True, 1),
        (Kept.made_by_a_method_if_missing, True, 1),
        (Kept.called_only_between_epochs, True, 1),
        (Kept.replaced_for_a_while, True, 2),
        (Kept.replaced_for_a_while_or_if_missing, True, 2),
        (Kept.taken_from_a_cache, True, 2),
    ],
)
def test_a_trace_that_outlives_its_epoch_stops_and_loses_nothing(tmp_path, monkeypatch, loop, in_state, epochs):
    launch_kept(tmp_path / "run", loop, epochs, in_state=in_state)
    saved = sorted(tmp_path.glob("run/checkpoints/*"))
    with pytest.raises(ReproError, match="traced with other Python values"):
        launch_kept(tmp_path / "run", loop, epochs + 1, in_state=in_state)
    assert sorted(tmp_path.glob("run/checkpoints/*")) == saved
    monkeypatch.setenv("DIST_REPRO_EXACT", "0")
    assert launch_kept(tmp_path / "run", loop, 4, in_state=in_state) != launch_kept(tmp_path / "straight", loop, 4)


@pytest.mark.parametrize(
    "loop",
    [
        Kept.made_in_each_epoch,
        Kept.replaced_in_each_epoch,
        Kept.replaced_by_a_method,
        Kept.replaced_in_either_branch,
        Kept.held_by_a_module,
        Kept.made_after_each_epoch,
    ],
)
def test_a_function_that_is_made_anew_may_have_new_values(tmp_path, loop):
    results = [launch_kept(tmp_path / "run", loop, epochs) for epochs in (1, 2, 3)]
    assert results[-1] == launch_kept(tmp_path / "straight", loop, 3)


def test_a_model_that_is_compiled_in_each_epoch_may_have_new_values(tmp_path):
    def launch(path, epochs):
        dist_repro.init(1)
        model, x = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), tf.ones([2, 1])
        optimizer = keras.optimizers.SGD(0.1)
        with Run(path, {"model": model, "optimizer": optimizer}) as run:
            run.resume()
            for epoch in run.epochs(epochs):
                model.compile(optimizer, "mse", loss_weights=[1 / (epoch + 2)])
                for _ in run.steps(range(2)):
                    model.train_on_batch(x, x)
        return [weights.tobytes() for weights in model.get_weights()]

    launch(tmp_path / "run", 1)
    assert launch(tmp_path / "run", 2) == launch(tmp_path / "straight", 2)


def test_a_function_of_the_saved_epoch_is_not_taken_for_a_new_one(tmp_path):
    def launch(path, stop=None):
        dist_repro.init(1)
        kept = Kept()
        run = Run(path, {"bias": kept.bias}, save_every=1, trace=False)
        run.resume()
        for _ in run.epochs(2):
            function = kept.traced()
            function()
            for _ in run.steps(range(4)):
                if run.steps_done == stop:
                    raise KeyboardInterrupt
                kept.rate /= 2
            function()
        run.close()

    with pytest.raises(KeyboardInterrupt):
        launch(tmp_path, stop=6)
    with pytest.raises(ReproError, match="traced with other Python values"):
        launch(tmp_path)


@tf.function(autograph=False)
def warming(bias):
    bias.assign_add(1.0)


@tf.function(autograph=False)
def tuning(bias):
    bias.assign(bias * 3.0)


def switched_to_a_global(run, bias, epochs):
    function = warming
    for epoch in run.epochs(epochs):
        if epoch == 1:
            function = tuning
        for _ in run.steps(range(2)):
            function(bias)


def kept_in_a_dict(run, bias, epochs):
    functions = {}
    for _ in run.epochs(epochs):
        for _ in run.steps(range(2)):
            if "train" not in functions:
                functions["train"] = tf.function(lambda one: one.assign_add(1.0), autograph=False)
            functions["train"](bias)


def switched_to_a_new_one(run, bias, epochs):
    function = warming
    for epoch in run.epochs(epochs):
        if epoch == 1:
            function = tf.function(lambda one: one.assign(one * 3.0), autograph=False)
        for _ in run.steps(range(2)):
            function(bias)


def added_once(run, bias, epochs):
    extra = None
    for epoch in run.epochs(epochs):
        if epoch == 1:
            extra = tf.function(lambda: bias.assign(bias * 3.0), autograph=False)
        for _ in run.steps(range(2)):
            warming(bias)
            if extra:
                extra()


def appended_once(run, bias, epochs):
    functions = [warming]
    for epoch in run.epochs(epochs):
        if epoch == 1:
            functions.append(tf.function(lambda one: one.assign(one * 3.0), autograph=False))
        for _ in run.steps(range(2)):
            for function in functions:
                function(bias)


class Late(keras.callbacks.Callback):
    def __init__(self, bias):
        super().__init__()
        self.bias, self.extra = bias, None

    def on_train_batch_end(self, batch, logs=None):
        if self.extra:
            self.extra()

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.extra = tf.function(lambda: self.bias.assign_add(1.0), autograph=False)


def added_by_a_callback(run, bias, epochs, model):
    model.compile("sgd", "mse", run_eagerly=True)
    fit(run, model, np.ones((2, 1)), np.ones((2, 1)), 1, epochs, callbacks=[Late(bias)], verbose=0)


def launch_switching(path, loop, epochs):
    dist_repro.init(1)
    bias, more = tf.Variable(0.0), {}
    if loop is added_by_a_callback:
        more["model"] = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    with Run(path, {"bias": bias, **more}) as run:
        run.resume()
        loop(run, bias, epochs, **more)
    return float(bias.numpy())


@pytest.mark.parametrize("loop", [switched_to_a_global, kept_in_a_dict])
def test_a_function_that_training_has_chosen_comes_back(tmp_path, loop):
    launch_switching(tmp_path / "run", loop, 2)
    assert launch_switching(tmp_path / "run", loop, 3) == launch_switching(tmp_path / "straight", loop, 3)


@pytest.mark.parametrize("loop", [switched_to_a_new_one, added_once, appended_once, added_by_a_callback])
def test_a_function_that_only_the_saved_run_has_made_stops_the_resume(tmp_path, loop):
    launch_switching(tmp_path, loop, 2)
    with pytest.raises(ReproError, match="a checkpoint holds no code"):
        launch_switching(tmp_path, loop, 3)
