"""Fit a bf16 linear model with whichever halfstep is importable, and fail unless it learns."""

import argparse
from pathlib import Path

import torch

import halfstep


def train() -> list[float]:
    torch.manual_seed(0)
    inputs = torch.randn(64, 40)
    target = torch.randn(40)
    weight = torch.zeros(40, dtype=torch.bfloat16, requires_grad=True)
    optimizer = halfstep.AdamW([weight], lr=0.1, max_grad_norm=1.0)
    losses = []
    for _ in range(60):
        loss = (inputs * (weight.float() - target)).sum(dim=1).square().mean()
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--expect-isa", help="the instruction set that halfstep must pick")
    parser.add_argument("--expect-under", type=Path, help="the folder that halfstep must be in")
    parser.add_argument("--expect-cuda", choices=["ON", "OFF"], help="whether CUDA is built in")
    args = parser.parse_args()

    isa = halfstep.backends()["cpu"]
    location = Path(halfstep.__file__).parent
    assert args.expect_isa in (None, isa), f"picked {isa}"
    assert not args.expect_under or location.is_relative_to(args.expect_under), location
    assert args.expect_cuda in (None, "ON" if halfstep.backends()["cuda_built"] else "OFF")

    losses = train()
    print(f"{location} on {isa}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 10


if __name__ == "__main__":
    main()
