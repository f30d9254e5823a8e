import re
import sys

import pytest

from tests.harness.processes import ROOT, Process, eventually, forking, free_port, script, torchrun

# One string, because torchrun unbuffers output and the ranks' words would interleave.
WHO = "import dist_repro; job = dist_repro.init(1); print(f'I am {job.rank} {job.world_size} {job.backend}')"


def places(output):
    return sorted(re.findall(r"I am (\d) (\d) (single|torch)", output))


def test_a_batch_script_without_srun_is_one_rank(slurm, tmp_path):
    command = f"{sys.executable} {script(tmp_path, WHO)}"
    slurm("sbatch", "--wait", "--ntasks=3", f"--output={tmp_path}/log", "--wrap", command)
    assert places((tmp_path / "log").read_text()) == [("0", "1", "single")]


@pytest.mark.parametrize("exported", ["MASTER_ADDR=127.0.0.1 MASTER_PORT={}", "WORLD_SIZE=3 MASTER_ADDR=127.0.0.1", ""])
def test_srun_alone(slurm, exported):
    output = slurm("srun", "--ntasks=3", "env", *exported.format(free_port()).split(), "python", "-c", WHO)
    assert places(output) == [(str(rank), "3", "torch") for rank in range(3)]


def test_srun_starting_torchrun(slurm, tmp_path):
    output = slurm(
        "srun", "--ntasks=1", "env", "RANKS=2", ROOT / "launch" / "torchrun_one_node.sh", script(tmp_path, WHO)
    )
    assert places(output) == [("0", "2", "torch"), ("1", "2", "torch")]


def test_a_job_that_is_requeued_and_then_signalled_saves_and_ends_on_straights_bits(slurm, tmp_path):
    def example(name):
        return [ROOT / "examples" / "digits.py", tmp_path / name, "--workers=1", "--epochs=12"]

    def log():
        return (tmp_path / "log").read_text() if (tmp_path / "log").exists() else ""

    def shown(pattern):
        return eventually(lambda: re.search(pattern, log(), re.DOTALL), log)[0]

    options = ["--parsable", "--ntasks=3", f"--output={tmp_path}/log", "--export=ALL,MASTER_ADDR=127.0.0.1"]
    job = slurm("sbatch", *options, ROOT / "launch" / "slurm.sbatch", *example("stopped")).strip()
    shown("epoch 1,")
    slurm("scontrol", "requeue", job)
    shown("stopping on a signal.*resumed at step.*: loss")
    slurm("scancel", "--signal=USR1", job)
    straight = Process([*torchrun(3), *example("straight")], forking("sklearn.datasets")).finish()
    assert shown("weights sha256: .{64}") in straight
    saved = re.findall(r"stopping on a signal. Step (\d+)", log())
    assert len(saved) == 2 and all(f"resumed at step {step}:" in log() for step in saved)


#: How each recipe is submitted, and the options of `scancel` that send the warning that it asks for.
RECIPES = {
    "torchrun": ("sbatch --export=ALL,RANKS=3,MASTER_ADDR=127.0.0.1 launch/slurm_torchrun.sbatch", "--batch -s USR1"),
    "lightning": ("sbatch --ntasks-per-node=3 launch/slurm_lightning.sbatch", "-s USR1"),
    "submitit": ("python launch/slurm_submitit.py {logs} 3", "-s USR2"),
}


@pytest.fixture(scope="module")
def straights():
    """The unbroken result of each job. Two of the recipes run the same one."""
    return {}


@pytest.mark.parametrize("kind", RECIPES)
def test_a_warned_job_saves_is_requeued_and_ends_on_straights_bits(slurm, straights, tmp_path, kind):
    def logs():
        return "\n".join(path.read_text() for path in tmp_path.glob("*.out"))

    def result(name, *warning):
        program, *options = RECIPES[kind][0].format(logs=tmp_path).split()
        options = [f"--output={tmp_path}/%j.out", *options] if program == "sbatch" else options
        slurm(program, *options, "tests/cluster/slurm/jobs.py", kind, tmp_path / name, *warning)
        eventually((tmp_path / f"{name}.result").exists, logs)
        return (tmp_path / f"{name}.result").read_text().split(" ", 1)

    start, resumed = result("warned", *RECIPES[kind][1].split())
    if (job := "lightning" if kind == "lightning" else "run") not in straights:
        straights[job] = result("straight")[1]
    assert int(start) > 2 and resumed == straights[job], logs()
