import json

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.tensorflow import track
from tests.harness.processes import python
from tests.tensorflow.training import digest

KERAS_3 = hasattr(keras, "random")


class Sources:
    """Each restorable source of randomness, inside a traced function where that is possible."""

    def __init__(self):
        layers = keras.layers
        inputs = keras.Input((3, 16))
        random_layers = [layers.Dropout(0.5), layers.GaussianNoise(1), layers.LSTM(4, dropout=0.5)]
        outputs = [layer(inputs) for layer in random_layers] + [
            layers.MultiHeadAttention(1, 4, dropout=0.5)(inputs, inputs)
        ]
        self.model, self.generator = keras.Model(inputs, outputs), tf.random.Generator.from_seed(1)
        self.traced = tf.function(self._traced)

    def _traced(self):
        drawn = self.model(tf.reshape(tf.range(96.0) / 96, (2, 3, 16)), training=True)
        drawn += [self.generator.normal([4]), tf.random.get_global_generator().normal([4])]
        return drawn + ([keras.random.normal([4])] if KERAS_3 else [])

    def draw(self):
        return [
            digest([value]) for value in (*self.traced(), tf.random.normal([4]), keras.initializers.RandomNormal()([4]))
        ]


def tracked():
    with dist_repro.shared("setup"):
        sources = Sources()
    track(model=sources.model, generator=sources.generator)
    return sources


def all_differ(first, second):
    return all(a != b for a, b in zip(first, second))


def test_steps_key_every_source_without_a_retrace(tmp_path):
    def steps(seed, noisy):
        dist_repro.init(seed)
        sources, seen = tracked(), []
        run = Run(tmp_path, {"model": sources.model, "generator": sources.generator})
        for _ in range(3):
            with run.step():
                seen.append(sources.draw())
            if noisy:
                sources.draw()
        assert sources.traced.experimental_get_tracing_count() == 1
        return seen

    first = steps(1, False)
    assert steps(1, True) == first
    assert (
        all_differ(first[0], first[1]) and all_differ(first[1], first[2]) and all_differ(first[0], steps(2, False)[0])
    )


def test_isolation_shared_and_gathered_state_cover_every_source():
    sources = tracked()
    sources.draw()
    state = json.loads(json.dumps(dist_repro.gather_rng_state()))
    with dist_repro.isolate_rng():
        isolated = sources.draw()
    with dist_repro.shared("noise"):
        common = sources.draw()
    assert sources.draw() == isolated
    assert all_differ(common, isolated) and all_differ(sources.draw(), isolated)

    dist_repro.init(11)
    with pytest.raises(ReproError, match=r"not tracked here.*track\(\)"):
        dist_repro.restore_rng_state(state)
    sources = tracked()
    with dist_repro.shared("noise"):
        assert sources.draw() == common
    dist_repro.restore_rng_state(state)
    assert sources.draw() == isolated


def test_a_users_own_set_seed_is_isolated_too():
    tf.random.set_seed(3)
    with dist_repro.isolate_rng():
        inside = tf.random.normal([4]).numpy()
    assert np.array_equal(tf.random.normal([4]), inside)


def test_a_stream_inside_a_traced_function_is_refused():
    def body():
        with dist_repro.shared("noise"):
            pass

    with pytest.raises(ReproError, match=r"inside a tf\.function"):
        tf.function(body, autograph=False)()


def test_tensorflow_before_or_after_init():
    report = """
        import os
        from dist_repro.tensorflow import private
        assert not private.started()
        tf.config.set_visible_devices([], "GPU")
        assert os.environ["TF_DETERMINISTIC_OPS"] == os.environ["TF_CUDNN_DETERMINISTIC"] == "1"
        found = dist_repro.environment()
        assert found["tensorflow.op_determinism"] and found["tensorflow.intra_op_threads"] == 2
        assert found["tensorflow.onednn"] == (os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1")
        print("drew", float(tf.random.normal([])), float(tf.random.get_global_generator().normal([])))
        dist_repro.set_deterministic(False)
        assert not private.op_determinism() and "TF_DETERMINISTIC_OPS" not in os.environ
    """
    imports, init = "\n        import tensorflow as tf", "\n        import dist_repro; dist_repro.init(5, threads=2)"
    runs = [
        python(order + report, env={"TF_ENABLE_ONEDNN_OPTS": on, "TF_DETERMINISTIC_OPS": None})
        for on, order in enumerate([imports + init, init + imports])
    ]
    first, second = (process.finish().partition("drew")[2].splitlines()[0] for process in runs)
    assert first == second != ""


def test_an_init_too_late_for_the_threads_is_refused():
    output = python("import tensorflow as tf, dist_repro; tf.constant(1); dist_repro.init(1)").finish(succeeds=False)
    assert "ReproError: TensorFlow has already run an op" in output


def test_v1_graphs_are_seeded():
    python("""
        import tensorflow as tf, dist_repro
        v1 = tf.compat.v1
        v1.disable_eager_execution()

        def draws(seed):
            v1.reset_default_graph()
            dist_repro.init(seed)
            default = tf.random.normal([2])
            with tf.Graph().as_default() as graph, dist_repro.shared("graph"):
                own = tf.random.normal([2])
            return v1.Session().run(default).tolist(), v1.Session(graph=graph).run(own).tolist()

        assert draws(1) == draws(1)
        assert all(a != b for a, b in zip(draws(1), draws(2)))
    """).finish()
