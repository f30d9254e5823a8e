"""Rank 0's work in a save, and any rank's in a resume, for a job of many ranks. The network is left out.

Each simulated rank has its own Python, NumPy and torch generators, and sends what a real one would.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

import dist_repro
from dist_repro.checkpoint import blobs, gathering, reading, tree_diff, writing
from dist_repro.checkpoint.contents import compact
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.checkpoint.store import Saved
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.cluster.group import Cluster
from dist_repro.cluster.transport import Alone
from dist_repro.rng import global_generators, keys
from dist_repro.state.registry import Registry
from dist_repro.storage.paths import folder_at


class Crowd(Alone):
    """The first gather brings each rank's patch. In the others, all ranks say what rank 0 says."""

    def __init__(self, by_rank):
        self.world_size, self._first = len(by_rank), [by_rank]

    def gather(self, data):
        return self._first.pop() if self._first else [data] * self.world_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16_384)
    count = parser.parse_args().ranks
    dist_repro.init(0)
    registry = Registry({"model": torch.nn.Linear(8, 8)}, ())
    first = registry.complete(registry.encode(encoder := Encoder()), encoder)
    by_rank = [b"[]"]
    for rank in range(1, count):
        global_generators.rekey(keys.key(0, "step", 0, rank))
        by_rank.append(compact(list(tree_diff.diff(first.tree, {**first.tree, "rng": dist_repro.get_rng_state()}))))

    with tempfile.TemporaryDirectory() as folder:
        store, cluster = store_in(folder_at(folder)), Cluster("simulated", Crowd(by_rank), 0)
        start = time.perf_counter()
        share = gathering.gather(cluster, "save", first.tree, first.blobs, ())
        manifest = Manifest(0, 0, count, None, first.tree["environment"])
        staged = writing.Staged(Saved(0), store.begin(Saved(0)))
        writing.Writing(cluster, store, staged, manifest, share, lambda: None).finish("save")
        saved = time.perf_counter()
        checkpoint = reading.open_checkpoint(folder)
        dist_repro.set_rng_state(checkpoint.tree(count - 1)["rng"])
        print(f"{count:,} ranks: save {saved - start:.2f} s, resume {time.perf_counter() - saved:.2f} s")
        for path in sorted(Path(checkpoint.where).iterdir()):
            print(f"{path.name.partition('-')[0]}: {path.stat().st_size:,} bytes")

    shards = [gathering.Record.of("shard-{}.safetensors", blobs.PIECE, b"%d" % rank) for rank in range(count)]
    manifest.files += shards
    print(f"manifest with a shard file for each rank: {len(manifest.serialize()):,} bytes")


if __name__ == "__main__":
    main()
