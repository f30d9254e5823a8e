"""A real SLURM cluster of one node, on loopback, in a folder of its own."""

import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness.processes import Process, eventually, forking, free_port

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
KillWait=20
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """A function that runs one of SLURM's commands and returns its output."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        ports = {"controller_port": free_port(), "node_port": free_port()}
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host, user=getpass.getuser(), **ports))
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(128))
        variables = {"SLURM_CONF": str(home / "slurm.conf")}
        paths = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        daemons = [Process(["munged", "--foreground", "--force", *(f"--{o}={home / n}" for o, n in paths.items())])]

        def command(*arguments):
            return Process(arguments, {**variables, **forking()}).finish()

        try:
            eventually((home / "munge.socket").exists, lambda: daemons[0].output)
            daemons += [Process([daemon, "-D"], variables) for daemon in ("slurmctld", "slurmd")]
            eventually(lambda: "idle" in command("sinfo"), lambda: "".join(daemon.output for daemon in daemons))
            yield command
        finally:
            subprocess.run(["scancel", "--partition=all"], env={**os.environ, **variables}, capture_output=True)
            try:  # a job's own helper processes would outlive the daemons
                eventually(lambda: not command("squeue", "--noheader"), lambda: command("squeue"))
            finally:
                for daemon in reversed(daemons):
                    daemon.kill()
