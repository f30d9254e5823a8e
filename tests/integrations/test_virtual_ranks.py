"""Both trainers with 4 virtual ranks give the same bits on any number of processes, and those of 4 real ranks."""

import functools

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
import transformers
from torch.distributed import all_reduce

import dist_repro
from dist_repro import ReproError
from tests.integrations import hooked
from tests.integrations import test_trainer_subclasses as language
from tests.integrations.test_trainer_subclasses import language_model  # noqa: F401
from tests.torch.training import bits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::ResourceWarning")


def every_third_batch(path):
    return [pl.callbacks.ModelCheckpoint(path, "{step}", save_top_k=-1, every_n_train_steps=3)]


def lightning(path, source=None, **options):
    source = source and source / "step=3.ckpt"
    return hooked.lightning(path, source=source, callbacks=every_third_batch, **{"virtual": 4, **options})


def hugging_face(path, source=None, **options):
    return hooked.hugging_face(path, source=source and source / "checkpoint-2", **{"virtual": 4, **options})


def run_all(jobs, folder, earlier=None):
    """Each job's results, by name. With `earlier`, each resumes from its run in that folder."""
    return {name: job(folder / name, earlier and earlier / name) for name, job in jobs.items()}


def by_process(launch, size, *arguments):
    legs = launch(size, run_all, *arguments)
    assert [(leg.status, leg.error, leg.warnings) for leg in legs] == [(0, "", ())] * size, legs[0].error
    return [leg.value for leg in legs]


def check_any_count(launch, tmp_path, jobs, before, after):
    """Each job on 1 process, and on `before` processes with a resume on `after`. Returns the first two's results."""
    (one,), several = by_process(launch, 1, jobs, tmp_path / "one"), by_process(launch, before, jobs, tmp_path / "a")
    for name in jobs:  # so that the resume also compares each step with its record
        (tmp_path / "b" / name).mkdir(parents=True)
        (tmp_path / "a" / name / "trace").rename(tmp_path / "b" / name / "trace")
    resumed = by_process(launch, after, jobs, tmp_path / "b", tmp_path / "a")
    for name in jobs:
        assert [process[name][0] for process in several + resumed] == [one[name][0]] * (before + after), name
        assert 0 < len(set(resumed[0][name][1]["taken"])) < len(set(one[name][1]["taken"]))
    return one, several


def contrastive(module, found):
    """The second call depends on the first, and the loss on both."""
    logits = module.all_gather(found["logits"], sync_grads=True)
    spread = (found["logits"] - logits.mean()).square().mean().detach()
    all_reduce(spread, dist.ReduceOp.MAX)
    return found["loss"] + logits[module.global_rank - 1].mean().detach() * found["logits"].mean() / (1 + spread)


class Gathering(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        loss = loss / self.accelerator.gather(loss.detach()).max()
        return (loss, outputs) if return_outputs else loss


def counts(module):
    module.counted = getattr(module, "counted", 0) + 1
    module.log("counted", float(module.counted))


ROWS = hooked.Rows(32), hooked.Rows(11, noise=0)
#: Real ranks pad the held-out rows, which moves the loss by too little to steer these.
AS_REAL_RANKS = {
    "lightning": functools.partial(lightning, data=ROWS, module={"in_step": contrastive, "monitor": "loss_epoch"}),
    "hugging_face": functools.partial(hugging_face, data=ROWS, cls=Gathering),
}


def test_any_number_of_processes_gives_the_bits_of_real_ranks(launch, tmp_path):
    one, _ = check_any_count(launch, tmp_path, AS_REAL_RANKS, 2, 3)
    three = by_process(launch, 3, AS_REAL_RANKS, tmp_path / "3")
    assert all(process[name][0] == one[name][0] for process in three for name in AS_REAL_RANKS)
    assert sum(len(process["lightning"][1]["evaluated"]) for process in three) == len(one["lightning"][1]["evaluated"])

    real = {name: functools.partial(job, virtual=None) for name, job in AS_REAL_RANKS.items()}
    four, control = by_process(launch, 4, real, tmp_path / "4")[0], by_process(launch, 2, real, tmp_path / "control")[0]
    for name in real:
        assert four[name][0]["bits"] == one[name][0]["bits"] != control[name][0]["bits"], name


STREAMS = hooked.Stream(44), hooked.Stream(7)
OTHERS = {
    "lightning, accumulating in bf16 from a stream": functools.partial(
        lightning,
        accumulate_grad_batches=2,
        precision="bf16-mixed",
        data=STREAMS,
        module={"reads_batches": True, "in_validation": counts},
    ),
    "lightning, sharded": functools.partial(lightning, module={"sharded": True, "in_step": contrastive}),
    "hugging_face, in bf16 from a stream": functools.partial(hugging_face, bf16=True, data=STREAMS, max_steps=5),
    "hugging_face, sharded": functools.partial(hugging_face, sharded=True, cls=Gathering),
}


@pytest.mark.only_in("peers")
def test_accumulation_mixed_precision_streams_and_shards(launch, tmp_path):
    check_any_count(launch, tmp_path, OTHERS, 3, 2)


def trl_job(kind, model, path, source=None, virtual=4):
    import trl

    dist_repro.init(7)
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_steps": 1}
    options.update(use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, learning_rate=0.01, logging_steps=2)
    options.update(ddp_backend="gloo" if hooked.processes() > 1 else None, include_num_input_tokens_seen="all")
    with dist_repro.shared("setup"):
        cls, arguments, keywords = kind(model, str(path), options)
        keywords["train_dataset"] = keywords["train_dataset"].select(range(21))  # so that the last batches differ
        keywords["eval_dataset"] = keywords["train_dataset"].select(range(19))
        trainer = hooked.reproducible(cls)(*arguments, **keywords, virtual_ranks=virtual)
    assert cls in (trl.SFTTrainer, trl.DPOTrainer)
    trainer.train(source and str(source / "checkpoint-1"))
    logs = hooked.logs_of(trainer)[0]
    trainer.evaluate()
    return {"bits": bits(trainer.model), "first log": logs, "logs": hooked.logs_of(trainer)}, {
        "taken": range(2 if source else 3)
    }


@pytest.mark.only_in("peers")
def test_trl_with_lora(launch, language_model, tmp_path):  # noqa: F811
    jobs = {
        kind.__name__: functools.partial(trl_job, kind, language_model) for kind in (language.sft_lora, language.dpo)
    }
    one, _ = check_any_count(launch, tmp_path, jobs, 3, 2)
    real = by_process(
        launch, 4, {name: functools.partial(job, virtual=None) for name, job in jobs.items()}, tmp_path / "4"
    )[0]
    for name in jobs:
        (virtual, _), (four, _) = one[name], real[name]
        assert virtual["bits"] == four["bits"], name
        assert {**virtual["first log"], "loss": 0} == {**four["first log"], "loss": 0}, name


def fails_on_rank_3(module, found):
    if module.global_rank == 3:
        raise ValueError("a bad batch")
    return found["loss"]


def calls_by_name(module, found, kept=all_reduce):
    kept(found["loss"].detach())
    return found["loss"]


def errors(folder):
    found = []
    for in_step in (fails_on_rank_3, calls_by_name):
        with pytest.raises((ReproError, ValueError)) as caught:
            lightning(folder / in_step.__name__, module={"in_step": in_step})
        found.append(str(caught.value))
    return found


@pytest.mark.only_in("peers")
def test_an_error_in_a_turn_reaches_every_process(three, tmp_path):
    for failed, by_name in three.run(errors, tmp_path):
        assert "a bad batch" in failed and "torch.distributed.all_reduce(...)" in by_name


def gathers_from_uneven_batches(folder):
    with pytest.raises(ReproError, match=r"2, 1, 1 rows.*drop_last=True"):
        lightning(folder, virtual=None, data=(hooked.Rows(10), hooked.Rows(3)), module={"in_step": contrastive})


@pytest.mark.only_in("peers")
def test_real_ranks_stop_at_a_gather_that_cannot_be_stacked(three, tmp_path):
    three.run(gathers_from_uneven_batches, tmp_path)


@pytest.mark.only_in("peers")
def test_what_cannot_work_is_refused_at_the_start(language_model, tmp_path):  # noqa: F811
    with pytest.raises(ReproError, match="split_batches"):
        hugging_face(tmp_path, accelerator_config={"split_batches": True})
    cls, arguments, keywords = language.grpo(
        language_model,
        str(tmp_path),
        {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 3, "report_to": []},
    )
    with pytest.raises(ReproError, match="cannot work with GRPOTrainer"):
        hooked.reproducible(cls)(*arguments, **keywords, virtual_ranks=4)
    with pytest.raises(ReproError, match="needs the callback"):
        lightning(tmp_path, ours=False)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ReproError, match="manual optimization"):
        patch.setattr(hooked.Module, "automatic_optimization", False)
        lightning(tmp_path, gradient_clip_val=None)
