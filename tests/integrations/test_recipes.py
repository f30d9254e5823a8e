"""The manual's advice for other tools. A script that resumes is cut short, run again, and compared with a whole run."""

import os
import sys
import time
import types

import pytest

import dist_repro
from tests.harness.processes import ROOT, python
from tests.integrations.test_trainer_subclasses import language_model, table  # noqa: F401
from tests.manual.test_pages import TORCH
from tests.torch.training import Stop, bits

TRL = """
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer
from dist_repro.integrations.transformers import reproducible

dist_repro.init(1234)
args = SFTConfig("out", max_steps=4, save_steps=2, bf16=False)
trainer = reproducible(SFTTrainer)(model_name, args, train_dataset=texts, peft_config=LoraConfig(lora_dropout=0.1))
trainer.train(resume_from_checkpoint=True)  # starts afresh in a new directory
"""
FABRIC = """
fabric.launch()
dist_repro.init(1234)
model, optimizer = fabric.setup(model, optimizer)
loader = DataLoader.from_loader(fabric.setup_dataloaders(stock_loader))
with dist_repro.Run("runs/a", dict(model=model, optimizer=optimizer, loader=loader), save_every=100) as run:
    run.resume()
    for epoch in run.epochs(3):
        for x, y in run.steps(loader):
            optimizer.zero_grad()
            fabric.backward(loss_fn(model(x), y))
            optimizer.step()
"""
SPAWN = """
def main(rank, world_size):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=world_size)
    dist_repro.init(1234)
    with dist_repro.shared("setup"):
        model = DistributedDataParallel(Net())
    with dist_repro.Run("runs/a", dict(model=model), save_every=2) as run:
        run.resume()
        for step in run.steps(4):
            model(torch.randn(8, 4)).sum().backward()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, args=(3,), nprocs=3)
"""
GYM = """
episode = {"number": 0, "actions": []}
run = dist_repro.Run("runs/a", dict(model=model, optimizer=optimizer, episode=episode), save_every=5)
run.resume()


def restart():
    observation, _ = env.reset(seed=dist_repro.derive_seed("episode", dist_repro.current().rank, episode["number"]))
    for action in episode["actions"]:
        observation, *_ = env.step(action)
    return observation


observation = restart()
for step in run.steps(42):
    policy = torch.distributions.Categorical(logits=model(torch.tensor(observation))[:2])
    action = policy.sample()
    observation, reward, ended, cut, _ = env.step(action.item())
    episode["actions"].append(action.item())
    optimizer.zero_grad()
    (-policy.log_prob(action) * reward).backward()
    optimizer.step()
    if ended or cut:
        episode.update(number=episode["number"] + 1, actions=[])
        observation = restart()
"""
HYDRA = """
@hydra.main(config_path=".", config_name="config", version_base=None)
def main(cfg):
    dist_repro.init(cfg.seed)
    model = Net()
    with dist_repro.Run(hydra.utils.to_absolute_path(cfg.run), dict(model=model), save_every=2, config=cfg) as run:
        run.resume()
        for step in run.steps(cfg.steps):
            model(torch.randn(8, 4)).sum().backward()
"""
TRACKER = """
tracking = {"id": uuid.uuid4().hex}  # a resume puts the first launch's back
run = dist_repro.Run("runs/a", dict(model=model, optimizer=optimizer, tracking=tracking), save_every=5)
if not run.resume():
    run.save()  # so that the id outlives an early death
tracks = dist_repro.current().rank == 0 and not os.environ.get("DIST_REPRO_VERIFY")
writer = tracks and SummaryWriter(f"logs/{tracking['id']}", purge_step=run.steps_done)
for step in run.steps(12):
    x, y = get_batch()
    optimizer.zero_grad()
    (loss := loss_fn(model(x), y)).backward()
    optimizer.step()
    if writer:
        writer.add_scalar("loss", loss.item(), step)
"""
GIVEN = """
import os, uuid
def get_batch(): return torch.randn(8, 4), torch.randint(3, (8,))
"""


def execute(folder, block, given="", stop=None):
    """It raises `Stop` in the update with that number."""
    names, this_launch = {"__name__": "recipe"}, types.SimpleNamespace(updates=0, dist_repro_exempt=["updates"])

    def count(*_):
        this_launch.updates += 1
        if this_launch.updates == stop:
            raise Stop

    os.makedirs(folder, exist_ok=True), os.chdir(folder)
    try:
        exec(TORCH + GIVEN + given, names)
        names["optimizer"].register_step_pre_hook(count)
        exec(block, names)
    except Stop:
        pass
    finally:
        os.chdir(ROOT)
    return names, this_launch.updates


def resumes_exactly(folder, block, given=""):
    straight, total = execute(folder / "a", block, given)
    execute(folder / "b", block, given, stop=total - 4)
    resumed, rest = execute(folder / "b", block, given)
    return bits(resumed["net"]) == bits(straight["net"]) and 0 < rest < total


def test_trl(language_model, tmp_path):  # noqa: F811
    given = f"from {__name__} import table; model_name = {language_model!r}\n"
    given += "texts = table(text='{0}')['train_dataset']"
    names, _ = execute(tmp_path, TRL, given)
    assert names["trainer"].state.global_step == 4 and (tmp_path / "out/checkpoint-2/dist_repro.bin").exists()


def test_fabric(three, tmp_path):
    given = """
from lightning.fabric import Fabric
fabric, stock_loader = Fabric(accelerator="cpu", devices=3), torch.utils.data.DataLoader(dataset, 8, shuffle=True)
"""
    assert three.run(resumes_exactly, tmp_path, FABRIC.replace("every=100", "every=5"), given) == [True] * 3


def test_gymnasium_and_its_control(tmp_path):
    given, without_replay = (
        "import gymnasium; env = gymnasium.make('CartPole-v1')",
        GYM.replace('in episode["actions"]', "in []"),
    )
    assert resumes_exactly(tmp_path / "put back", without_replay, given)
    hidden = "save_every=5, exempt='env'"  # as a compiled engine's state is
    assert resumes_exactly(tmp_path / "replayed", GYM.replace("save_every=5", hidden), given)
    with pytest.raises(dist_repro.ReproError, match="differs from its first record"):
        resumes_exactly(tmp_path / "control", without_replay.replace("save_every=5", hidden), given)


def test_tensorboard_shows_one_run_with_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    given = """
import torch.utils.tensorboard
def SummaryWriter(folder, **options):  # its thread goes on writing after we have left the folder
    return torch.utils.tensorboard.SummaryWriter(os.path.abspath(folder), **options)
"""
    curves = []
    for name, stops in {"a": [None], "b": [3, 9, None]}.items():
        for stop in stops:
            execute(tmp_path / name, TRACKER, given, stop)[0]["writer"].close()
            if stop:
                time.sleep(1.1)  # TensorBoard orders its files by the second in their names
        (logs,) = (tmp_path / name / "logs").iterdir()
        curves.append([(event.step, event.value) for event in EventAccumulator(str(logs)).Reload().Scalars("loss")])
    assert curves[0] == curves[1] and len(curves[0]) == 12


def test_hydra(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("seed: 1\nrun: runs/a\nsteps: 4\n")
    monkeypatch.setattr(sys, "argv", ["train.py", "hydra.job.chdir=true"])
    block = HYDRA.replace('config_path="."', f"config_path={str(tmp_path)!r}") + "main()"
    execute(tmp_path, block, "import hydra; __name__ = '__main__'")
    sys.argv.append("steps=6")
    execute(tmp_path, block, "import hydra; __name__ = '__main__'")
    assert (tmp_path / "runs/a/checkpoints/step-000000000006").exists()


def test_spawn(tmp_path):
    imports = TORCH.partition("dist_repro.init")[0]
    (tmp_path / "train.py").write_text(imports + SPAWN)
    python(f"""
        import os, subprocess, sys
        from tests.harness.processes import free_port
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        subprocess.run([sys.executable, "train.py"], cwd={str(tmp_path)!r}, check=True)
    """).finish()
    assert bits(dist_repro.load(tmp_path / "runs/a", step=4, rank=2)) == bits(dist_repro.load(tmp_path / "runs/a"))
