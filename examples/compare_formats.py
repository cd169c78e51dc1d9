"""Train the example GPT in each format on several seeds, and compare the held-out losses."""

import argparse
import importlib.util
import json
import math
import multiprocessing
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import corpus
import halfstep
from gpt import GPT, Config

EXACT, PLAIN = "exact", "torch.optim.AdamW in bf16"
FORMATS: dict[str, dict[str, Any]] = {
    EXACT: {},
    "bf16 moments": {"moments": "bf16"},
    "8-bit moments": {"moments": "8bit"},
    "no master": {"master_weights": False},
    "bf16 moments, no master": {"moments": "bf16", "master_weights": False},
    "8-bit moments, no master": {"moments": "8bit", "master_weights": False},
}
# A low learning rate that decays, since small updates are what 16 bits lose.
ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.999), "weight_decay": 0.1}
BATCH_ROWS, HELD_OUT_ROWS, POINTS = 4, 96, 6
TOLERANCE = 0.005

Curves = dict[str, list[list[float]]]  # Each seed's held-out losses.


def split_text(length: int) -> tuple[Tensor, Tensor]:
    """The first nine tenths, and rows that are spread over the rest."""
    tokens = corpus.encode(corpus.python_reference())
    cut = len(tokens) * 9 // 10
    starts = torch.linspace(cut, len(tokens) - length, HELD_OUT_ROWS).long()
    return tokens[:cut], tokens[starts[:, None] + torch.arange(length)].long()


def train(name: str, seed: int, steps: int) -> list[float]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = halfstep.cast(GPT(Config()), torch.bfloat16)
    tokens, held_out = split_text(model.config.context + 1)
    optimizer: torch.optim.Optimizer
    if name == PLAIN:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    else:
        optimizer = halfstep.AdamW(model, max_grad_norm=1.0, seed=seed, **ADAMW, **FORMATS[name])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min(1, (i + 1) / 20) * (1 + math.cos(math.pi * i / steps)) / 2
    )
    losses = []
    for step in range(1, steps + 1):
        model.loss(corpus.random_batch(tokens, BATCH_ROWS, model.config.context + 1)).backward()
        if name == PLAIN:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (steps // POINTS) == 0:
            with torch.no_grad():
                losses.append(model.loss(held_out).item())
    print(f"{name}, seed {seed}: {losses[-1]:.4f}", file=sys.stderr, flush=True)
    return losses


def judge(curves: Curves) -> bool:
    """Prints the last losses. Returns whether all low-precision formats match the exact one."""
    last = {name: [losses[-1] for losses in seeds] for name, seeds in curves.items()}
    exact = statistics.mean(last[EXACT])
    allowed = max(max(last[EXACT]) - min(last[EXACT]), TOLERANCE * exact)
    print(f"{'held-out loss':<28}{'mean':>8}{'seeds':>20}{'over exact':>13}")
    for name, losses in last.items():
        mean, seeds = statistics.mean(losses), f"{min(losses):.4f} to {max(losses):.4f}"
        print(f"{name:<28}{mean:>8.4f}{seeds:>20}{100 * (mean / exact - 1):>+11.2f} %")
    return all(statistics.mean(last[name]) - exact <= allowed for name in FORMATS)


def plot(curves: Curves, steps: int, file: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")

    figure, (whole, close) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    means = {name: torch.tensor(seeds).mean(0) for name, seeds in curves.items()}
    at = [(point + 1) * (steps // POINTS) for point in range(len(means[EXACT]))]
    for name, mean in means.items():
        style = {"color": "black", "linestyle": "--"} if name == PLAIN else {}
        whole.plot(at, mean, label=name, **style)
        if name != PLAIN:
            close.plot(at, 100 * (mean / means[EXACT] - 1))
    close.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="0.93", zorder=0)
    whole.set(xlabel="step", ylabel="held-out loss, mean of the seeds")
    close.set(xlabel="step", ylabel="over exact, % (shaded: 0.5 %)")
    whole.legend(frameon=False, fontsize="small")
    figure.savefig(file, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads(), help="default: all")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    parser.add_argument("--json", type=Path, metavar="FILE", help="for all curves")
    args = parser.parse_args()
    if args.steps < POINTS or args.seeds < 1 or args.jobs < 1:
        parser.error(f"--steps must be at least {POINTS}, and --seeds and --jobs at least 1")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")

    names = [*FORMATS, PLAIN]
    runs = [(name, seed, args.steps) for name in names for seed in range(args.seeds)]
    with multiprocessing.get_context("spawn").Pool(min(args.jobs, len(runs))) as pool:
        results = iter(pool.starmap(train, runs, chunksize=1))
    curves = {name: [next(results) for _ in range(args.seeds)] for name in names}
    as_good = judge(curves)
    if args.json:
        args.json.write_text(json.dumps(curves))
    if args.plot:
        plot(curves, args.steps, args.plot)
    return 0 if as_good else 1


if __name__ == "__main__":
    sys.exit(main())
