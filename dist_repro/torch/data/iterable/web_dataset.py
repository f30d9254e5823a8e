"""Cuts a WebDataset pipeline into logical shards."""

from __future__ import annotations

import copy
import functools
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any

from dist_repro.rng import derivations, keys
from dist_repro.torch.data import samplers
from dist_repro.torch.data.iterable.splitting import Splitter


def _every_nth(index: int, count: int, source: Any) -> Iterator[Any]:
    return itertools.islice(source, index, None, count)


class WebDatasetSplitter(Splitter):
    """Its own splitting stages are replaced, and so are its shuffles' seeds, which come from the clock."""

    def _examine(self) -> str:
        source = self._dataset.pipeline[0]
        self._resampled = type(source).__name__ == "ResampledShards"
        urls = getattr(source, "urls", None)
        self.limit = len(urls) if urls else 1
        return samplers.digest([str(url).rpartition("/")[2] for url in urls or ()])

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Any, None]:
        wds = sys.modules["webdataset"]
        splitters = (wds.split_by_node, wds.split_by_worker, wds.single_node_only)
        stages = self._dataset.pipeline
        cut = next((place for place, stage in enumerate(stages) if stage in splitters), 1)
        pipeline: list[Any] = []
        for place, stage in enumerate(stages):
            # Up to the cut all shards must see one order.
            own = place >= cut or self._resampled
            if place == cut and not self._resampled:
                pipeline.append(functools.partial(_every_nth, index, count))
            if stage not in splitters:
                pipeline.append(
                    self._seeded(
                        stage, keys.integer(derivations.pipeline_stage(stream, place, index if own else None), 63)
                    )
                )
        dataset = copy.copy(self._dataset)
        dataset.pipeline = pipeline
        return dataset, None

    @staticmethod
    def _seeded(stage: Any, seed: int) -> Any:
        kind = type(stage).__name__
        if getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle":
            options = {**stage.kw, "seed": None, "rng": random.Random(seed)}
            return functools.partial(_call_filter, stage.f, stage.args, options)
        if kind not in ("detshuffle", "ResampledShards", "SimpleShardList"):
            return stage
        stage = copy.copy(stage)
        if stage.seed is not None:
            stage.seed = seed
        if kind == "ResampledShards":
            stage.deterministic, stage.worker_seed = True, int
        return stage


def _call_filter(function: Any, args: Any, options: Any, source: Any) -> Any:
    return function(source, *args, **options)
