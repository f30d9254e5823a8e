import json
import sys

import pytest

import dist_repro
from dist_repro import ReproError
from dist_repro.cluster import launchers
from dist_repro.cluster.backends import selection
from tests.harness.processes import python

SRUN = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "SLURM_LOCALID": 0}


def tf_config(role="worker", index=1, **roles):
    return {
        "TF_CONFIG": json.dumps(
            {"cluster": roles or {"worker": ["a:1", "b:1"]}, "task": {"type": role, "index": index}}
        )
    }


@pytest.fixture
def export(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, None),  # a batch script without srun
        (SRUN, ("srun", 1, 2, 0)),
        ({**SRUN, "PMI_RANK": 1, "PMI_SIZE": 2}, ("srun", 1, 2, 0)),
        ({**SRUN, "RANK": 6, "WORLD_SIZE": 8}, ("torchrun", 6, 8, None)),
        ({**SRUN, "PMI_RANK": 2, "PMI_SIZE": 3, "MPI_LOCALRANKID": 2}, ("MPICH", 2, 3, 2)),
        ({**SRUN, "OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3}, ("Open MPI", 2, 3, None)),
        ({"HOROVOD_RANK": 3, "HOROVOD_SIZE": 4, "HOROVOD_LOCAL_RANK": 1}, ("horovodrun", 3, 4, 1)),
        ({**SRUN, **tf_config(chief=["c:1"], worker=["a:1", "b:1"])}, ("TF_CONFIG", 2, 3, None)),
        (tf_config("chief", 0, chief=["c:1"], worker=["a:1"]), ("TF_CONFIG", 0, 2, None)),
        ({"TF_CONFIG": "{}"}, None),
        ({"TF_CONFIG": '{"environment": "cloud"}'}, None),
        (tf_config("master", 0, master=["a:1"]), None),
        ({"PMI_RANK": 2, "PMI_SIZE": 4, **tf_config(index=0, worker=["a:1"])}, ("MPICH", 2, 4, None)),
        ({**SRUN, **tf_config("evaluator", 0, worker=["a:1"], evaluator=["b:1"])}, ("TF_CONFIG", 0, 1, 0)),
        ({**SRUN, "WORLD_SIZE": 2}, ("srun", 1, 2, 0)),
        ({"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": -1}, ("torchrun", 1, 2, None)),
    ],
)
def test_the_innermost_launcher_counts(export, variables, expected):
    export(variables)
    assert launchers.detect() == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TF_CONFIG": "{'cluster': 1}"}, "TF_CONFIG is not JSON"),
        ({"TF_CONFIG": "[]"}, "TF_CONFIG needs the objects"),
        (tf_config(index=2), "TF_CONFIG names the task 'worker' 2"),
        (tf_config(worker="a:1,b:1"), "TF_CONFIG does not list host:port"),
        (tf_config(worker=["a:1"], ps=["b:1"]), "TF_CONFIG has the role 'ps'"),
        ({"PMI_SIZE": 2, "PMI_RANK": "-1"}, "PMI_RANK is '-1'"),
        ({**SRUN, "WORLD_SIZE": 4}, "RANK is not set"),
        ({"RANK": 0, "WORLD_SIZE": 1, "PMI_RANK": 2, "PMI_SIZE": 4}, "MPICH has started 4 ranks"),
        ({"SLURM_STEP_NUM_TASKS": 2}, "SLURM_PROCID is not set"),
    ],
)
def test_a_malformed_variable_is_named(export, variables, message):
    export(variables)
    with pytest.raises(ReproError, match=message):
        dist_repro.init(1)


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("gpu[07-09,12],cpu1", "gpu07"), ("a,b", "a"), ("r[1-2]n[03,05]", "r1n03"), ("alone", "127.0.0.1")],
)
def test_srun_says_where_rank_0_is(export, nodes, host):
    export({"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": 1, "SLURM_STEP_ID": 2})
    assert launchers.master() == (host, 25_033)


def test_a_launcher_that_gives_no_size_is_not_taken_for_none(export, monkeypatch):
    export({"PALS_RANKID": 0})
    monkeypatch.setattr(selection, "_installed", lambda module: False)
    with pytest.raises(ReproError, match="PALS_RANKID is set"):
        dist_repro.init(1)


def test_several_ranks_without_a_transport_are_never_copies_of_rank_0(export, monkeypatch):
    export(SRUN)
    monkeypatch.setattr(selection, "_installed", lambda module: False)
    with pytest.raises(ReproError, match=r"srun announces 2 ranks.*pip install '\.\[mpi\]'.*MASTER_ADDR"):
        dist_repro.init(1)
    assert dist_repro.init(1, backend="single").world_size == 1


@pytest.mark.parametrize(("backend", "module"), selection._NEEDS.items())
def test_a_missing_extra_names_its_install_command(monkeypatch, backend, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ReproError, match=rf"pip install '\.\[{backend}\]'"):
        dist_repro.init(1, backend=backend)


@pytest.mark.parametrize("name", ["torch", "tensorflow"])
def test_a_missing_framework_names_its_install_command(name):
    code = f"import sys; sys.modules['{name}'] = None; import dist_repro.{name}"
    assert f"pip install '.[{name}]'" in python(code).finish(succeeds=False)
