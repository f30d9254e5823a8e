"""Jobs that have SLURM send them its warning in their first launch. Usage: jobs.py KIND FOLDER [SCANCEL'S OPTIONS]"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist

import dist_repro
from tests.torch.training import Job

kind, folder, warning = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
warned = bool(warning) and "SLURM_RESTART_COUNT" not in os.environ


def in_step(step):
    if warned and step == 2 and dist.get_rank() == 0:
        # scancel is a process of the job too, so the warning may reach it before it exits.
        deaf = ["bash", "-c", 'trap "" USR1 USR2 TERM; exec "$@"', "bash"]
        subprocess.run([*deaf, "scancel", *warning, os.environ["SLURM_JOB_ID"]], check=True)
    if warned and step >= 2:
        time.sleep(2)  # so that the job is still training when it is stopped
    os.environ.setdefault("FIRST_STEP", str(step))  # a resume would put a variable back


def with_a_run():
    dist.init_process_group("gloo")
    job = Job(folder)
    return job.train(lambda point, step: point == "step" and in_step(step))["model"]


def with_lightning():
    from tests.integrations import jobs

    dist_repro.init(7)
    options = {"devices": 3, "strategy": "ddp", "default_root_dir": folder, "saving": {"every_n_epochs": 99}}
    return jobs.lightning(folder, in_step=in_step, **options)[0]


result = with_lightning() if kind == "lightning" else with_a_run()
if dist_repro.current().rank == 0:
    folder.with_suffix(".partial").write_text(f"{os.environ['FIRST_STEP']} {result}")
    folder.with_suffix(".partial").rename(folder.with_suffix(".result"))
