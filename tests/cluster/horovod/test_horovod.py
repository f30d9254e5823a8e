"""Horovod on 3 ranks. MPICH's default algorithm hides fusion's effect, so these force the ring."""

import importlib
import os
import random
import sys
import time
from contextlib import ExitStack
from unittest import mock

import pytest

import dist_repro
from dist_repro.startup import fusion
from tests.cluster.horovod import training
from tests.harness.pool import Pool
from tests.harness.processes import Process, mpirun, script

RING = {
    "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": "ring",
    "HOROVOD_CYCLE_TIME": 15,
    "HOROVOD_FUSION_THRESHOLD": None,
    "HOROVOD_DISABLE_GROUP_FUSION": None,
}


def pool(framework, *, fused=False):
    def set_up():
        hvd = importlib.import_module(f"horovod.{framework}")
        if not fused:
            dist_repro.init(0)
        hvd.init()
        return hvd.rank()

    ranks = Pool(lambda: mpirun(3), 3, set_up, RING)
    yield ranks
    ranks.close()


@pytest.fixture(scope="module")
def ranks(request):
    """One pool at a time, because idle Horovod ranks keep polling."""
    yield from pool(request.param)


with_torch = pytest.mark.parametrize("ranks", ["torch"], indirect=True)
with_tensorflow = pytest.mark.parametrize("ranks", ["tensorflow"], indirect=True)


@pytest.fixture
def fused():
    yield from pool("torch", fused=True)


def five_runs_of_many_small_tensors(grouped=()):
    """How many results they had. `grouped` has the indices at which a group of four is sent, in place of a tensor."""
    import horovod.torch as hvd
    import torch

    delays, results = random.SystemRandom(), set()
    for _ in range(5):
        generator, handles = torch.Generator().manual_seed(hvd.rank()), []
        for index in range(60):
            time.sleep(delays.choice([0, 0, 0.002]))
            if index in grouped:
                handles.append(
                    hvd.grouped_allreduce_async(list(torch.randn(4, 101, generator=generator)), name=f"g{index}")
                )
            else:
                handles.append(hvd.allreduce_async(torch.randn(101, generator=generator), name=str(index)))
        results.add(b"".join(part.numpy().tobytes() for handle in handles for part in hvd.synchronize(handle)))
    return len(results)


@with_torch
@pytest.mark.parametrize("grouped", [(), range(0, 60, 2), range(60)], ids=["no groups", "half", "all"])
def test_uneven_delays_change_no_sum(ranks, grouped):
    assert ranks.run(five_runs_of_many_small_tensors, grouped) == [1] * 3


def test_with_fusion_they_do_and_init_refuses(fused):
    assert min(fused.run(five_runs_of_many_small_tensors)) > 1
    assert "before hvd.init(), or start the job with `dist-repro run" in fused.refusal(lambda: dist_repro.init(0))


def check(ranks, tmp_path, train):
    """`train(path)` saves at step 8 of 15, and returns where it started and how it ended."""
    straight = ranks.run(train, tmp_path / "a")
    assert ranks.run(train, tmp_path / "b") == straight
    assert ranks.run(train, tmp_path / "b") == [(8, result) for _, result in straight]


@with_torch
def test_torchs_distributed_optimizer(ranks, tmp_path):
    def train(path):
        import horovod.torch as hvd

        from tests.torch.training import Job

        def wrap(optimizer, model):
            return hvd.DistributedOptimizer(optimizer, model.named_parameters(), groups=2)

        job = Job(path, save_every=8, wrap_optimizer=wrap, workers=1)
        return job.run.resume(), job.train()

    check(ranks, tmp_path, train)


@pytest.mark.parametrize("ranks", ["torch", "tensorflow"], indirect=True)
def test_groups_are_fused_and_recorded_unless_the_saved_run_had_no_fusion(ranks, tmp_path, request):
    framework = request.node.callspec.params["ranks"]

    def train(name, *options, traced=True, fused=True):
        """What a resume changes in the process is undone, for the next test."""
        with mock.patch.dict(os.environ), ExitStack() as undo:
            undo.enter_context(mock.patch("dist_repro.startup.fusion.replace", patcher(undo)))
            if not traced and "horovod.tensorflow" in sys.modules:
                undo.enter_context(mock.patch("dist_repro.tensorflow.private.function_names", set))
            if not fused:
                fusion.keep_off({fusion.THRESHOLD: "0"})
            return training.train(framework, tmp_path / name, *options)

    def patcher(undo):
        return lambda *change: undo.enter_context(mock.patch.object(*change))

    def result(*options, **named):
        (agreed,) = set(ranks.run(lambda: train(*options, **named)))
        return agreed

    (_, unfused), (_, fused) = result("default", None), result("fused", "lists")
    assert fused != unfused
    result("parts", "lists", 3)
    assert "state['optimizer'] groups: 2 lists" in ranks.refusal(lambda: train("parts", 3))
    assert result("parts", "lists") == (3, fused)

    result("old", 1, 2, traced=False, fused=False)  # as release 58d009a saved every run
    if framework == "tensorflow":
        assert "HOROVOD_FUSION_THRESHOLD: 0 -> 134217728" in ranks.refusal(lambda: train("old", 1))
    assert result("old", 1, 4, traced=False)[0] == 2
    assert result("old", 1, traced=False) == (4, unfused)


@with_tensorflow
def test_the_distributed_gradient_tape(ranks, tmp_path):
    def train(path):
        import horovod.tensorflow as hvd
        import tensorflow as tf

        from tests.tensorflow.training import Job

        job, noise = Job(path, save_every=8), tf.function(lambda: tf.random.normal([]))
        update = tf.function(lambda x, y: job.update(x, y, lambda tape: hvd.DistributedGradientTape(tape, groups=2)))
        return job.start, job.loop(lambda x, y: update(x + noise(), y))

    check(ranks, tmp_path, train)


@with_tensorflow
def test_traced_ops_draw_alike_on_the_ranks_only_when_shared(ranks, tmp_path):
    def draw():
        import tensorflow as tf

        dist_repro.init(1)
        noise = tf.function(lambda: [tf.random.normal([]), tf.random.normal([], seed=1)])
        with dist_repro.Run(tmp_path, {}).step(), dist_repro.shared("noise"):
            common = tuple(map(float, noise()))
        return common, *map(float, noise())

    drawn = ranks.run(draw)
    assert len({one[0] for one in drawn}) == 1 and len({own for one in drawn for own in one[1:]}) == 6


@with_tensorflow
def test_keras_fit(ranks, tmp_path):
    def train(path):
        import horovod.tensorflow.keras as hvd
        from tensorflow import keras

        from tests.tensorflow.training import Job

        job = Job(path, save_every=8, optimizer=lambda: hvd.DistributedOptimizer(keras.optimizers.Adam()), metrics=[])
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.LearningRateWarmupCallback(0.01, warmup_epochs=2, steps_per_epoch=5),
        ]
        return job.start, job.fit(callbacks=callbacks)

    check(ranks, tmp_path, train)


@with_tensorflow
@pytest.mark.parametrize("legacy", [False, True])
def test_keras_fit_as_horovods_example_has_it(ranks, tmp_path, legacy):
    """Unequal first weights, a repeated pipeline with no shard, and a save that is due inside an accumulation."""

    def train():
        import horovod.tensorflow.keras as hvd
        from tensorflow import keras

        from tests.tensorflow.training import digest, network, samples

        dist_repro.init(3)
        model, data = network(), samples().repeat()
        adam = (keras.optimizers.legacy if legacy else keras.optimizers).Adam(0.01)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(hvd.DistributedOptimizer(adam, backward_passes_per_step=3), loss)
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.LearningRateWarmupCallback(0.01, warmup_epochs=3),
        ]
        run = dist_repro.Run(tmp_path, {"model": model, "optimizer": model.optimizer, "data": data}, save_every=8)
        start = run.resume()
        dist_repro.tensorflow.fit(run, model, data, epochs=3, steps_per_epoch=5, callbacks=callbacks, verbose=0)
        return start, digest(model.trainable_weights)

    ((_, straight),) = set(ranks.run(train))
    assert ranks.run(train) == [(9, straight)] * 3


@with_tensorflow
def test_unequal_weights_that_no_broadcast_mends_are_refused(ranks, tmp_path):
    def train():
        from tests.tensorflow.training import network

        dist_repro.init(3)
        model = network()
        list(dist_repro.Run(tmp_path, {"model": model}).steps(3))

    assert "the initial weights of state['model']" in ranks.refusal(train)


@with_tensorflow
def test_the_elastic_loop_at_a_fixed_size(ranks, tmp_path):
    def train(path, failures):
        import horovod.tensorflow as hvd
        import tensorflow as tf
        from horovod.common.elastic import run_fn
        from horovod.common.exceptions import HorovodInternalError

        from tests.tensorflow.training import Job

        job = Job(path, save_every=4)
        update = tf.function(lambda x, y: job.update(x, y, hvd.DistributedGradientTape))

        def step(x, y):
            if job.run.steps_done in failures:
                failures.remove(job.run.steps_done)
                raise HorovodInternalError
            update(x, y)

        def attempt(state):
            job.run.resume()
            return job.loop(step)

        state = hvd.elastic.TensorFlowKerasState(job.model, job.optimizer)
        return run_fn(attempt, lambda: None)(state)  # hvd.elastic.run, but MPI cannot be started a second time

    assert ranks.run(train, tmp_path / "a", [6, 13]) == ranks.run(train, tmp_path / "b", [])


def test_devices_can_be_chosen_after_init_also_if_one_rank_has_started_tensorflow(tmp_path):
    code = """
        import horovod.tensorflow as hvd
        import tensorflow as tf
        import dist_repro
        hvd.init()
        job = dist_repro.init(1)
        assert job.backend == "horovod"
        if job.rank == 0:
            tf.constant(0)
        assert dist_repro.init(2).seed == 2
        if job.rank:
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
            assert len(tf.config.list_logical_devices()) == 2
        assert hvd.allreduce(tf.constant(1), op=hvd.Sum) == len(dist_repro.gather_rng_state()["ranks"]) == 2
    """
    Process([*mpirun(2), script(tmp_path, code)]).finish()


def test_init_starts_horovod_itself_where_there_is_no_mpi4py(tmp_path):
    code = """
        import sys
        sys.modules["mpi4py"] = None
        import horovod.torch as hvd
        import dist_repro
        job = dist_repro.init(1)
        hvd.init()
        assert (job.backend, job.rank, job.world_size) == ("horovod", hvd.rank(), 2)
        assert len(dist_repro.gather_rng_state()["ranks"]) == 2
    """
    Process([*mpirun(2), script(tmp_path, code)]).finish()
