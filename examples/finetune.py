"""Fine-tune distilgpt2 on a text with ReproTrainer. Kill it at any time, start it again, and get the same bits.

python examples/finetune.py runs/finetune
torchrun --nproc-per-node 3 examples/finetune.py runs/finetune  # the same bits, on up to 4 processes
"""

import argparse
import hashlib
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, TrainingArguments

import dist_repro
from dist_repro.integrations.transformers import ReproTrainer

CONTEXT = 64


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the output directory")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tiny", action="store_true", help="a new model of one small layer, on bytes; no download")
    parser.add_argument("--text", type=Path, help="by default, Python's help topics")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--virtual-ranks", type=int, default=4, help="the most processes that the job can use")
    args = parser.parse_args(argv)

    dist_repro.init(1234)
    text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
    with dist_repro.shared("setup"):
        if args.tiny:
            config = GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
            model, tokens = AutoModelForCausalLM.from_config(config), list(text.encode())
        else:
            model = AutoModelForCausalLM.from_pretrained(args.model)
            tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).split(CONTEXT)[:-1]]

    settings = TrainingArguments(
        str(args.path),
        max_steps=args.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=5,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
    )
    data = {"train_dataset": rows[:-16], "eval_dataset": rows[-16:]}
    trainer = ReproTrainer(model, settings, **data, virtual_ranks=args.virtual_ranks)
    trainer.train(resume_from_checkpoint=True)
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    return trainer.evaluate()["eval_loss"], hashlib.sha256(weights).hexdigest()


if __name__ == "__main__":
    loss, digest = main()
    if dist_repro.current().rank == 0:
        print(f"held-out loss: {loss:.4f}\nweights sha256: {digest}")
