"""Two hosts with a network between them and no shared files."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.harness import files
from tests.harness.processes import ROOT, Process, forking, free_port, script

pytestmark = pytest.mark.only_in("launchers")

JOB = """
    import json, os, sys, time
    import torch.distributed as dist
    from tests.torch.training import Job

    def at(point, step):
        if str(step) == sys.argv[1]:
            print("waiting to be killed", flush=True)
            time.sleep(999)

    dist.init_process_group("gloo")
    job = Job("run", save_every=2)
    start, result = job.run.resume(), job.train(at)
    with open(f"result-{dist.get_rank()}", "w") as file:
        json.dump([start, result], file)
    dist.destroy_process_group()
"""


class Host(NamedTuple):
    prefix: list
    address: str
    interface: str


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True)


@contextmanager
def two_hosts():
    """Network namespaces joined by a veth pair. Where those are not allowed, both hosts are on loopback."""
    names = [f"repro-{os.getpid()}-{index}" for index in range(2)]
    assert shutil.which("ip") or not os.environ.get("CI"), "iproute2 is missing"
    if not shutil.which("ip") or ip("netns", "add", names[0]).returncode:
        yield [Host([], "127.0.0.1", "lo")] * 2
        return
    try:
        ip("netns", "add", names[1]).check_returncode()
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1]).check_returncode()
        hosts = [
            Host(["ip", "netns", "exec", name], f"10.77.0.{index + 1}", "wire") for index, name in enumerate(names)
        ]
        for name, host in zip(names, hosts):
            ip("-n", name, "address", "add", f"{host.address}/24", "dev", "wire").check_returncode()
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up").check_returncode()
        yield hosts
    finally:
        for name in names:
            ip("netns", "delete", name)


def test_killed_and_resumed_also_with_node_ranks_swapped(tmp_path):
    job = script(tmp_path, JOB)

    def launch(folder, order, stop):
        """Host 0 has two ranks and host 1 has one. `order` lists them by node rank."""
        processes, port = [], free_port()
        for node_rank, index in enumerate(order):
            (home := tmp_path / folder / f"host{index}").mkdir(parents=True, exist_ok=True)
            variables = {"NODES": 2, "NODE_RANK": node_rank, "RANKS": 2 - index, "MASTER_PORT": port, **forking()}
            variables.update(MASTER_ADDR=hosts[order[0]].address, GLOO_SOCKET_IFNAME=hosts[index].interface)
            command = [*hosts[index].prefix, ROOT / "launch" / "torchrun_nodes.sh", job, stop]
            processes.append(Process(command, variables, cwd=home))
        try:
            for process in processes:
                process.finish() if stop is None else process.wait_for("waiting to be killed")
        finally:
            for process in processes:
                process.kill()
        return [
            json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{folder}/*/result-*"), key=lambda p: p.name)
        ]

    with two_hosts() as hosts:
        straight = launch("straight", (0, 1), None)
        launch("killed", (0, 1), 3)
        launch("killed", (1, 0), 9)
        resumed = launch("killed", (0, 1), None)
    assert files.saved_steps(tmp_path / "killed" / "host1" / "run") == [4, 6, 8]
    assert len(straight) == 3
    assert resumed == [[8, result] for _, result in straight]
