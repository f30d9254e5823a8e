"""Scripts as people write them, with little in `state`. Each is resumed from the middle of its own unbroken run."""

import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.tensorflow import fit
from tests.tensorflow.training import digest

X, Y = np.sin(np.arange(48.0)).reshape(12, 4), np.cos(np.arange(12.0))[:, None]
Dataset, Lambda = tf.data.Dataset, keras.callbacks.LambdaCallback


def small(**compiling):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "tanh"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", **compiling)
    return model


def check(tmp_path, script, *stops, make=small):
    """Return the unbroken run's steps and result."""

    def launch(path, step=None):
        dist_repro.init(1)
        model = make()
        run = Run(path, {"model": model}, save_every=None if step else 1, keep=99)
        assert run.resume() == (step or 0)
        result = script(run, model)
        steps = run.steps_done
        if not step:
            run.close()
        return steps, result, digest(model.get_weights())

    straight = launch(tmp_path / "straight")
    for step in stops:
        # Without the trace, no repeated step can stand in for our own comparison.
        copy = shutil.copytree(tmp_path / "straight", tmp_path / str(step), ignore=shutil.ignore_patterns("trace"))
        for later in (one for one in copy.glob("checkpoints/*") if int(one.name.partition("step-")[2][:12]) > step):
            shutil.rmtree(later)
        assert launch(copy, step) == straight, step
    return straight[:2]


def test_arrays_train_as_in_stock_fit(tmp_path):
    options = {"sample_weight": np.arange(12.0), "validation_split": 0.25, "shuffle": False}
    options |= {"initial_epoch": 1, "verbose": 0}
    stock, model = small(), small()
    model.set_weights(stock.get_weights())
    history = fit(Run(tmp_path, {"model": model}), model, X, Y.tolist(), 3, 3, **options)
    assert (history.history, history.epoch) == (stock.fit(X, Y, 3, 3, **options).history, [1, 2])
    assert digest(model.get_weights()) == digest(stock.get_weights())


class Anchor(keras.callbacks.Callback):
    """Pulls the weights back to those that the model had when this was made."""

    def __init__(self, model):
        super().__init__()
        self.start = model.get_weights()

    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([(now + then) / 2 for now, then in zip(self.model.get_weights(), self.start)])


def test_fine_tuning_with_a_new_optimizer(tmp_path):
    def script(run, model):
        model.layers[0].trainable = False
        model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
        stop = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1)
        log = keras.callbacks.CSVLogger(f"{run.path}/log.csv", append=True)
        first = fit(run, model, X, Y, 6, 9, callbacks=[stop, log], verbose=0)
        reached, noise = model.evaluate(X, Y, verbose=0), np.random.randn(12, 4)
        anchor = Anchor(model)
        model.layers[0].trainable = True
        model.compile(keras.optimizers.SGD(0.02, momentum=0.9), "mse")
        model.optimizer.learning_rate = model.optimizer.learning_rate * 0.5
        second = fit(run, model, X + noise, Y, 6, 4, initial_epoch=2, callbacks=[anchor, log], verbose=0)
        rows = (run.path / "log.csv").read_text().split()
        return first.history, second.history, second.epoch, stop.stopped_epoch, reached, rows

    steps, result = check(tmp_path, script, 1, 4, 7)
    assert (steps, result[2], [row[0] for row in result[-1]]) == (8, [2, 3], list("e0123"))


def test_all_that_callbacks_and_the_model_hold(tmp_path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.head = keras.layers.Dense(2, "tanh"), keras.layers.Dense(1)
            self.scale, self.seen, self.mean = 1.0, {"sizes": []}, tf.Variable(0.0, trainable=False)

        def call(self, x):
            return self.head(self.body(x)) * self.scale

        def train_step(self, batch):
            self.mean.assign(0.5 * self.mean + tf.reduce_sum(self.head.kernel))
            self.seen["sizes"].append(len(batch[0]))
            return super().train_step(batch)

    class Average(keras.callbacks.CSVLogger):
        def on_train_begin(self, logs=None):
            super().on_train_begin(logs)
            self.mean = [tf.Variable(one) for one in self.model.get_weights()]
            self.twin, self.draws = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), []
            self.generator = tf.random.Generator.from_seed(1)

        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)
            for mean, weights in zip(self.mean, self.model.get_weights()):
                mean.assign(0.5 * (mean + weights))
            self.twin.set_weights([one + logs["loss"] for one in self.twin.get_weights()])
            self.draws.append(self.generator.normal([]))
            self.model.scale *= 0.9
            self.model.body.trainable = epoch != 0

    def make():
        model = Net()
        model(X)
        model.compile(keras.optimizers.legacy.SGD() if is_keras2() else keras.optimizers.SGD(), "mse", run_eagerly=True)
        return model

    def script(run, model):
        losses, count = [], 0

        def note(batch, logs):
            nonlocal count
            count += 1
            losses.append(float(logs["loss"]))

        average = Average(f"{run.path}/log.csv")
        saver = Lambda(on_epoch_end=lambda epoch, logs: epoch == 1 and run.save(tag="second"))
        history = fit(run, model, X, Y, 6, 3, callbacks=[saver, average, Lambda(on_batch_end=note)], verbose=0)
        held = digest([*average.mean, *average.twin.get_weights(), *average.draws, model.mean])
        return losses, count, held, list(model.seen["sizes"]), history.history, (run.path / "log.csv").read_text()

    assert check(tmp_path, script, 3, 5, 6, make=make)[1][1] == 6


def is_keras2():
    return not hasattr(keras, "ops")


def test_a_save_before_other_callbacks_have_seen_the_epoch_end(tmp_path):
    def launch(*, stop):
        dist_repro.init(1)
        model = small(run_eagerly=True)
        run = Run(tmp_path, {"model": model})
        start = run.resume()
        saver = Lambda(on_epoch_end=lambda epoch, logs: epoch == 1 and run.save())
        early = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=stop)
        return start, fit(run, model, X, Y, 6, 5, callbacks=[saver, early], verbose=0).history

    _, straight = launch(stop=1)
    assert launch(stop=1) == (4, straight) and len(straight["loss"]) == 2


def test_a_value_that_a_trace_has_kept_stays_kept(tmp_path):
    class Scaled(keras.layers.Layer):
        factor = 1.0

        def build(self, shape):
            self.factor = 2.0

        def call(self, x):
            return x * self.factor

    def make():
        model = keras.Sequential([keras.Input((4,)), Scaled(), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.05), "mse")
        return model

    def script(run, model):
        change = Lambda(on_epoch_end=lambda epoch, logs: setattr(model.layers[0], "factor", 3.0 + epoch))
        history = fit(run, model, X, Y, 6, 2, callbacks=[change], validation_data=(X, Y), verbose=0)
        return history.history, model.layers[0].factor

    assert check(tmp_path, script, 3, make=make)[1][1] == 4.0


class Counting(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.fetched, self.order = 0, np.arange(12)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.fetched += 1
        rows = self.order[6 * index : 6 * index + 5]
        return (X[rows] + self.fetched / 9 + random.random()).astype("f"), Y[rows].astype("f")

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def endless():
    rng = np.random.default_rng(0)
    while True:
        rows = np.random.permutation(12)[:5]
        yield (X[rows] + rng.random()).astype("f"), Y[rows].astype("f")


def shuffled():
    return Dataset.from_tensor_slices((X.astype("f"), Y.astype("f"))).shuffle(12, seed=3).batch(4)


def images():
    flow = tf.keras.preprocessing.image.ImageDataGenerator(horizontal_flip=True).flow
    return flow(X.reshape(12, 2, 2, 1), Y, batch_size=6, seed=3)


@pytest.mark.parametrize("data", [Counting, endless, shuffled, images])
def test_random_data_that_is_made_after_the_resume(tmp_path, data):
    def make():
        shape = (2, 2, 1) if data is images else (4,)
        model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.05), "mse", run_eagerly=data is not Counting)
        return model

    def script(run, model):
        training, options = data(), {"steps_per_epoch": 2, "validation_steps": 1, "verbose": 0}
        return fit(run, model, training, epochs=3, validation_data=data(), **options).history

    steps, history = check(tmp_path, script, 3, make=make)
    assert steps == 6 and len(history["val_loss"]) == 3


def test_a_call_in_each_round_of_a_loop(tmp_path):
    def script(run, model):
        total = 0.0
        for _ in run.epochs(3):
            noisy = X + np.random.randn(12, 4)
            total += fit(run, model, noisy, Y, 6, verbose=0).history["loss"][0]
            model.optimizer.learning_rate = model.optimizer.learning_rate * 0.5
        return total

    assert check(tmp_path, script, 3, 6, make=lambda: small(run_eagerly=True))[0] == 6


def test_other_data_or_a_lost_call_stops_the_resume(tmp_path):
    def launch(x, totals):
        dist_repro.init(1)
        model = small(run_eagerly=True)
        run = Run(tmp_path, {"model": model}, save_every=3)
        run.resume()
        for total in totals:
            fit(run, model, x, Y, 6, total, verbose=0)

    launch(X, [1, 1])
    with pytest.raises(ReproError, match="The data of fit"):
        launch(X + 1, [1, 1])
    with pytest.raises(ReproError, match="has not come back to that call"):
        launch(X, [2, 1])


def test_a_custom_loop_with_nothing_but_its_model_in_state(tmp_path):
    def script(run, model):
        critic = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
        ours, theirs = keras.optimizers.SGD(0.1, momentum=0.5), keras.optimizers.SGD(0.1, momentum=0.5)
        average, mean, noise = tf.Variable(0.0), keras.metrics.Mean(), tf.random.Generator.from_seed(2)
        weights = model.trainable_variables

        @tf.function
        def update(x):
            with tf.GradientTape(persistent=True) as tape:
                loss = tf.reduce_mean(critic(model(x + noise.normal([]))) ** 2)
            ours.apply_gradients(zip(tape.gradient(loss, weights), weights))
            theirs.apply_gradients(zip(tape.gradient(loss, critic.weights), critic.weights))
            average.assign(0.9 * average + loss)
            mean.update_state(loss)

        for _ in run.steps(4):
            update(tf.constant(X, tf.float32))
            theirs.learning_rate = theirs.learning_rate * 0.9
        return digest([*critic.get_weights(), average, mean.result(), theirs.iterations])

    check(tmp_path, script, 2)


def test_a_variable_that_nothing_leads_to_stops_the_first_launch(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.math, "calls", tf.Variable(0, name="calls"), raising=False)  # as a library may keep one
    count = tf.function(lambda: tf.math.calls.assign_add(1), autograph=False)

    def launch(path, **more):
        with Run(path, {"bias": tf.Variable(0.0), **more}) as run:
            for _ in run.steps(3):
                count()
        return run.steps_done

    with pytest.raises(ReproError, match=r"changes the tf\.Variable calls"):
        launch(tmp_path / "loose")
    assert launch(tmp_path / "held", calls=tf.math.calls) == 3


def test_a_script_that_ends_before_the_saved_call_stops(tmp_path):
    def script(run, model):
        fit(run, model, X, Y, 6, verbose=0)
        if model.optimizer.iterations.numpy() == 2:  # as an evaluation would, it sees the checkpoint's state
            fit(run, model, X, Y, 6, 2, verbose=0)
        run.close()

    with pytest.raises(ReproError, match="has not come back to that call"):
        check(tmp_path, script, 3)


BRANCHING = """
import sys
import numpy as np
from tensorflow import keras
import dist_repro

dist_repro.init(1)
model, x = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), np.ones((4, 1))
model.compile("sgd", "mse", run_eagerly=True)
run = dist_repro.Run(sys.argv[1], {"model": model}, save_every=3)
run.resume()
dist_repro.tensorflow.fit(run, model, x, x, 2, verbose=0)
if model.optimizer.iterations.numpy() == 2:
    dist_repro.tensorflow.fit(run, model, x, x, 2, verbose=0)
"""


@pytest.mark.only_in("tensorflow")
def test_such_a_script_fails_as_it_exits_if_it_never_closes_its_run(tmp_path):
    command = [sys.executable, "-c", BRANCHING, tmp_path]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=False) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 1)
    assert "has not come back to that call" in second.stderr


def test_a_function_that_generalises_its_shapes_gets_the_same_graphs(tmp_path):
    def script(run, model):
        @tf.function(reduce_retracing=True)
        def update(x):
            model.layers[1].bias.assign_add([float(x.shape[0] or 0.5)])  # it shows which graph runs

        for step in run.steps(5):
            update(tf.ones([3 if step == 2 else 4]))
        return model.layers[1].bias.numpy().tolist()

    assert check(tmp_path, script, 2) == (5, [16.5])


def test_a_model_that_a_callback_makes_in_a_step_stops_the_resume(tmp_path):
    class Late(keras.callbacks.Callback):
        twin = None

        def on_train_batch_end(self, batch, logs=None):
            self.twin = self.twin or keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    def script(run, model):
        return fit(run, model, X, Y, 6, callbacks=[Late()], verbose=0).history

    with pytest.raises(ReproError, match=r"Late 0\.twin was a Sequential"):
        check(tmp_path, script, 1, make=lambda: small(run_eagerly=True))
