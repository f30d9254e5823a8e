"""`reproducible` and the mixin, on Hugging Face trainers as users and TRL derive them."""

import functools
import inspect

import pytest
import torch
import torch.distributed as dist

import dist_repro
from dist_repro import ReproError
from tests.integrations import jobs
from tests.torch.training import bits


def subclass():
    import transformers

    class Mine(transformers.Trainer):
        """It has an argument, a loader and a running value of its own."""

        def __init__(self, weight, *args, **options):
            super().__init__(*args, **options)
            self.weight, self.baseline = weight, 0.0

        def get_train_dataloader(self):
            sampler = torch.utils.data.SubsetRandomSampler(range(48))
            workers = self.args.dataloader_num_workers
            loader = torch.utils.data.DataLoader(self.train_dataset, 4, sampler=sampler, num_workers=workers)
            return self.accelerator.prepare(loader)

        def training_step(self, model, inputs, *args):
            loss = super().training_step(model, {**inputs, "x": inputs["x"] * self.weight + self.baseline}, *args)
            self.baseline = (self.baseline + loss.item()) / 2
            return loss

    return Mine


def spellings():
    from dist_repro.integrations.transformers import ReproTrainer, reproducible

    return {
        "reproducible": reproducible(subclass()),
        "ours first": type("T", (ReproTrainer, subclass()), {}),
        "ours last": type("T", (subclass(), ReproTrainer), {}),
        "stock": subclass(),
    }


def test_a_subclass_keeps_its_arguments_loader_and_attributes(three, tmp_path):
    def launch(spelling):
        train = functools.partial(jobs.hugging_face, make=functools.partial(spellings()[spelling], 2.0))
        train = functools.partial(train, ours=spelling != "stock", eval_strategy="no", num_train_epochs=2)
        straight, draws = train(tmp_path / spelling)
        resumed, _ = train(tmp_path / f"{spelling} 2", resume=tmp_path / spelling / "checkpoint-1", workers=1)
        return len(draws), straight == resumed, straight

    first, *others = (three.run(launch, spelling) for spelling in ("reproducible", "ours first", "ours last"))
    assert [result[:2] for result in first] == [(8, True)] * 3 and others == [first] * 2
    assert [result[:2] for result in three.run(launch, "stock")] == [(8, False)] * 3


def test_the_signature_and_what_is_refused(tmp_path):
    import transformers

    from dist_repro.integrations.transformers import ReproTrainer, reproducible

    exact = reproducible(mine := subclass())
    assert list(inspect.signature(exact).parameters) == ["weight", "args", "trace", "exact", "virtual_ranks", "options"]
    assert issubclass(exact, mine) and reproducible(mine) is exact is reproducible(exact)
    assert reproducible(transformers.Trainer) is ReproTrainer
    with pytest.raises(ReproError, match="Pass a Trainer class"):
        reproducible("SFTTrainer")
    saving = type("Saving", (transformers.Trainer,), {"_save_rng_state": print})
    with pytest.raises(ReproError, match="Saving overrides _save_rng_state"):
        jobs.hugging_face(tmp_path, make=reproducible(saving))


def test_callbacks_resume_and_a_new_directory_starts_afresh(tmp_path):
    import transformers

    from dist_repro.integrations.transformers import ReproTrainer

    class Counting(transformers.TrainerCallback):
        def __init__(self):
            self._steps = 0

        def on_step_end(self, args, state, control, model, **_):
            self._steps += 1
            model.layers[-1].bias.data[0] += self._steps  # the held-out loss only rises

    def train(path, resume, cls=ReproTrainer):
        make = functools.partial(cls, callbacks=[transformers.EarlyStoppingCallback(4), Counting()])
        return jobs.hugging_face(tmp_path / path, resume=resume, make=make, eval_steps=1, metric_for_best_model="loss")

    (straight, draws), source = train("a", True), tmp_path / "a" / "checkpoint-3"
    resumed, rest = train("b", source)
    assert (resumed, len(draws), len(rest)) == (straight, 10, 4)
    assert len(train("c", source, transformers.Trainer)[1]) > 4


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    import tokenizers
    import transformers

    folder, words = tmp_path_factory.mktemp("model"), ["<pad>", "<end>", *map(str, range(30))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)).save_pretrained(
        folder
    )
    return str(folder)


def seq2seq(model, path, options):
    import transformers

    sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    rows = [dict.fromkeys(["input_ids", "labels"], torch.full((4,), row)) for row in range(30)]
    args = transformers.Seq2SeqTrainingArguments(path, **options)
    return transformers.Seq2SeqTrainer, [model, args], {"train_dataset": rows}


def table(**columns):
    import datasets

    rows = [{name: text.format(row, row * 7 % 30) for name, text in columns.items()} for row in range(30)]
    return {"train_dataset": datasets.Dataset.from_list(rows)}


def sft_lora(model, path, options):
    import peft
    import trl

    lora = peft.LoraConfig(r=2, lora_dropout=0.2, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return trl.SFTTrainer, [model, trl.SFTConfig(path, **options)], {**table(text="{0} {1} {0}"), "peft_config": lora}


def sft_packing(model, path, options):
    import trl

    args = trl.SFTConfig(path, packing=True, max_length=8, **{**options, "per_device_train_batch_size": 1})
    return trl.SFTTrainer, [model, args], table(text="{0} {1} {0}")


def dpo(model, path, options):
    import trl

    data = table(prompt="{0} {1}", chosen=" {0} 1", rejected=" {1} 2")
    return trl.DPOTrainer, [model, None, trl.DPOConfig(path, disable_dropout=False, **options)], data


def grpo(model, path, options):
    """A group of completions spans the ranks, and is used for two steps, so the resume falls inside one."""
    import trl

    def reward(prompts, completions, **_):
        groups = [None] * 3
        dist.all_gather_object(groups, prompts)
        every = [prompt for theirs in groups for prompt in theirs]
        assert [len(set(every[start : start + 3])) for start in (0, 3)] == [1, 1]
        return [float(len(text)) for text in completions]

    args = trl.GRPOConfig(path, num_generations=3, num_iterations=2, max_completion_length=4, **options)
    return trl.GRPOTrainer, [model, reward, args], table(prompt="{0} {1}")


def augment(collate, rows):
    batch = collate(rows)
    if "input_ids" in batch:
        batch["input_ids"][:, 0] = torch.randint(2, 32, ())
    return batch


@pytest.mark.only_in("peers")
@pytest.mark.parametrize("kind", [seq2seq, sft_lora, sft_packing, dpo, grpo])
def test_it_resumes_in_mid_epoch_with_other_workers(three, language_model, tmp_path, kind):
    def train(name, ours, source=None):
        from dist_repro.integrations.transformers import reproducible

        options = {"max_steps": 4, "per_device_train_batch_size": 2, "save_steps": 1, "learning_rate": 0.01}
        options.update(use_cpu=True, bf16=False, ddp_backend="gloo", report_to=[], disable_tqdm=True)
        if ours:
            dist_repro.init(7)
        options["dataloader_num_workers"] = int(bool(source))
        cls, arguments, keywords = kind(language_model, str(tmp_path / name), options)
        trainer = (reproducible(cls) if ours else cls)(*arguments, **keywords)
        trainer.data_collator = functools.partial(augment, trainer.data_collator)
        before = bits(trainer.model)
        trainer.train(source and str(tmp_path / source / "checkpoint-1"))
        assert bits(trainer.model) != before
        return bits([trainer.model, trainer.optimizer])

    assert three.run(lambda: train("a", True) == train("b", True, "a")) == [True] * 3
    assert three.run(lambda: train("c", False) == train("d", False, "c")) == [False] * 3
