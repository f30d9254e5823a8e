"""`tf.random.normal` and the like inside a `tf.function`."""

import json

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.tensorflow import Batches, fit, graphs, seed_variables, stateless_ops
from tests.tensorflow.training import digest

TRUE = np.array([[1], [4]])
COUNTS = [5.0, 1.0, 3.0, 8.0, 2.0, 1.0]


def bounded(seed):
    low = tf.constant([-1.0, 4.0])
    return tf.raw_ops.ParameterizedTruncatedNormal(
        shape=[2, 500], means=low + 1, stdevs=1.0, minvals=low, maxvals=low + 3, seed=seed or 1
    )


def crop(seed):
    boxes = [tf.image.sample_distorted_bounding_box([999, 999, 3], [[[0.2, 0.2, 0.8, 0.8]]], seed or 1)]
    return tf.concat([part for begin, size, _ in boxes for part in (begin, size)], 0)


OPS = {
    "uniform": lambda seed: tf.random.uniform([500], 1, 3, seed=seed),
    "integers": lambda seed: tf.random.uniform([500], 2, 9, tf.int64, seed),
    "normal": lambda seed: tf.random.normal([500], 1, 2, tf.float64, seed),
    "truncated": lambda seed: tf.random.truncated_normal([500], seed=seed),
    "bounded": bounded,
    "categorical": lambda seed: tf.random.categorical([[0.0, 1, 2], [2, 0, 0]], 500, tf.int32, seed),
    "shuffle": lambda seed: tf.random.shuffle(tf.range(500), seed),
    "gamma": lambda seed: tf.transpose(tf.random.gamma([500], [0.5, 7.0], seed=seed)),
    "poisson": lambda seed: tf.transpose(tf.random.poisson([500], [0.5, 20.0], seed=seed)),
    "dropout": lambda seed: tf.nn.dropout(tf.ones([500]), 0.3, seed=seed),
    "crop": crop,
    "even classes": lambda seed: tf.random.uniform_candidate_sampler(TRUE, 1, 500, False, 9, seed)[0],
    "zipf classes": lambda seed: tf.random.log_uniform_candidate_sampler(TRUE, 1, 200, True, 900, seed)[0],
    "fixed classes": lambda seed: tf.random.fixed_unigram_candidate_sampler(
        TRUE, 1, 500, False, 7, distortion=0.75, num_reserved_ids=1, unigrams=COUNTS, seed=seed
    )[0],
}


def digests(results):
    return [digest([one]) for one in tf.nest.flatten(results)]


def launch(monkeypatch, seed=1):
    """As in a new process, where no op has been traced."""
    monkeypatch.setattr(seed_variables, "_op_counters", {})
    dist_repro.init(seed)


def resumes(tmp_path, monkeypatch, make):
    """Each step calls `make()`'s function twice, and once more after it. Returns the digests of all its results."""

    def train(path, start_at=0):
        launch(monkeypatch)
        draw, run, seen = make(), Run(path, {}, save_every=2), []
        assert run.resume() == start_at
        while run.steps_done < 3:
            with run.step():
                seen += digests([draw(), draw(), np.random.rand()])
            seen += digests(draw())
        return seen

    straight = train(tmp_path)
    assert train(tmp_path, 2) == straight
    return straight


def all_differ(values):
    return len(set(values)) == len(values)


@pytest.mark.parametrize("seed", [None, 0, 7])
def test_every_op_resumes_and_draws_anew(tmp_path, monkeypatch, seed):
    def make():
        return tf.function(lambda: [op(seed) for op in OPS.values()], autograph=False)

    assert all_differ(resumes(tmp_path, monkeypatch, make))


def test_the_control_with_stateful_ops_differs(tmp_path, monkeypatch):
    monkeypatch.setattr("dist_repro.tensorflow.traced_ops._rewritten_trace", lambda: None)
    monkeypatch.setattr(graphs, "_stop", lambda *_: None)
    monkeypatch.setenv("DIST_REPRO_EXACT", "0")
    with pytest.raises(AssertionError):
        resumes(tmp_path, monkeypatch, lambda: tf.function(lambda: tf.random.normal([2])))


def test_each_has_the_shape_type_and_distribution_of_the_stateful_op():
    def draw():
        return {name: op(None) for name, op in OPS.items()}

    traced = tf.function(draw, autograph=False).get_concrete_function()
    ours, stock = ([one() for _ in range(60)] for one in (traced, draw))
    for name, output in traced.structured_outputs.items():
        assert (output.shape, output.dtype) == (stock[0][name].shape, stock[0][name].dtype), name
        if name != "crop":
            a, b = (np.concatenate([one[name] for one in side], -1).astype(float) for side in (ours, stock))
            for moment in (np.mean, np.std):
                assert np.all(abs(moment(a, -1) - moment(b, -1)) < 0.06 * b.std(-1)), name


@pytest.mark.parametrize("unique", [False, True])
def test_candidate_samplers_expect_the_counts_that_the_stateful_ones_do(tmp_path, unique):
    (vocabulary := tmp_path / "words").write_text("".join(f"a,b,{count}\n" for count in COUNTS))

    def sample():
        return [
            tf.random.uniform_candidate_sampler(TRUE, 1, 4, unique, 6),
            tf.random.log_uniform_candidate_sampler(TRUE, 1, 4, unique, 6),
            tf.random.fixed_unigram_candidate_sampler(TRUE, 1, 4, unique, 6, str(vocabulary)),
        ]

    traced = tf.function(sample, autograph=False)
    ours, stock = ([one() for _ in range(300)] for one in (traced, sample))
    for index in range(3):
        a, b = (np.mean([one[index][1] for one in side], 0) for side in (ours, stock))
        np.testing.assert_allclose(a, b, rtol=0.1 if unique else 1e-6)
        assert not unique or all(len(set(one[index][0].numpy())) == 4 for one in ours)


def test_every_stateful_op_of_tensorflow_is_rewritten_or_stops():
    from tensorflow.python.framework import op_def_registry

    seeded = [op for op in map(op_def_registry.get, dir(tf.raw_ops)) if op and "seed2" in [a.name for a in op.attr]]
    nodes = [tf.compat.v1.NodeDef(op=op.name) for op in seeded if op.is_stateful and "Backprop" not in op.name]
    for node in nodes:
        node.attr["dropout"].f = 0.5
    assert {node.op for node in nodes if not graphs.stateful_random_ops([node])} == {"AllCandidateSampler"}
    assert stateless_ops.FORMS.keys() < {node.op for node in nodes}


@pytest.mark.parametrize("xla", [False, True])
def test_loops_branches_and_nested_functions(tmp_path, monkeypatch, xla):
    def make():
        inner = tf.function(lambda seed: tf.random.normal([4], seed=seed), autograph=False)

        def draw():
            rows = tf.map_fn(lambda _: tf.random.uniform([4]) + inner(3), tf.zeros([3]), parallel_iterations=3)
            branch = tf.cond(rows[0, 0] > 0, lambda: tf.random.truncated_normal([4]), lambda: inner(None))
            others = [OPS[name](None) for name in ("integers", "shuffle", "categorical", "dropout")]
            return tf.unstack(rows, 3), branch, inner(None), inner(None), others

        return tf.function(draw, jit_compile=xla, autograph=False)

    assert all_differ(resumes(tmp_path, monkeypatch, make))


def test_a_loop_over_a_dataset_inside_a_function(tmp_path, monkeypatch):
    def draw():
        data, last = tf.data.Dataset.range(3), tf.zeros([2])
        before = tf.random.normal([2])
        for _ in data:
            last = tf.random.normal([2])
        return before, last, data.reduce(last, lambda total, _: total + tf.random.normal([2])), tf.random.normal([2])

    assert all_differ(resumes(tmp_path, monkeypatch, lambda: tf.function(draw)))


def test_seeds_that_are_drawn_while_tracing_and_fractional_pooling(tmp_path, monkeypatch):
    def draw():
        seed, image = np.random.randint(1 << 30), tf.random.normal([1, 40, 40, 1])
        pooled = tf.nn.fractional_max_pool(image, [1, 1.4, 1.4, 1], seed=5)[0]
        zero = tf.random.normal([4], seed=seed) - tf.random.normal([4], seed=seed)
        tf.debugging.assert_equal(zero, 0.0)
        return keras.backend.random_normal([4]), keras.backend.random_normal([4]), pooled

    assert all_differ(resumes(tmp_path, monkeypatch, lambda: tf.function(draw, autograph=False)))


def test_ops_with_one_seed_draw_alike_and_no_others():
    def noise(seed):
        return tf.random.uniform([4], seed=seed)

    @tf.function
    def of_image():
        return noise(1), tf.map_fn(lambda _: noise(1), tf.zeros([1]))[0], noise(None), noise(None), noise(2)

    of_mask = tf.function(lambda: noise(1))
    for _ in range(2):
        drawn = digests([of_mask(), of_image()])
        assert len(set(drawn[:3])) == 1 and all_differ(drawn[2:])


def test_isolation_shared_set_seed_and_gathered_state_cover_them(monkeypatch):
    def make():
        traced = tf.function(lambda: [tf.random.normal([4]), tf.random.normal([4], seed=1)])
        return lambda: digests(traced())

    def after_set_seed():
        tf.random.set_seed(3)
        return draw()

    launch(monkeypatch)
    untraced, draw = dist_repro.gather_rng_state(), make()
    with dist_repro.isolate_rng():
        first = draw()
    assert dist_repro.gather_rng_state() == untraced
    with dist_repro.shared("noise"):
        common = draw()
    assert draw() == first
    state, second = json.loads(json.dumps(dist_repro.gather_rng_state())), draw()
    assert all_differ([*first, *common, *second, *(fixed := after_set_seed())]) and after_set_seed() == fixed

    launch(monkeypatch)
    draw = make()
    dist_repro.restore_rng_state(state)
    with dist_repro.shared("other"):
        pass
    assert (
        json.loads(json.dumps(dist_repro.gather_rng_state()))["ranks"][0]["libraries"] == state["ranks"][0]["libraries"]
    )
    assert draw() == second and after_set_seed() == fixed


def test_replicas_draw_their_own(tmp_path, monkeypatch, mirrored):
    def make():
        inner = tf.function(lambda: [tf.random.normal([4]), tf.random.normal([4], seed=1)])
        return tf.function(lambda: mirrored.experimental_local_results(mirrored.run(inner)), autograph=False)

    assert all_differ(resumes(tmp_path, monkeypatch, make))


def test_a_custom_train_step_under_fit(tmp_path, monkeypatch):
    class Denoiser(keras.Sequential):
        def train_step(self, data):
            x, y = data
            return super().train_step((x + tf.random.normal(tf.shape(x)) + keras.backend.random_normal([3]), y))

        def test_step(self, data):
            x, y = data
            return super().test_step((x + tf.random.normal(tf.shape(x), seed=4), y))

    def train():
        launch(monkeypatch)
        model, x = Denoiser([keras.Input((3,)), keras.layers.Dense(3)]), np.random.rand(12, 3).astype("f")
        model.compile("sgd", "mse")
        data, held_out = Batches((x, x), batch_size=4), Batches((x, x), batch_size=4, name="validation")
        run = Run(tmp_path, {"model": model, "optimizer": model.optimizer, "data": data}, save_every=5)
        start = run.resume()
        history = fit(run, model, data, epochs=3, validation_data=held_out, verbose=0).history
        return start, digest(model.get_weights()), history

    _, *straight = train()
    assert list(train()) == [5, *straight]


def test_gradients_vectorized_maps_and_variables_that_are_made_while_tracing():
    made = []

    @tf.function(autograph=False)
    def step(alpha):
        if not made:
            made.append(tf.Variable(tf.random.normal([4])))
        with tf.GradientTape() as tape:
            tape.watch(alpha)
            looped = tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x * tf.random.uniform([4])), (0, made[0]))[
                1
            ]
            total = tf.reduce_sum(looped) + tf.random.gamma([], alpha)
        rows = tf.vectorized_map(lambda row: row + tf.random.normal([2]), tf.zeros([3, 2]))
        return looped, tape.gradient(total, [made[0], alpha]), rows

    looped, (of_variable, of_alpha), rows = step(tf.constant(2.0))
    np.testing.assert_allclose(of_variable * made[0], looped, rtol=1e-5)
    assert of_alpha > 0 and all_differ(rows.numpy().ravel().tolist())


@pytest.mark.parametrize("pipeline_first", [False, True])
def test_a_function_that_a_pipeline_calls_too_stays_stateful_there(tmp_path, pipeline_first):
    augment = tf.function(lambda x: x + tf.random.normal([]))
    if not pipeline_first:
        augment(tf.constant(0.0))
    data = tf.data.Dataset.from_tensor_slices([0.0, 0.0]).map(lambda x: augment(x))
    serialized = data._as_serialized_graph().numpy()
    assert b"RandomStandardNormal" in serialized and b"RngReadAndSkip" not in serialized
    drawn = [float(augment(x)) for x in Run(tmp_path, {"data": data}).steps(data)]
    assert len(set(drawn)) == 2


def test_a_pipelines_python_code_may_not_call_one(tmp_path):
    noise = tf.function(lambda: tf.random.normal([]))
    data = tf.data.Dataset.from_generator(lambda: [noise()], output_signature=tf.TensorSpec([]))
    with pytest.raises(ReproError, match="runs ahead of the steps"):
        Run(tmp_path, {"data": data})


def saved(path, *, concrete):
    module = tf.Module()
    module.sample = tf.function(lambda: tf.random.normal([2], name="jitter"), input_signature=[], autograph=False)
    module.sample()
    if concrete:
        module.fixed = tf.function(lambda: tf.random.normal([2], seed=1)).get_concrete_function()
    tf.saved_model.save(module, str(path), module.sample.get_concrete_function() if concrete else None)
    return tf.saved_model.load(str(path))


def test_a_signature_that_was_traced_before_can_be_exported(tmp_path):
    serve = (loaded := saved(tmp_path, concrete=True)).signatures["serving_default"]
    assert all_differ([digest(one().values()) for one in (serve, serve)])
    assert all_differ(digests([loaded.fixed(), loaded.fixed()]))


def test_an_op_that_is_left_stops_the_run(tmp_path):
    loaded = saved(tmp_path / "model", concrete=False)
    outer = tf.function(lambda: loaded.sample() + 1)
    outer()  # in set-up, which each launch repeats
    with pytest.raises(ReproError, match=r"RandomStandardNormal \(jitter.* in a step.*SavedModel"):
        for step in (run := Run(tmp_path / "a", {})).steps(7):
            if step == 3:
                outer()
    assert step == 3

    dist_repro.init(1)
    with pytest.raises(ReproError, match="between steps"):
        for _ in range(2):
            with (run := run if _ else Run(tmp_path / "b", {})).step():
                pass
            outer()
    assert run.steps_done == 1
    outer()  # after the last step

    with pytest.warns(ReproWarning):
        dist_repro.init(1, deterministic="warn")
    with pytest.warns(ReproWarning, match="jitter"), Run(tmp_path / "c", {}).step():
        outer()


def test_a_py_function_may_call_a_tf_function_and_is_refused_a_finished_graph():
    square = tf.function(lambda x: tf.matmul(x, x), autograph=False)
    x = tf.ones([64, 64])

    def through(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.function(lambda x: tf.py_function(function, [x], tf.float32), autograph=False)(x)
        return digests([y, tape.gradient(y, x)])

    assert through(square) == digests([x * 64, x * 128])
    with pytest.raises(tf.errors.OpError, match="would wait for ever"):
        through(square.get_concrete_function(x))
