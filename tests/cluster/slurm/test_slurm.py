import re
import sys

import pytest

from tests.harness.processes import ROOT, eventually, free_port, script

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


def test_requeued_and_signalled_jobs_save_and_end_on_straights_bits(slurm, tmp_path):
    def submit(name):
        options = ["--parsable", "--ntasks=3", f"--output={tmp_path / name}.log", "--export=ALL,MASTER_ADDR=127.0.0.1"]
        example = [ROOT / "examples" / "digits.py", tmp_path / name, "--workers=1", "--epochs=10"]
        return slurm("sbatch", *options, ROOT / "launch" / "slurm.sbatch", *example).strip()

    def log(name):
        path = tmp_path / f"{name}.log"
        return path.read_text() if path.exists() else ""

    def weights(name):
        return eventually(lambda: re.search("weights sha256: (.{64})", log(name)), lambda: log(name))[1]

    job = submit("requeued")
    eventually(lambda: "epoch 1," in log("requeued"), lambda: log("requeued"))
    slurm("scontrol", "requeue", job)
    warned = submit("warned")
    eventually(lambda: "epoch 1," in log("warned"), lambda: log("warned"))
    slurm("scancel", "--signal=USR1", warned)
    submit("straight")
    for name in ("requeued", "warned"):
        assert weights(name) == weights("straight")
        (saved,) = re.findall(r"stopping on a signal. Step (\d+)", log(name))
        assert f"resumed at step {saved}:" in log(name)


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
