"""Runs a step that was written for real ranks on virtual ones. Both trainers build on it.

Each virtual rank has its own copy of the numbers, tensors, containers and generators that the step changes in the
model, the trainer and the callbacks. Hooks between steps run once on each process. They see virtual rank 0's
attributes, and what they assign holds for all virtual ranks. Lightning's batch hooks get a copy of rank 0's batch.

The weights are those of the same trainer with dist_repro on as many real ranks, except in these cases:

- Lightning's `accumulate_grad_batches`: we add the ranks' gradients after each batch, and DDP after the last.
- An iterable dataset or a `DistributedSampler` under Lightning: we divide the data, and Lightning does not.
- An evaluation steers training: real ranks pad the held-out data.
- A hook draws random numbers, or works on a value that differs between ranks: it runs once, and not for each rank.
- FSDP2, or `all_reduce` in a step: the norm for clipping and the sum have a fixed order.
"""
