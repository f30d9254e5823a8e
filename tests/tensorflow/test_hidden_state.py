"""Loops whose state is inside TensorFlow's own objects. Each is resumed without a step that could be repeated."""

import functools
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.tensorflow.data.reshuffles import Reshuffles

X = np.sin(np.arange(8.0)).reshape(4, 2).astype("float32")
Dataset, traced = tf.data.Dataset, functools.partial(tf.function, autograph=False)


class Job:
    """A case sets itself up, and then loops over `steps`. Whatever it passes to `mix` shows in the result."""

    def __init__(self, path, is_first):
        self.path, self.is_first = path, is_first
        self.total, self.other = tf.Variable(0.0), tf.Variable(2.0)

    def mix(self, value):
        self.total.assign(self.total * 1.1 + tf.cast(tf.reduce_sum(value), tf.float32))

    def resume(self, **more):
        state = {"total": self.total, "other": self.other, **more}
        self.run = Run(self.path, state, save_every=1 if self.is_first else None, keep=99, trace=False)
        self.run.resume()
        return self.run


def launch(case, path, *, is_first):
    dist_repro.init(1)
    case(job := Job(path, is_first))
    job.run.close()
    return job.total.numpy().tobytes()


def resumed(case, tmp_path, step):
    copy = shutil.copytree(tmp_path / "straight", tmp_path / str(step))
    for later in (one for one in copy.glob("checkpoints/*") if int(one.name.partition("step-")[2][:12]) > step):
        shutil.rmtree(later)
    return launch(case, copy, is_first=False)


def training(run, step, after_epoch=lambda: None):
    for _ in run.epochs(3):
        for _ in run.steps(range(2)):
            step()
        after_epoch()


def shuffled():
    return Dataset.range(50).shuffle(50, seed=3).take(3)


def dense(**options):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


# These come back


def a_checkpoint_object(job):
    checkpoint = tf.train.Checkpoint(step=tf.Variable(0.0), total=job.total)
    manager = tf.train.CheckpointManager(checkpoint, job.path / "theirs", 1)
    training(job.resume(), lambda: job.mix(checkpoint.step.assign_add(1.0)), manager.save)


def a_moving_average(job):
    average = tf.train.ExponentialMovingAverage(0.5)
    average.apply([job.total])
    training(job.resume(), lambda: [average.apply([job.total]), job.mix(average.average(job.total) + 1)])


def ragged_and_sparse_tensors(job):
    ragged, sparse = tf.ragged.constant([[1.0], [2.0, 3.0]]), tf.sparse.from_dense([0.0, 1.0])
    slices = tf.IndexedSlices(tf.ones([1]), tf.constant([0]))
    for _ in job.resume().steps(6):
        ragged, sparse, slices = ragged + 1, sparse * 2, tf.IndexedSlices(slices.values + 1, slices.indices)
        job.mix(ragged), job.mix(sparse.values), job.mix(slices.values)


def shapes_types_and_small_floats(job):
    shape, dtype, level = tf.TensorShape([1]), tf.float32, tf.constant(0, tf.bfloat16)
    for _ in job.resume().steps(6):
        job.mix(shape.rank), job.mix(tf.cast(1.1, dtype)), job.mix(level)
        shape, dtype, level = shape.concatenate([2]), tf.float16, level + 1


def a_pipeline_from_the_top_of_later_epochs(job):
    data, run = Dataset.range(3), job.resume()
    for epoch in run.epochs(3):
        if epoch >= 1:
            data = Dataset.from_tensor_slices(["a/b", "c"]).map(tf.strings.length).batch(epoch)
        for _ in run.steps(range(2)):
            job.mix(next(iter(data)))


def tables_that_are_only_read(job):
    table, layer = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), keras.layers.IntegerLookup()
    table.insert(keys := tf.constant([4, 5], tf.int64), keys)
    layer.adapt(keys)
    training(job.resume(), lambda: job.mix(layer(table.lookup(keys))))


def shuffled_validation(job):
    data, twin = shuffled().map(lambda x: x + tf.random.uniform([], 0, 9, tf.int64)).batch(2).prefetch(1), shuffled()
    run = job.resume()
    next(iter(data))  # as an evaluation before training does
    training(run, lambda: job.mix(1), lambda: [job.mix(batch) for batch in data])
    job.mix([*data.unbatch(), *twin])


def a_batch_of_a_new_pass_in_each_step(job):
    data = shuffled()
    training(job.resume(), lambda: job.mix(next(iter(data))))


def a_pass_at_the_top_of_each_epoch(job):
    data, run = shuffled(), job.resume()
    for _ in run.epochs(3):
        sample, own = next(iter(data)), shuffled()
        for _ in run.steps(range(2)):
            job.mix([sample, next(iter(own))])


def an_iterator_from_the_top_of_each_epoch(job):
    data, run = shuffled(), job.resume()
    for _ in run.epochs(3):
        items = iter(data)
        for _ in run.steps(range(2)):
            job.mix(1)
        job.mix(list(items))


def twins_outside_state(job):
    models = [dense(), dense()]
    steps, run = [traced(lambda model=model: job.mix(model(X))) for model in models], job.resume()
    for step in run.steps(6):
        steps[step % 2]()


def a_pipeline_that_keras_evaluates(job):
    data, model = Dataset.from_tensor_slices((X, X[:, :1])).shuffle(4).batch(1).take(1), dense(run_eagerly=True)
    training(job.resume(data=data), lambda: job.mix(1), lambda: job.mix(model.evaluate(data, verbose=0)))


def a_shuffle_before_a_cache(job):
    data = shuffled().cache()
    next(iter(data))
    training(job.resume(), lambda: job.mix(1), lambda: job.mix([*data, *data.take(1)]))


def a_trace_that_reports_the_launch(job):
    @traced
    def step():
        tf.debugging.Assert(job.total < 1e9, [str(job.path), id(job)])
        job.mix(1)

    training(job.resume(), step)


def models_that_take_turns(job):
    models, run = [dense(), dense()], job.resume()
    for epoch in run.epochs(3):
        model = models[epoch % 2]
        step = traced(lambda: job.mix(model(X)))  # noqa: B023
        for _ in run.steps(range(2)):
            step()


def a_pipeline_inside_a_trace(job):
    training(job.resume(), traced(lambda: job.mix(add_up(Dataset.range(4).map(lambda x: x + 1)))))


SHUFFLING = [shuffled_validation, a_batch_of_a_new_pass_in_each_step, a_pipeline_that_keras_evaluates]


@pytest.mark.filterwarnings("ignore:.*(not reading state|from outer graph)")
@pytest.mark.parametrize(
    "case",
    [
        *SHUFFLING,
        a_pass_at_the_top_of_each_epoch,
        an_iterator_from_the_top_of_each_epoch,
        twins_outside_state,
        a_shuffle_before_a_cache,
        a_checkpoint_object,
        a_moving_average,
        ragged_and_sparse_tensors,
        shapes_types_and_small_floats,
        a_pipeline_from_the_top_of_later_epochs,
        tables_that_are_only_read,
        a_trace_that_reports_the_launch,
        a_pipeline_inside_a_trace,
        models_that_take_turns,
    ],
)
def test_it_comes_back(tmp_path, monkeypatch, case):
    straight = launch(case, tmp_path / "straight", is_first=True)
    assert [resumed(case, tmp_path, step) for step in (3, 4, 6)] == [straight] * 3
    if case in SHUFFLING:
        monkeypatch.setattr(Reshuffles, "catch_up", lambda *_: None)
        assert resumed(case, tmp_path, 5) != straight


# These stop as they are resumed


def keeping(use, first, second):
    """A trace keeps the first value, and the loop goes on to the second."""

    def case(job):
        value = first(job) if callable(first) else first
        step, run = traced(lambda: job.mix(use(job, value))), job.resume()
        for _ in run.epochs(3):
            for _ in run.steps(range(2)):
                step()
            value = second(job) if callable(second) else second

    return case


def kept_under_a_tape(job):
    scale = 1.0
    loss, run = traced(lambda: job.other * scale), job.resume()
    for _ in run.steps(6):
        with tf.GradientTape() as tape:
            result = loss()
        job.mix(tape.gradient(result, job.other))
        scale *= 2


def another_loose_variable(job):
    pair, index = [tf.Variable(1.0), tf.Variable(2.0)], 0
    step, run = traced(lambda: job.mix(pair[index])), job.resume()
    for _ in run.steps(6):
        step()
        index = 1


def averages_that_a_step_makes(job):
    average = tf.train.ExponentialMovingAverage(0.5)
    training(job.resume(), lambda: [average.apply([job.total]), job.mix(average.average(job.total) + 1)])


def built_after_the_resume(job):
    run, data = job.resume(), shuffled()
    training(run, lambda: job.mix(1), lambda: job.mix(list(data)))


def a_cache_that_is_never_filled(job):
    data = Dataset.range(50).shuffle(50).cache()
    training(job.resume(), lambda: job.mix(1), lambda: job.mix(list(data.take(3))))


def two_iterators_from_the_top_of_each_epoch(job):
    data, run = shuffled(), job.resume()
    for _ in run.epochs(3):
        both = zip(data, data)
        for _ in run.steps(range(2)):
            job.mix(1)
        job.mix(list(both))


def reading(read):
    def case(job):
        data = shuffled()
        training(job.resume(), lambda: job.mix(1), lambda: job.mix(read(data)))

    return case


def replacing(change):
    def case(job):
        data, run = Dataset.range(9), job.resume()
        for epoch in run.epochs(3):
            for _ in run.steps(range(2)):
                job.mix(next(iter(data)))
            data = change(data, epoch)

    return case


def add_up(data):
    return data.reduce(np.int64(0), tf.add)


KEPT, UNCOUNTED = "traced with other Python values", "cannot count its passes"
STOPPING = {
    "a tensor": (keeping(lambda _, x: x, lambda _: tf.ones([999]), lambda _: tf.zeros([999])), KEPT),
    "a text": (keeping(lambda _, text: tf.strings.length(text), "a", "bb"), KEPT),
    "an op's option": (keeping(lambda job, alpha: tf.nn.leaky_relu(-job.other, alpha), 0.1, 0.2), KEPT),
    "an order": (keeping(lambda job, pair: job.other * pair[0] + pair[1], (1.0, 3.0), (3.0, 1.0)), KEPT),
    "a variable": (keeping(lambda job, name: getattr(job, name) + 1, "other", "total"), KEPT),
    "a variable outside state": (another_loose_variable, KEPT),
    "under a tape": (kept_under_a_tape, KEPT),
    "averages": (averages_that_a_step_makes, r"apply\(\) before the Run"),
    "other seeds": (built_after_the_resume, "got other seeds"),
    "two iterators": (two_iterators_from_the_top_of_each_epoch, UNCOUNTED),
    "a cache": (a_cache_that_is_never_filled, UNCOUNTED),
    "a shorter pipeline": (replacing(lambda data, _: data.skip(1)), "was another SkipDataset"),
    "other rows": (replacing(lambda _, epoch: Dataset.from_tensor_slices(X + epoch)), "was another TensorSlice"),
    "a repeat": (reading(lambda data: list(data.repeat(2))), UNCOUNTED),
    "reduce": (reading(add_up), UNCOUNTED),
    "in a function": (reading(traced(add_up)), UNCOUNTED),
}


@pytest.mark.parametrize("name", STOPPING)
def test_it_stops_the_resume(tmp_path, monkeypatch, name):
    case, cause = STOPPING[name]
    straight = launch(case, tmp_path / "straight", is_first=True)
    with pytest.raises(ReproError, match=cause):
        resumed(case, tmp_path, 3)
    monkeypatch.setenv("DIST_REPRO_EXACT", "0")
    assert resumed(case, tmp_path, 4) != straight


# These stop in the first launch


def a_table(job):
    table, key = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0), tf.constant([1], tf.int64)
    for _ in job.resume().steps(3):
        table.insert(key, table.lookup(key) + 1)


def a_queue(job):
    queue = tf.queue.FIFOQueue(9, tf.float32)
    queue.enqueue(0.0)
    for _ in job.resume().steps(3):
        queue.enqueue(queue.dequeue() + 1)


def a_tensor_array(job):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    for step in job.resume().steps(3):
        array = array.write(step, 1.0)
    array.stack()


def a_vocabulary(job):
    layer = keras.layers.IntegerLookup(vocabulary=[1, 2])
    for step in job.resume().steps(3):
        layer.set_vocabulary([3 + step, 1])


def an_optimizer_of_version_1(job):
    optimizer = tf.compat.v1.train.AdamOptimizer()
    for _ in job.resume().steps(3):
        optimizer.apply_gradients([(tf.constant(1.0), job.total)])


def an_extension_type(job):
    class Pair(tf.experimental.ExtensionType):
        left: tf.Tensor

    pair = Pair(tf.ones([]))
    for _ in job.resume().steps(3):
        pair = Pair(pair.left + 1)


def an_optional(job):
    maybe = tf.experimental.Optional.from_value(1.0)
    for _ in job.resume().steps(3):
        maybe = tf.experimental.Optional.from_value(maybe.get_value() + 1)


UNSTORABLE = [a_table, a_queue, a_tensor_array, a_vocabulary, an_optimizer_of_version_1, an_extension_type, an_optional]


@pytest.mark.parametrize("case", UNSTORABLE)
def test_it_stops_the_first_launch(tmp_path, case):
    with pytest.raises(ReproError, match="cannot store"):
        launch(case, tmp_path, is_first=True)
