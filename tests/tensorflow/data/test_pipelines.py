"""A user's own tf.data.Dataset, PyDataset or iterator in a loop."""

import gc
import itertools
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.tensorflow.data import feed
from tests.tensorflow.pipelines import ENDLESS, FINITE, Dataset, Noisy, decode, images, records, write_files
from tests.tensorflow.training import digest


def seen(batch):
    return digest(tf.nest.flatten(batch))


def train(path, make, *, steps=None, resume_at=None):
    """Three epochs, or so many steps. What each step of this launch read."""
    dist_repro.init(5)
    data = make()
    run = Run(path, {"data": data}, save_every=None if resume_at else 1, keep=99)
    run.resume(step=resume_at)
    if steps:
        return [seen(batch) for batch in run.steps(itertools.islice(data, steps))]
    return [seen(batch) for _ in range(data.epoch, 3) for batch in run.steps(data)]


def resumed(tmp_path, make, step, **options):
    copy = shutil.copytree(tmp_path / "straight", tmp_path / f"from {step}")
    return train(copy, make, resume_at=step, **options)


@pytest.mark.parametrize("name", [*FINITE, *ENDLESS])
def test_a_resume_from_each_step_of_an_epoch(tmp_path, folder, name):
    def make():
        return {**FINITE, **ENDLESS}[name](folder)

    steps = 13 if name in ENDLESS else None
    straight = train(tmp_path / "straight", make, steps=steps)
    assert len(straight) == (steps or 12)
    assert straight[:4] != straight[4:8] != straight[8:12]
    for step in range(1, 6):
        assert resumed(tmp_path, make, step, steps=steps) == straight[step:]


@pytest.mark.parametrize("name", [*FINITE, *ENDLESS])
def test_the_control_that_starts_its_pipeline_again_differs(folder, name):
    def epochs(count):
        dist_repro.init(5)
        data = {**FINITE, **ENDLESS}[name](folder)
        batches = itertools.chain.from_iterable(
            (data[index] for index in range(4)) if isinstance(data, Noisy) else data for _ in range(count)
        )
        return [seen(batch) for batch in itertools.islice(batches, 4 * count)]

    assert epochs(2)[4:] != epochs(1)


def test_each_epoch_has_every_sample_once(tmp_path, folder):
    data = records(folder)
    run = Run(tmp_path, {"data": data})
    every = sorted(seen(decode(record)) for record in tf.data.TFRecordDataset(list(map(str, folder.glob("*.tf*")))))
    for _ in range(2):
        assert sorted(seen(image) for batch in run.steps(data) for image in batch) == every


def test_a_split_by_one_fixed_shuffle_stays_apart(tmp_path):
    shuffled = Dataset.range(20).shuffle(20, reshuffle_each_iteration=False)
    held_out, data = {int(x) for x in shuffled.take(5)}, shuffled.skip(5).shuffle(15)
    run = Run(tmp_path, {"data": data})
    for _ in range(2):
        assert {int(x) for x in run.steps(data)} == set(range(20)) - held_out


def test_an_image_and_its_mask_that_share_a_seed_stay_together(tmp_path):
    def flip(x):
        return tf.image.random_flip_left_right(x, seed=3), tf.image.random_flip_left_right(x + 0, seed=3)

    data = Dataset.from_tensors(np.arange(4).reshape(2, 2, 1)).repeat(16).map(flip)
    pairs = [(seen(image), seen(mask)) for image, mask in Run(tmp_path, {"data": data}).steps(data)]
    assert len(set(pairs)) == 2 and all(image == mask for image, mask in pairs)


def test_take_as_in_horovods_example_and_across_segments(tmp_path):
    def launch(path):
        dist_repro.init(5)
        data = Dataset.range(700).shuffle(700).repeat()
        run = Run(path, {"data": data}, save_every=1450)
        run.resume()
        return [(index, int(x)) for index, x in run.steps(enumerate(data.take(2100)))]

    straight = launch(tmp_path)
    assert launch(tmp_path) == straight[1450:]
    orders = [tuple(x for _, x in straight[start : start + 700]) for start in (0, 700, 1400)]
    assert len(set(orders)) == 3 and {tuple(sorted(order)) for order in orders} == {tuple(range(700))}


@pytest.mark.parametrize(("name", "replayed"), [("repeat first", 0), ("repeat after shuffle", 0), ("repeat last", 6)])
def test_a_safe_checkpoint_spares_the_replay(tmp_path, folder, monkeypatch, capsys, name, replayed):
    straight = train(tmp_path / "straight", lambda: ENDLESS[name](folder), steps=9)
    monkeypatch.setattr(feed, "QUIET", 0)
    assert resumed(tmp_path, lambda: ENDLESS[name](folder), 6, steps=9) == straight[6:]
    assert ("Replaying 'data'" in capsys.readouterr().err) == bool(replayed)


def with_a_layer(folder, device):
    with tf.device(device):
        layer = keras.layers.RandomRotation(0.2)
        layer(tf.zeros((1, 6, 6, 3)), training=True)
    return images(folder).map(lambda x, y: (layer(x, training=True), y), tf.data.AUTOTUNE).prefetch(2)


def with_a_generator_and_a_variable(folder, device):
    with tf.device(device):
        generator, limit = tf.random.Generator.from_seed(1), tf.Variable(12, dtype=tf.int64)
    noisy = Dataset.range(20).filter(lambda x: x < limit).shuffle(5).map(lambda x: generator.normal(()))
    return Dataset.zip((noisy, Dataset.range(12))).with_options(tf.data.Options()).batch(3)


@pytest.mark.parametrize("build", [with_a_layer, with_a_generator_and_a_variable])
@pytest.mark.parametrize("device", ["CPU:1", pytest.param("GPU:0", marks=pytest.mark.gpu)])
def test_variables_on_another_device_give_the_same_batches_and_resume(tmp_path, folder, build, device):
    straight = train(tmp_path / "straight", lambda: build(folder, device))
    assert straight == train(tmp_path / "host", lambda: build(folder, "CPU:0")) and len(set(straight)) == 12
    assert resumed(tmp_path, lambda: build(folder, device), 5) == straight[5:]


def test_such_a_pipeline_may_be_adopted_in_a_strategys_scope_and_one_that_we_missed_is_explained(folder, mirrored):
    data = with_a_generator_and_a_variable(folder, "CPU:1")
    with mirrored.scope():
        Run(None, {"data": data})
    assert len(list(data)) == 4
    data = with_a_generator_and_a_variable(folder, "CPU:1")
    vars(tf.data.experimental.to_variant(data)).clear()  # as if it had been made before `init`
    with pytest.raises(ReproError, match="Build the pipeline after"):
        Run(None, {"data": data})


def test_large_arrays_and_a_variable_that_changes_between_epochs(tmp_path):
    def launch():
        dist_repro.init(5)
        scale = tf.Variable(1.0)
        data = Dataset.from_tensor_slices(np.ones((6, 99_999), np.float32).cumsum(0)).shuffle(6)
        data = data.map(lambda x: x[0] * scale)
        run, found = Run(tmp_path, {"data": data, "scale": scale}, save_every=10, exempt="found"), []
        run.resume()
        for epoch in range(data.epoch, 3):
            scale.assign(10.0**epoch)
            for x in run.steps(data):
                found.append(float(x))
        return found

    straight = launch()
    assert sorted(straight[12:]) == [100, 200, 300, 400, 500, 600]
    assert launch() == straight[10:]


def test_files_that_have_changed_stop_the_resume(tmp_path):
    write_files(tmp_path)
    train(tmp_path / "straight", lambda: records(tmp_path))
    for path in tmp_path.glob("*.tfrecord"):
        with tf.io.TFRecordWriter(str(path)) as writer:
            for _ in range(4):
                writer.write(bytes(108))
    with pytest.raises(ReproError, match="Step 2 differs"):
        resumed(tmp_path, lambda: records(tmp_path), 2)
    shutil.rmtree(tmp_path / "straight" / "trace")
    with pytest.raises(ReproError, match="Its files have changed"):
        resumed(tmp_path, lambda: records(tmp_path), 1)


@pytest.mark.parametrize("repeats", [1, None])
def test_a_pass_keeps_the_value_that_a_variable_had_as_it_began(tmp_path, repeats):
    def launch(path, resume_at=None):
        dist_repro.init(5)
        scale, found = tf.Variable(1), []
        data = Dataset.range(4, output_type=tf.int32).map(lambda x: x * scale).repeat(repeats)
        run = Run(path, {"data": data, "scale": scale}, save_every=1, keep=99, trace=False)
        run.resume(step=resume_at)
        for _ in run.epochs(2):
            for x in run.steps(itertools.islice(data, 4)):
                found.append(int(x))
                scale.assign_add(1)
        run.close()
        return found

    straight = launch(tmp_path / "straight")
    assert straight == [0, 1, 2, 3, 0, 5, 10, 15]
    for step in (2, 4, 6):
        copy = shutil.copytree(tmp_path / "straight", tmp_path / str(step))
        for later in (one for one in copy.glob("checkpoints/*") if int(one.name[-3:]) > step):
            shutil.rmtree(later)
        assert launch(copy) == straight


def by_a_for_loop(run, data, total):
    for _ in run.epochs(3):
        for x in data.batch(1):
            with run.step():
                total.assign(total * 2 + x[0])


def inside_a_function(run, data, total):
    add = tf.function(lambda items: total.assign(total * 2 + items.get_next()), autograph=False)
    for _ in run.epochs(3):
        items = iter(data)
        for _ in run.steps(range(3)):
            add(items)


@pytest.mark.parametrize(
    ("loop", "shuffles", "step", "cause"),
    [
        (by_a_for_loop, False, 2, "in the middle|not found its way back"),
        (by_a_for_loop, False, 3, None),
        (inside_a_function, False, 5, "in the middle"),
        (inside_a_function, True, 6, "got other seeds"),
        (inside_a_function, False, 6, None),
    ],
)
def test_a_resume_stops_if_data_outside_state_would_differ(tmp_path, loop, shuffles, step, cause):
    def launch():
        dist_repro.init(5)
        data, total = Dataset.range(3), tf.Variable(0, dtype=tf.int64)
        run = Run(tmp_path, {} if shuffles else {"total": total}, save_every=1, keep=99, trace=False)
        run.resume()
        loop(run, data.shuffle(3) if shuffles else data, total)
        run.close()
        return int(total)

    straight = launch()
    for later in (one for one in tmp_path.glob("checkpoints/*") if int(one.name[-3:]) > step):
        shutil.rmtree(later)
    with pytest.raises(ReproError, match=cause) if cause else nullcontext():
        assert launch() == straight


def test_another_pipeline_is_refused(tmp_path):
    train(tmp_path / "straight", lambda: Dataset.range(12).shuffle(12).batch(3))
    with pytest.raises(ReproError, match="pipeline"):
        resumed(tmp_path, lambda: Dataset.range(12).shuffle(12).batch(4), 2)


def test_a_generator_resumes_unless_it_draws(tmp_path):
    def make(values=lambda: range(4)):
        return Dataset.from_generator(values, output_signature=tf.TensorSpec([], tf.int32)).shuffle(4)

    assert train(tmp_path / "straight", make)[6:] == resumed(tmp_path, make, 6)
    with pytest.raises(ReproError, match=r"draws from `random` or `np.random`"):
        Run(tmp_path, {"data": make(lambda: np.random.permutation(4))})


@pytest.mark.parametrize("make", [lambda: Dataset.range(4), Noisy])
def test_data_outside_state_is_told(tmp_path, make):
    with pytest.warns(ReproWarning, match="not in `state`"):
        Run(tmp_path, {}).steps(make())


def test_a_loop_over_something_made_from_the_dataset_is_told(tmp_path):
    data = Dataset.range(4)
    with pytest.warns(ReproWarning, match="not reading state"):
        list(Run(tmp_path, {"data": data}).steps(data.as_numpy_iterator()))


@pytest.mark.parametrize("name", ["repeat first", "repeat after shuffle"])
def test_an_iterator_that_is_safe_resumes_from_each_step(tmp_path, folder, name):
    def launch(path, resume_at=None):
        dist_repro.init(5)
        run = Run(path, {"data": (data := iter(ENDLESS[name](folder)))}, save_every=None if resume_at else 1, keep=99)
        run.resume(step=resume_at)
        return [seen(next(data)) for _ in run.steps(13)]

    straight = launch(tmp_path / "a")
    for step in range(1, 6):
        assert launch(shutil.copytree(tmp_path / "a", tmp_path / str(step)), step) == straight[step:]


@pytest.mark.parametrize("make", [records, lambda _: Dataset.range(16).shuffle(16).batch(3).prefetch(2)])
def test_an_iterator_that_can_lose_its_epoch_stops_at_the_start(tmp_path, folder, make):
    with pytest.raises(ReproError, match="loses the shuffle's epoch"):
        data = iter(make(folder).repeat())
        for _ in Run(tmp_path, {"data": data}).steps(3):
            next(data)


def test_a_pipeline_that_is_collected_while_a_function_is_traced_leaves_that_alone(tmp_path):
    dist_repro.init(5)
    held = [Run(tmp_path, {"data": Dataset.from_tensor_slices(np.zeros((2, 300_000), "float32"))})]

    @tf.function(autograph=False)
    def traced():
        held.clear(), gc.collect()

    assert traced.get_concrete_function().graph.get_operations() == []
