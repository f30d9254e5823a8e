"""A node really leaves and returns, and nobody does anything about it."""

import json
import re

import psutil
import pytest

from tests.harness.processes import ROOT, Process, eventually, forking, free_port, script

#: A second node that misses the first rendezvous makes torchrun start the ranks again. Until then they do nothing.
GATE = """
    import os, sys, time
    while os.environ["WORLD_SIZE"] == "2" and not os.path.exists(os.path.join(os.path.dirname(__file__), "both came")):
        time.sleep(0.05)
"""
EXAMPLE = """
    import runpy
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
JOB = """
    import json, sys, time
    from pathlib import Path
    import dist_repro
    from tests.torch.virtual.loops import plain

    def at(step):
        processes = dist_repro.current().world_size
        print(f"step {step} on {processes};", flush=True)
        while (step, processes) in ((5, 3), (9, 2)) and not Path(sys.argv[1], f"past {step}").exists():
            time.sleep(0.05)  # the test is about to take the node away, or bring it back

    Path(sys.argv[1], "result").write_text(json.dumps(plain(sys.argv[1], at=at)))
"""


def await_rendezvous(host):
    connections = psutil.Process(host.popen.pid).net_connections
    eventually(lambda: any(one.status == "LISTEN" for one in connections()), lambda: host.output)


@pytest.mark.only_in("launchers")
def test_a_node_leaves_and_returns(tmp_path):
    from tests.torch.virtual.loops import plain

    rendezvous, job = f"127.0.0.1:{free_port()}", script(tmp_path, GATE + JOB)

    def node(ranks):
        variables = {"NODES": "1:2", "RENDEZVOUS": rendezvous, "JOB": "test", "RANKS": ranks, "WAIT_FOR_MORE": 5}
        launcher = [ROOT / "launch" / "torchrun_elastic.sh", "--local-addr=127.0.0.1"]
        return Process([*launcher, job, tmp_path], {**variables, **forking()})

    nodes = [node(2)]
    try:
        await_rendezvous(nodes[0])
        nodes.append(node(1))
        nodes[0].wait_for("step 5 on 3;")
        (tmp_path / "both came").touch()
        nodes[1].kill()
        (tmp_path / "past 5").touch()
        nodes[0].wait_for("step 9 on 2;")
        nodes.append(node(1))
        assert "step 8 on 3;" in nodes[2].finish()
        assert "step 4 on 2;" in nodes[0].finish()
    finally:
        for process in nodes:
            process.kill()
    assert (tmp_path / "result").read_text() == json.dumps(plain(tmp_path / "straight"))


@pytest.mark.only_in("launchers")
def test_the_sharded_example_loses_a_node(tmp_path):
    rendezvous = f"127.0.0.1:{free_port()}"
    example = [script(tmp_path, GATE + EXAMPLE), ROOT / "examples" / "sharded.py", "--epochs=8"]

    def node(ranks, name="run", nodes="1:2"):
        variables = {"NODES": nodes, "RENDEZVOUS": rendezvous, "JOB": name, "RANKS": ranks, "WAIT_FOR_MORE": 5}
        launcher = [ROOT / "launch" / "torchrun_elastic.sh", "--local-addr=127.0.0.1"]
        return Process([*launcher, *example, tmp_path / name], {**variables, **forking()})

    nodes = [node(2)]
    try:
        await_rendezvous(nodes[0])
        nodes.append(node(1))
        eventually(lambda: any(" on 3;" in one.output for one in nodes), lambda: nodes[0].output)
        (tmp_path / "both came").touch()
        nodes[1].kill()
        output = nodes[0].finish()
        nodes.append(node(1, "straight", "1"))
        (weights,) = re.findall(r"weights \w+", nodes[2].finish())
    finally:
        for process in nodes:
            process.kill()
    assert "step 23 on 2;" in output and weights in output
