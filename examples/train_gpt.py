"""Train a small 16-bit GPT with halfstep, sample from it, time the step, and draw the run."""

import argparse
import logging
import math
import statistics
import subprocess
import sys
import sysconfig
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import corpus
import halfstep
from gpt import GPT, Config

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
OPTIMIZERS: dict[str, Callable[..., halfstep.Optimizer]] = {
    "adamw": partial(halfstep.AdamW, lr=3e-3, betas=(0.9, 0.95)),
    "muon": partial(halfstep.Muon, lr=1e-2, adamw={"betas": (0.9, 0.95)}),
}
BATCH_ROWS = 16
ROOT = Path(__file__).resolve().parents[1]
LOG = ROOT / "build" / "run.jsonl"


def make_optimizer(model: GPT, name: str, dtype: torch.dtype, log: Path) -> halfstep.Optimizer:
    loss_scale = None
    if dtype == torch.float16:
        # The default scale would do. This one starts too high and grows often, so that a short
        # run shows it finding its level.
        loss_scale = halfstep.DynamicLossScale(init_scale=2.0**20, growth_interval=100)
    return OPTIMIZERS[name](
        model,
        weight_decay=0.1,
        max_grad_norm=1.0,
        loss_scale=loss_scale,
        skip_spikes=True,
        log_path=log,
        log_tensors_every=10,
    )


def warmup_then_cosine(step: int, steps: int) -> float:
    warmup = min(1.0, (step + 1) / (0.05 * steps))
    return warmup * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(model: GPT, optimizer: halfstep.Optimizer, tokens: Tensor, steps: int) -> None:
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: warmup_then_cosine(i, steps))
    losses, scales, skipped = [], [], 0
    # A log file should not get ten lines a second.
    progress = tqdm(range(steps), unit="step", mininterval=0.1 if sys.stderr.isatty() else 5)
    for _ in progress:
        batch = corpus.random_batch(tokens, BATCH_ROWS, model.config.context + 1)
        loss = model.loss(batch.to(model.device))
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.log(loss=loss, lr=optimizer.get_lr())
        schedule.step()

        report = optimizer.report
        assert report is not None  # It is None only before the first step.
        losses.append(loss.item())
        scales.append(report.loss_scale)
        skipped += report.skipped
        status = f"loss {losses[-1]:.3f}, norm {report.grad_norm:.2f}"
        if report.loss_scale != 1:
            status += f", scale {report.loss_scale:.0f}"
        progress.set_postfix_str(status, refresh=False)

    print(f"\nLoss: {losses[0]:.3f} -> {statistics.mean(losses[-10:]):.3f}")
    if scales[0] != 1:
        print(f"Loss scale: {scales[0]:.0f} -> {scales[-1]:.0f}, with {skipped} steps skipped")


def show_sample(model: GPT, text: str) -> None:
    prompt = corpus.encode(text.lstrip()[:4]).long().to(model.device)
    sample = corpus.decode(model.generate(prompt, count=400))
    print(f"\nA sample:\n\n{textwrap.indent(sample, '    ')}\n", flush=True)


def show_step_time(dtype: str, device: str) -> int:
    """Run the short form of the benchmark, and return its exit status."""
    command = [sys.executable, "-m", "benchmarks", "--brief", "--dtype", dtype, "--device", device]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


def show_report(log: Path) -> int:
    """Run `halfstep report`, and return its exit status."""
    print(flush=True)
    program = Path(sysconfig.get_path("scripts"), "halfstep")
    return subprocess.run([program, "report", log.absolute()], check=False).returncode


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="default: %(default)s")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="default: Python's language reference"
    )
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--log", type=Path, default=LOG, help="default: build/run.jsonl")
    parser.add_argument("--no-timing", action="store_true", help="leave out the step's timing")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    if args.device == "cuda" and not (torch.cuda.is_available() and halfstep.backends()["cuda"]):
        parser.error("--device cuda needs a GPU, and PyTorch and halfstep built with CUDA")
    return args


def main() -> int:
    args = parse_arguments()
    config = Config()
    try:
        one_batch = BATCH_ROWS * config.context
        text = corpus.read_text(args.text, one_batch) if args.text else corpus.python_reference()
    except corpus.TextError as error:
        sys.exit(f"error: {error}")

    torch.manual_seed(args.seed)
    tokens = corpus.encode(text)
    model = halfstep.cast(GPT(config).to(args.device), DTYPES[args.dtype])
    if args.log is LOG:
        LOG.unlink(missing_ok=True)  # The last run's.
    try:
        optimizer = make_optimizer(model, args.optimizer, DTYPES[args.dtype], args.log)
    except halfstep.Error as error:
        sys.exit(f"error: {error}")
    size = sum(parameter.numel() for parameter in model.parameters())
    source = args.text or "Python's language reference"
    print(f"Training a GPT of {size:,} {args.dtype} parameters", end=" ")
    print(f"on {source} ({len(tokens):,} bytes)", flush=True)

    # halfstep logs each skipped step and each change of the loss scale.
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("halfstep").setLevel(logging.INFO)
    with logging_redirect_tqdm():
        train(model, optimizer, tokens, args.steps)

    show_sample(model, text)
    status = 0 if args.no_timing else show_step_time(args.dtype, args.device)
    optimizer.flush_log()
    return show_report(args.log) or status


if __name__ == "__main__":
    sys.exit(main())
