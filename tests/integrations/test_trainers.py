"""Lightning, the Hugging Face Trainer and Accelerate, each beside its stock self."""

import shutil
import sys

import pytest
import torch

import dist_repro
from dist_repro import ReproError, ReproWarning
from dist_repro.integrations import private
from tests.harness import files
from tests.harness.cli import diff, verify
from tests.harness.processes import ROOT
from tests.integrations import jobs
from tests.torch.training import Stop

JOBS = ROOT / "tests" / "integrations" / "jobs.py"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def check(by_rank, control):
    """Each rank has the unbroken run, and then the resumed ones."""
    assert all(state == straight for (straight, _), *others in by_rank for state, _ in others)
    assert all(0 < len(draws) < len(straight) for (_, straight), *others in by_rank for _, draws in others)
    assert len({runs[0][1][0] for runs in by_rank}) == 3
    assert all(straight != resumed for (straight, _), (resumed, _) in control)


def check_resumes(three, tmp_path, job, resuming):
    """`resuming` gives the job's options for a resume from one of the unbroken run's steps."""

    def launch(ours, steps):
        home = tmp_path / str(ours)
        straight = job(home, ours=ours)
        resumes = [{**resuming(home, step), "workers": step % 2} for step in steps]
        return [straight, *(job(tmp_path / f"{ours}{n}", ours=ours, **r) for n, r in enumerate(resumes))]

    check(three.run(launch, True, [4, 5, 6]), three.run(launch, False, [4]))


def test_lightning_resumes_from_any_batch(three, tmp_path):
    check_resumes(three, tmp_path, jobs.lightning, lambda home, step: {"ckpt_path": home / f"step={step}.ckpt"})
    report = diff(tmp_path / "True", tmp_path / "True0")
    assert (report["verdict"], report["steps"], report["ranks"]) == ("identical", 10, [0, 1, 2])


SAVES = {
    "at an epoch's end": ({"saving": {"save_on_train_epoch_end": True}}, 3),
    "after the epoch's validation": ({"saving": {"save_on_train_epoch_end": False}}, 3),
    "after a validation inside an accumulation": ({"saving": {"every_n_epochs": 1}, "val_check_interval": 3}, 4),
    "with limited batches": ({"limit_train_batches": 4}, 2),
    "in double precision": ({"precision": "64-true"}, 2),
}


@pytest.mark.parametrize("name", SAVES)
def test_lightning_resumes_from_a_save(three, tmp_path, name):
    options, step = SAVES[name]

    def launch():
        straight = jobs.lightning(tmp_path / "a", **options)[0]
        return straight == jobs.lightning(tmp_path / "b", ckpt_path=tmp_path / "a" / f"step={step}.ckpt", **options)[0]

    assert three.run(launch) == [True] * 3


def test_lightning_says_what_it_cannot_make_exact(tmp_path):
    import lightning.pytorch as pl

    with pytest.raises(Stop):
        jobs.lightning(tmp_path / "stock", ours=False, stop=3)
    with pytest.raises(ReproError, match="not written with dist_repro"):
        jobs.lightning(tmp_path / "a", ckpt_path=tmp_path / "stock" / "step=1.ckpt")
    with pytest.raises(ReproError, match="reload_dataloaders"):
        jobs.lightning(tmp_path / "a", reload_dataloaders_every_n_epochs=1)
    jobs.lightning(tmp_path / "b", max_epochs=1)
    path = tmp_path / "b" / "step=4.ckpt"
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["net.layers.0.bias"][0] += 1e-6
    torch.save(checkpoint, path)
    with pytest.raises(ReproError, match=r"state\['model'\] is not what was saved"):
        jobs.lightning(tmp_path / "d", ckpt_path=path)

    from dist_repro.integrations.lightning import ReproCallback

    trainer = pl.Trainer(logger=False)
    trainer._accelerator_connector.strategy = pl.strategies.FSDPStrategy()
    with pytest.raises(ReproError, match="cannot make FSDPStrategy exact"):
        ReproCallback().setup(trainer, None, "fit")


def test_hugging_face_resumes_from_any_step(three, tmp_path):
    check_resumes(three, tmp_path, jobs.hugging_face, lambda home, step: {"resume": home / f"checkpoint-{step}"})
    assert [diff(tmp_path / "True", tmp_path / "True0")[name] for name in ("verdict", "steps")] == ["identical", 5]


def test_hugging_face_on_a_stream_passes_over_a_save_that_was_cut_short(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (jobs.Data()[index] for index in range(18))

    options = {"data": Stream(), "max_steps": 8}
    straight = jobs.hugging_face(tmp_path / "a", **options)[0]
    for step in (3, 4):
        home = shutil.copytree(tmp_path / "a", tmp_path / str(step))
        for later in range(step + 2, 9):
            shutil.rmtree(home / f"checkpoint-{later}")
        files.cut_short(home / f"checkpoint-{step + 1}" / "trainer_state.json")
        with pytest.warns(ReproWarning, match="cut short"):
            assert jobs.hugging_face(home, resume=True, **options)[0] == straight


def test_hugging_face_says_what_it_cannot_make_exact(tmp_path):
    with pytest.raises(ReproError, match="ignore_data_skip"):
        jobs.hugging_face(tmp_path, ignore_data_skip=True)
    jobs.hugging_face(tmp_path, max_steps=2)
    for name, message in [("model.safetensors", "not what was saved"), ("dist_repro.bin", "checksum")]:
        files.flip_bit(tmp_path / "checkpoint-1" / name)
        with pytest.raises(ReproError, match=message):
            jobs.hugging_face(tmp_path, max_steps=2, resume=tmp_path / "checkpoint-1")
    with pytest.raises(ReproError, match=r"cannot make transformers 4\.40\.1 exact"):
        private.require_version("transformers", "4.40.1", (4, 57), newest_major=5)


def test_accelerate_resumes_inside_an_accumulation(three, tmp_path):
    def launch():
        runs = [jobs.accelerate(tmp_path / "straight")]
        for stop in (9, 12):
            jobs.accelerate(tmp_path / str(stop), stop=stop)
            runs.append(jobs.accelerate(tmp_path / str(stop), workers=1))
        return runs

    def stock():
        import accelerate

        def train(resume):
            loader = jobs.start(False)(jobs.Data(), batch_size=4, shuffle=True)
            accelerator, net = accelerate.Accelerator(cpu=True), jobs.Net()
            model, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
            if resume:
                accelerator.load_state(tmp_path / "stock")
            for step, batch in enumerate(accelerator.skip_first_batches(loader, 3) if resume else loader):
                optimizer.zero_grad()
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                if step == 2 and not resume:
                    accelerator.save_state(tmp_path / "stock")
                    accelerator.wait_for_everyone()
            return jobs.bits(net), net.draws

        return train(False), train(True)

    check(three.run(launch), three.run(stock))
    assert "accelerator=accelerator" in three.refusal(lambda: jobs.accelerate(tmp_path / "x", forget=["accelerator"]))


def test_deepspeed_is_refused(tmp_path):
    from accelerate.utils import DistributedType

    from dist_repro.torch.state import third_party

    dist_repro.init(1)
    with pytest.raises(ReproError, match="DEEPSPEED mode"):
        third_party.refuse_inexact_modes(type("State", (), {"distributed_type": DistributedType.DEEPSPEED}))


@pytest.mark.parametrize(
    ("trainer", "ranks", "options"),
    [("lightning", 1, []), ("hugging_face", 1, ["save_steps=4, resume=True"]), ("accelerate", 3, [])],
)
def test_verify_works_on(preloaded, tmp_path, trainer, ranks, options):
    command = [*["--ranks", ranks] * (ranks > 1), "--", sys.executable, JOBS, trainer, tmp_path / "run", *options]
    report = preloaded.report(tmp_path, "verify", "--steps=14", *command)
    assert (report["verdict"], report["forgotten"]) == ("exact", []), report
    assert not (tmp_path / "run").exists()


def test_verify_where_lightning_starts_the_other_ranks_after_the_loader_is_made(tmp_path):
    command = [sys.executable, JOBS, "lightning", tmp_path / "run", "devices=2, strategy='ddp'"]
    assert verify("--steps=7", "--kill-at=4", "--", *command)["verdict"] == "exact"


def test_a_trainer_without_the_hook_that_we_override_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr("transformers.Trainer._save_rng_state")
    with pytest.raises(ReproError, match=r"needs Trainer\._save_rng_state"):
        jobs.hugging_face(tmp_path)
