"""What tests share to start real processes cheaply.

- `pool.py` keeps ranks alive under a real launcher, so a test is a function that it sends to them.
- `torch_ranks.py` has such pools as fixtures, from `one` to `five`, for tests in any folder.
- With the variables of `processes.forking()`, the real torchrun forks its ranks from one import of torch. Leave them
  out where the order of imports matters, or where each rank needs its own hash seed.
- `legs.py` forks each launch of a job from a process that has imported torch, so it can die of a real signal.
- `preloaded.py` does the same for the commands that `verify` launches.
- `release.py` takes each earlier release from git history, so that it can begin a job that today's code finishes.
- `stored/write.py` writes the runs in tests/fixtures.

Every folder of tests needs an `__init__.py`. A script that tests run by its path must not stand beside a folder such as
`torch` or `trace`, which would hide the real module from it.
"""
