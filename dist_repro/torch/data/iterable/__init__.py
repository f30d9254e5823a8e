"""Reads iterable datasets, in logical shards.

Every item comes once, and all ranks get equally many batches. A rank that runs out borrows batches from the others,
and the last batches are cut smaller so that every rank gets one. `drop_last=True` drops short batches, and final ones
that are too few for all ranks. The ranks talk every four batches, and at every batch while one borrows. Each reads
about five batches ahead, or more if there are fewer shards than ranks. Borrowed batches are pickled, and pass through
rank 0.

A checkpoint holds each shard's count of batches, and a fingerprint of its next two. The dataset's own state is used
only if it reproduces those two batches and their random draws. If it does not, as when it leaves out a shuffle buffer,
the shard is replayed without collating. If that gives other batches too, the data has changed, and the resume raises.
With virtual ranks, shards are always replayed. After a change of the shards that `exact=False` accepts, the epoch
starts again.

A Hugging Face dataset is split by its files, by default into at most 8 shards for each rank, and each open shard has
its own shuffle buffer. After `skip` or `take` it stays one shard, since splitting it would select other items. A
WebDataset's own splitters are replaced, and its shuffles and its resampling get their seeds from ours.

To catch a dataset that takes its own rank's share without saying so, the loader reads two items when it is made, or the
names of a WebDataset's files, and a `Run` raises if they differ between ranks.
"""
