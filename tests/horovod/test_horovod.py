"""Horovod on 3 ranks. MPICH's default algorithm hides fusion's effect, so these force the ring."""

import importlib
import random
import time

import pytest

import dist_repro
from tests.harness.pool import Pool
from tests.harness.processes import Process, mpirun, script

RING = {"MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": "ring", "HOROVOD_FUSION_THRESHOLD": None}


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


def five_runs_of_many_small_tensors():
    import horovod.torch as hvd
    import torch

    delays, results = random.SystemRandom(), set()
    for _ in range(5):
        generator, handles = torch.Generator().manual_seed(hvd.rank()), []
        for index in range(60):
            time.sleep(delays.choice([0, 0, 0.002]))
            handles.append(hvd.allreduce_async(torch.randn(101, generator=generator), name=str(index)))
        results.add(b"".join(hvd.synchronize(handle).numpy().tobytes() for handle in handles))
    return len(results)


@with_torch
def test_uneven_delays_change_no_sum(ranks):
    assert ranks.run(five_runs_of_many_small_tensors) == [1] * 3


def test_with_fusion_they_do_and_init_says_so(fused):
    assert min(fused.run(five_runs_of_many_small_tensors)) > 1
    _, warning = fused.warned(lambda: dist_repro.init(0))
    assert "before hvd.init(), or export HOROVOD_FUSION_THRESHOLD=0" in warning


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
            return hvd.DistributedOptimizer(optimizer, model.named_parameters())

        job = Job(path, save_every=8, wrap_optimizer=wrap, workers=1)
        return job.run.resume(), job.train()

    check(ranks, tmp_path, train)


@with_tensorflow
def test_the_distributed_gradient_tape(ranks, tmp_path):
    def train(path):
        import horovod.tensorflow as hvd
        import tensorflow as tf

        from tests.tensorflow.training import Job

        job = Job(path, save_every=8)
        update = tf.function(lambda x, y: job.update(x, y, hvd.DistributedGradientTape))
        return job.start, job.loop(update)

    check(ranks, tmp_path, train)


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
