"""Train the example GPT with AdamW and with Muon, each at its best learning rate."""

import argparse
import importlib
import multiprocessing
import sys
from pathlib import Path

import torch

import corpus
import halfstep
from compare_formats import split_text
from gpt import GPT, Config
from train_gpt import BATCH_ROWS, OPTIMIZERS, warmup_then_cosine

RATES = {"adamw": [1.5e-3, 3e-3, 6e-3], "muon": [5e-3, 1e-2, 2e-2]}
POINTS = 10

Curve = list[float]  # Held-out losses.


def train(name: str, lr: float, seed: int, steps: int) -> Curve:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = halfstep.cast(GPT(Config()), torch.bfloat16)
    tokens, held_out = split_text(model.config.context + 1)
    optimizer = OPTIMIZERS[name](model, lr=lr, weight_decay=0.1, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: warmup_then_cosine(i, steps))
    losses = []
    for step in range(1, steps + 1):
        model.loss(corpus.random_batch(tokens, BATCH_ROWS, model.config.context + 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (steps // POINTS) == 0:
            with torch.no_grad():
                losses.append(model.loss(held_out).item())
    print(f"{name}, lr {lr:g}, seed {seed}: {losses[-1]:.4f}", file=sys.stderr, flush=True)
    return losses


def best_runs(name: str, steps: int, seeds: int) -> tuple[float, list[Curve]]:
    """Seed 0 picks the rate, by factors of two, until a worse one lies on each side of it."""
    rates, tried = RATES[name], dict[float, Curve]()
    while rates:
        tried |= {lr: train(name, lr, 0, steps) for lr in rates}
        best = min(tried, key=lambda lr: tried[lr][-1])
        rates = [lr for lr in (best / 2, best * 2) if lr not in tried]
    return best, [tried[best], *(train(name, best, seed, steps) for seed in range(1, seeds))]


def plot(runs: dict[str, list[Curve]], steps: int, file: Path) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for label, curves in runs.items():
        losses = torch.tensor(curves)
        at = [(point + 1) * (steps // POINTS) for point in range(losses.size(1))]
        axes.plot(at, losses.mean(0), label=label)
        axes.fill_between(at, losses.amin(0), losses.amax(0), alpha=0.25)
    axes.set(xlabel="step", ylabel="held-out loss (shaded: the seeds' range)")
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    args = parser.parse_args()
    if args.steps < POINTS or args.seeds < 1:
        parser.error(f"--steps must be at least {POINTS}, and --seeds at least 1")
    if args.plot:
        importlib.import_module("matplotlib")  # Now, and not after the runs.

    with multiprocessing.get_context("spawn").Pool(len(RATES)) as pool:
        results = pool.starmap(best_runs, [(name, args.steps, args.seeds) for name in RATES])
    runs = {f"{name}, lr {lr:g}": own for name, (lr, own) in zip(RATES, results, strict=True)}
    for label, curves in runs.items():
        print(f"{label:<20}", *(f"{curve[-1]:.4f}" for curve in curves))
    if args.plot:
        plot(runs, args.steps, args.plot)


if __name__ == "__main__":
    main()
