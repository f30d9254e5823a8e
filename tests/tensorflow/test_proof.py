"""The trace and `verify` on TensorFlow."""

import sys

import pytest
import tensorflow as tf
from tensorflow import keras

from tests.harness.cli import diff, edited, found, verify
from tests.tensorflow.training import Job

JOB = """
import sys
import dist_repro
dist_repro.init(1)
import tensorflow as tf

weights = tf.Variable(tf.zeros(4))

@tf.function
def update():
    weights.assign_add(tf.random.normal([4]))

run = dist_repro.Run(sys.argv[1], {"weights": weights})
run.resume()
for _ in run.steps(12):
    update()
"""


@pytest.mark.only_in("tensorflow")
def test_verify_finds_a_traced_random_op_exact(tmp_path):
    report = verify("--", sys.executable, edited(tmp_path, JOB), tmp_path / "run")
    assert {check["verdict"] for check in report["checks"]} == {"exact"}


def test_a_loop_traces_batches_and_logged_tensors(tmp_path):
    for name, factor in [("a", 1), ("b", 1), ("c", -3)]:
        job = Job(tmp_path / name, save_every=3)
        for x, y in job.run.steps(job.data):
            job.update(x * (factor if job.run.steps_done == 3 else 1), y)
            job.run.log(norm=tf.norm(job.model.trainable_variables[0]))
    assert diff(tmp_path / "a", tmp_path / "b")["verdict"] == "identical"
    assert found(diff(tmp_path / "a", tmp_path / "c"))[:3] == (3, [0], "logged")


def test_fit_logs_its_loss_by_itself(tmp_path):
    for rate in ("0.01", "0.02"):
        Job(tmp_path / rate, optimizer=lambda rate=rate: keras.optimizers.SGD(float(rate)), metrics=[]).fit(epochs=1)
    report = diff(tmp_path / "0.01", tmp_path / "0.02")
    assert (found(report)[:3], report["first_difference"]["names"]) == ((1, [0], "logged"), ["loss"])


STOCK = """
import sys
import numpy as np
from tensorflow import keras

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x, backup = np.random.rand(12, 3), keras.callbacks.BackupAndRestore(sys.argv[1] + "/backup")
model.fit(x, x[:, 0], batch_size=3, epochs=3, shuffle=False, callbacks=[backup], verbose=0)
"""


def test_verify_on_an_unchanged_fit_finds_that_its_backup_loses_the_dropout(tmp_path):
    report = verify("--", sys.executable, edited(tmp_path, STOCK), "{dir}")
    assert [check["verdict"] for check in report["checks"]] == ["exact", "exact", "not exact"]
    assert found(report) == (4, [0], "generators", "generators")
    assert "dist_repro.Run(folder, dict(model=model))" in report["first_difference"]["explanation"]
    advice = [
        ("keras.utils.set_random_seed(0)", "import dist_repro; dist_repro.init(0)"),
        ("model.fit(", "run = dist_repro.Run(sys.argv[1], dict(model=model)); run.resume()\nFIT(run, model, "),
        ("FIT", "dist_repro.tensorflow.fit"),
        ("callbacks=[backup], ", ""),
    ]
    assert verify("--kill-at=6", "--", sys.executable, edited(tmp_path, STOCK, *advice), "{dir}")["verdict"] == "exact"
