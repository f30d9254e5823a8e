"""Keras 3 on its other backends, and JAX. Each backend needs processes of its own."""

import pytest

import dist_repro
from tests.harness.pool import Pool
from tests.harness.processes import forking, python, torchrun


def join():
    import torch

    torch.distributed.init_process_group("gloo")
    return dist_repro.init(0).rank


@pytest.fixture(scope="module")
def on_torch():
    pool = Pool(lambda: torchrun(3), 3, join, {"KERAS_BACKEND": "torch", **forking()})
    yield pool
    pool.close()


def noisy_model():
    import keras

    keras.backend.clear_session()  # the names of weights count the layers that a process has made
    dist_repro.init(1)
    with dist_repro.shared("setup"):
        return keras.Sequential([keras.Input((4,)), keras.layers.GaussianNoise(1.0), keras.layers.Dense(1)])


def test_on_torch_ranks_draw_apart_and_resume(on_torch, tmp_path):
    def train():
        import keras
        import torch

        model = noisy_model()
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        run, seen = dist_repro.Run(tmp_path, {"model": wrapped, "optimizer": optimizer}, save_every=3), []
        run.resume()
        for _ in run.steps(5):
            optimizer.zero_grad()
            (loss := wrapped(torch.zeros(1, 4), training=True).square().sum()).backward()
            optimizer.step()
            with dist_repro.isolate_rng():
                ahead = float(keras.random.uniform(()))
            seen.append((loss.item(), float(keras.random.uniform(()))))
            assert ahead == seen[-1][1]
        return seen

    straight = on_torch.run(train)
    assert len({value for seen in straight for step in seen for value in step}) == 30
    assert on_torch.run(train) == straight


def test_the_control_without_a_run_has_one_noise_on_all_ranks(on_torch):
    def noise():
        import torch

        return noisy_model()(torch.zeros(1, 4), training=True).item()

    assert len(set(on_torch.run(noise))) == 1


def test_a_keras_optimizer_on_torch_is_refused(on_torch, tmp_path):
    def make():
        import keras

        dist_repro.Run(tmp_path, {"model": noisy_model(), "optimizer": keras.optimizers.Adam()})

    assert "Train them with torch.optim" in on_torch.refusal(make)


def test_jax_is_not_supported(tmp_path):
    code = """
        import sys, jax, keras, pytest, dist_repro
        dist_repro.init(1)
        assert dist_repro.environment()["jax"] == jax.__version__
        for value in (jax.numpy.ones(3), {"w": jax.numpy.ones(3)}, (jax.numpy.ones(3),), jax.random.key(0)):
            with pytest.raises(dist_repro.ReproError, match="JAX, which is not supported"):
                dist_repro.Run(sys.argv[1], {"parameters": value})
        with pytest.raises(dist_repro.ReproError, match="Keras's jax backend is not supported"):
            dist_repro.Run(sys.argv[1], {"model": keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])})
        run = dist_repro.Run(sys.argv[1], {}, save_every=2)
        straight = [float(keras.random.uniform(())) for _ in run.steps(3)]
        run.resume()
        assert [float(keras.random.uniform(())) for _ in run.steps(3)] == straight[2:]
    """
    python(code, tmp_path, env={"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}).finish()
