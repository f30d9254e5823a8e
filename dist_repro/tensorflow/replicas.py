"""Hands a process's batches to the replicas of a strategy."""

from __future__ import annotations

import tensorflow as tf


def local_count(strategy: tf.distribute.Strategy) -> int:
    return len(strategy.extended.worker_devices) if strategy.num_replicas_in_sync > 1 else 1


def split(strategy: tf.distribute.Strategy, batch: object) -> object:
    """Even slices for this process's replicas."""
    count = local_count(strategy)
    if count == 1:
        return batch
    size = tf.shape(tf.nest.flatten(batch)[0])[0]

    def slices(context: tf.distribute.experimental.ValueContext) -> object:
        replica = context.replica_id_in_sync_group % count
        return tf.nest.map_structure(lambda rows: rows[size * replica // count : size * (replica + 1) // count], batch)

    return strategy.experimental_distribute_values_from_function(slices)


def as_they_are(
    strategy: tf.distribute.Strategy, dataset: tf.data.Dataset
) -> tf.data.Dataset | tf.distribute.DistributedDataset:
    """Keep a strategy from sharding and rebatching a dataset. Each replica takes the next batch."""
    if strategy.num_replicas_in_sync == 1:
        return dataset
    return strategy.distribute_datasets_from_function(lambda _: dataset)


def has_several_workers(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.num_replicas_in_sync > local_count(strategy))
