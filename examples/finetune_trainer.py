"""Fine-tune a language model with Hugging Face's Trainer, on 16-bit weights.

pip install transformers accelerate
python examples/finetune_trainer.py --steps 20
torchrun --standalone --nproc-per-node 2 examples/finetune_trainer.py --zero 2
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import corpus
import halfstep


class UpcastProducts(torch.overrides.TorchFunctionMode):
    """Runs matrix products in fp32. Many processors are 50 times slower at them in 16 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.addmm, F.linear):
            return func(*args, **(kwargs or {}))
        wide = (arg.float() if isinstance(arg, Tensor) else arg for arg in args)
        return func(*wide, **(kwargs or {})).to(args[0].dtype)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--text", type=Path, help="a text file (default: Python's language reference)")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--steps", type=int, default=20)
    add("--rows", type=int, default=2, help="in each rank's batch")
    add("--length", type=int, default=64, help="tokens in a row")
    add("--zero", type=int, choices=[0, 1, 2], default=0, help="the ZeRO stage, under torchrun")
    add("--output", type=Path, help="a folder for checkpoints (default: keep none)")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    return parser


def cut_rows(tokens: list[int], length: int) -> list[dict[str, list[int]]]:
    rows = (tokens[end - length : end] for end in range(length, len(tokens) + 1, length))
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if min(options.steps, options.rows, options.length - 1) < 1:
        parser.error("--steps and --rows must be at least 1, and --length at least 2")
    if options.resume and not (options.output and any(options.output.glob("checkpoint-*"))):
        parser.error("--resume needs an --output that holds a checkpoint")
    try:
        text = corpus.read_text(options.text, 1) if options.text else corpus.python_reference()
    except corpus.TextError as error:
        parser.error(str(error))

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = cut_rows(tokenizer(text, verbose=False)["input_ids"], options.length)
    if len(rows) < 2:
        parser.error(f"the text is too short for two rows of {options.length} tokens")
    held_out = min(4, len(rows) // 2)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))

    on_cpu = not torch.cuda.is_available()
    products = UpcastProducts() if on_cpu else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as scratch, products:
        arguments = TrainingArguments(
            str(options.output or scratch),
            max_steps=options.steps,
            per_device_train_batch_size=options.rows,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="steps" if options.output else "no",
            save_steps=10,
            save_total_limit=1,
            use_cpu=on_cpu,
        )
        # This is the one line that differs from a script without halfstep.
        trainer = halfstep.integrations.Trainer(
            model, arguments, train_dataset=rows[held_out:], halfstep={"zero": options.zero}
        )
        before = trainer.evaluate(rows[:held_out])["eval_loss"]
        trainer.train(resume_from_checkpoint=options.resume)
        after = trainer.evaluate(rows[:held_out])["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
