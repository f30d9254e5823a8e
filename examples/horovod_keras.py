"""The model of tensorflow_loop.py with Keras's `fit` and Horovod.

RANKS=3 launch/horovodrun.sh examples/horovod_keras.py runs/horovod-keras
"""

import sys

import horovod.tensorflow.keras as hvd
from tensorflow import keras
from tensorflow_loop import add_noise, build_model, report, split_digits

import dist_repro
from dist_repro.tensorflow import Batches, fit


def main(path):
    job = dist_repro.init(1234)  # first, so that timing does not decide which tensors Horovod fuses
    hvd.init()
    with dist_repro.shared("setup"):  # equal weights everywhere, so nothing needs a broadcast
        train, held_out = split_digits()
        model = build_model()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(5e-3), groups=2)  # each group travels in one buffer
    model.compile(optimizer, "sparse_categorical_crossentropy")
    data = Batches(train, batch_size=16, shuffle=True, map=add_noise)

    run = dist_repro.Run(path, {"model": model, "optimizer": model.optimizer, "data": data}, save_every=35)
    if run.resume() and job.rank == 0:
        print(f"resumed at step {run.steps_done}")
    # Averaging first gives every rank the same loss to react to.
    callbacks = [hvd.callbacks.MetricAverageCallback(), keras.callbacks.ReduceLROnPlateau("loss", patience=1)]
    fit(run, model, data, epochs=4, callbacks=callbacks, verbose=2 if job.rank == 0 else 0)
    run.save()
    if job.rank == 0:
        report(model, held_out)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
