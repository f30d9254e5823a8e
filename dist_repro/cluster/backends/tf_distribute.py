"""The backend for MultiWorkerMirroredStrategy, over TensorFlow's collectives on each worker's CPU."""

from __future__ import annotations

import itertools
from typing import Callable

import numpy as np
import tensorflow as tf

from dist_repro.cluster.backends.blocking import CollectiveTransport, Words
from dist_repro.cluster.launchers import Launch
from dist_repro.tensorflow import private

# Strategies count their own groups and calls upward from small numbers.
_GROUP = 1 << 30
_instances = itertools.count(1 << 30)


class StrategyTransport(CollectiveTransport):
    def __init__(self, place: Launch, timeout: float) -> None:
        super().__init__(timeout)
        self.rank, self.world_size = place.rank, place.world_size
        if not private.has_collective_server():
            # Only a strategy starts the workers' servers. The user's own strategy later reuses them.
            self._strategy = self._in_time("init()", tf.distribute.MultiWorkerMirroredStrategy)
        task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        self._device = f"/job:{task.task_type}/replica:0/task:{task.task_id}/device:CPU:0"

    def _run(self, operation: Callable[..., tf.Tensor], **options: object) -> Words:
        with private.eager_mode(), tf.device(self._device):
            keys = {"group_size": self.world_size, "group_key": _GROUP, "instance_key": next(_instances)}
            return np.asarray(operation(**keys, **options))

    def _all_gather(self, words: Words) -> Words:
        # TensorFlow orders the members by device name, which from 11 workers on is not by rank.
        labelled = np.concatenate([np.array([self.rank], np.int32), words])
        rows = self._run(tf.raw_ops.CollectiveGatherV2, input=labelled, ordering_token=[]).reshape(self.world_size, -1)
        return rows[np.argsort(rows[:, 0]), 1:].reshape(-1)

    def _broadcast(self, words: Words, root: int) -> Words:
        if self.rank == root:
            return self._run(tf.raw_ops.CollectiveBcastSendV2, input=words)
        return self._run(tf.raw_ops.CollectiveBcastRecvV2, shape=[words.size], T=tf.int32)
