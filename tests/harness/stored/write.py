"""Writes the stored runs from the release's source, into a folder that does not have them yet.

    .venv/bin/python -m tests.harness.stored.write torch FOLDER
    .venv/bin/python -m tests.harness.stored.write trainers FOLDER
    .venv-tensorflow/bin/python -m tests.harness.stored.write keras FOLDER
    .venv-oldest/bin/python -m tests.harness.stored.write keras FOLDER

Never replace a stored run because today's code cannot open it: users have such runs too.
"""

import getpass
import json
import re
import socket
import sys
import tempfile
from pathlib import Path
from shutil import copytree, ignore_patterns

from tests.harness.processes import ROOT, forked, forking, torchrun
from tests.harness.release import released_ranks
from tests.harness.stored.runs import RELEASE, STOPPED
from tests.harness.torch_ranks import join_group

#: A resume reads none of these, and they name a host or a path.
LEFT_OUT = ignore_patterns("*lock", "training_args.bin")


def torch():
    from tests.harness.stored import torch_jobs

    names = "ddp", "limited", "iterable", "virtual", "fsdp2", "own_checkpoint"
    ranks = released_ranks(RELEASE, lambda: forked(3), 3, join_group)
    return ranks, {name: getattr(torch_jobs, name) for name in names}


def trainers():
    from tests.harness.stored.trainer_jobs import hugging_face, lightning

    modules = forking("lightning.pytorch", "transformers.trainer")
    ranks = released_ranks(RELEASE, lambda: torchrun(3), 3, join_group, {**modules, "HF_HUB_OFFLINE": 1})
    return ranks, {"lightning": lightning, "hugging_face": hugging_face}


def keras():
    from tests.harness.stored.keras_job import NAME, keras_fit

    return released_ranks(RELEASE, lambda: [sys.executable], 1, lambda: 0), {NAME: keras_fit}


def as_a_script(job, path, stop=None):
    sys.argv = ["train.py"]  # a run records its command line
    return job(path, stop=stop)


def require_no_rounding(text):
    """A rounded result would use all of its bits."""
    assert (float(text) * 2**20).is_integer(), f"{text} may have been rounded"


def require_anonymous(folder):
    private = str(ROOT), sys.prefix, tempfile.gettempdir(), socket.gethostname(), getpass.getuser()
    # Whole words only, since base64 holds any short name by chance.
    pattern = re.compile(rf"(?<![\w+/])({'|'.join(map(re.escape, private))})(?![\w+]|/[\w+/]{{60}})".encode())
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not pattern.search(file.read_bytes()), f"{file} names this machine"


def write(group, folder):
    pool, jobs = {"torch": torch, "trainers": trainers, "keras": keras}[group]()
    with tempfile.TemporaryDirectory() as scratch, pool as ranks:
        for name, job in jobs.items():
            results = json.dumps(ranks.run(as_a_script, job, Path(scratch, f"{name}-unbroken")))
            json.loads(results, parse_float=require_no_rounding)
            outcomes = ranks.outcomes(as_a_script, job, Path(scratch, name), STOPPED)
            assert all(outcome.error and outcome.error[0] == "Stop" for outcome in outcomes), outcomes
            require_anonymous(copytree(Path(scratch, name), folder / name, ignore=LEFT_OUT))
            (folder / f"{name}.json").write_text(results + "\n")


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
