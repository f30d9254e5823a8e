"""A small job with Horovod's `DistributedOptimizer`, in either framework."""

import numpy as np

import dist_repro


def _torch(groups):
    import horovod.torch as hvd
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(33, 33) for _ in range(3)))
    if groups == "lists":
        groups = [list(layer.parameters()) for layer in model[:2]]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), groups=groups)

    def update():
        optimizer.zero_grad()
        model(torch.randn(4, 33)).square().mean().backward()
        optimizer.step()

    return model, optimizer, update, lambda: [weight.detach() for weight in model.parameters()]


def _tensorflow(groups):
    import horovod.tensorflow.keras as hvd
    import tensorflow as tf
    from tensorflow import keras

    model = keras.Sequential([keras.Input((33,)), *(keras.layers.Dense(33) for _ in range(3))])
    if groups == "lists":
        groups = [layer.weights for layer in model.layers[:2]]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), groups=groups)

    @tf.function(autograph=False)
    def update(x):
        optimizer.minimize(lambda: tf.reduce_mean(model(x) ** 2), model.weights)

    return model, optimizer, lambda: update(tf.random.normal([4, 33])), model.get_weights


def train(framework, path, groups, stop=6):
    dist_repro.init(1)
    with dist_repro.shared("setup"):
        model, optimizer, update, weights = (_torch if framework == "torch" else _tensorflow)(groups)
    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer})
    start = run.resume()
    for _ in run.steps(stop):
        update()
    run.save()
    run.close()
    return start, b"".join(np.asarray(weight).tobytes() for weight in weights())
