"""Train the small GPT in bf16 with FSDP2 and tensor parallel, or with halfstep's ZeRO.

    torchrun --standalone --nproc-per-node 4 examples/train_parallel.py
    torchrun --standalone --nproc-per-node 4 examples/train_parallel.py --zero 2

With FSDP2 the optimizer is built as in one process: halfstep reads the layout from the parameters.
With ZeRO the model is left as it is, and the optimizer takes one more keyword.
"""

import argparse
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import corpus
import halfstep
from gpt import GPT, Config

BATCH_ROWS = 8  # For each data-parallel rank.


def split(model: GPT, mesh: DeviceMesh) -> None:
    """Tensor parallel splits each MLP. FSDP shards all parameters along the other axis."""
    for block in model.blocks:
        plan = {"mlp.0": ColwiseParallel(), "mlp.2": RowwiseParallel()}
        parallelize_module(block, mesh["tensor"], plan)
        fully_shard(block, mesh=mesh["fsdp"])
    fully_shard(model, mesh=mesh["fsdp"])


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(model: GPT, optimizer: halfstep.AdamW, tokens: Tensor, steps: int) -> None:
    losses = []
    for step in range(1, steps + 1):
        batch = corpus.random_batch(tokens, BATCH_ROWS, model.config.context + 1).to(model.device)
        # FSDP gathers the weights in the model's __call__, which `model.loss` goes through.
        loss = model.loss(batch)
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

        if step in (1, steps) or step % 10 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            losses.append(mean.item())
            report = optimizer.report
            assert report is not None  # It is None only before the first step.
            say(f"step {step:4}: loss {losses[-1]:.3f}, norm {report.grad_norm:.3f}")
    say(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--tensor", type=int, help="tensor-parallel ranks beside FSDP; default: 2")
    layout.add_argument("--zero", type=int, choices=[1, 2], default=0, help="the ZeRO stage")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error(f"start it with: torchrun --standalone --nproc-per-node 4 {sys.argv[0]}")
    if args.tensor is None:
        args.tensor = 1 if args.zero else 2
    ranks, hidden = int(os.environ["WORLD_SIZE"]), 4 * Config().width
    if args.tensor < 1 or ranks % args.tensor or hidden % args.tensor:
        parser.error(f"--tensor must divide the {ranks} ranks and the MLP's width of {hidden}")
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    if args.device == "cuda" and not (torch.cuda.is_available() and halfstep.backends()["cuda"]):
        parser.error("--device cuda needs a GPU, and PyTorch and halfstep built with CUDA")
    return args


def main() -> int:
    args = parse_arguments()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    shape = (dist.get_world_size() // args.tensor, args.tensor)

    torch.manual_seed(0)  # All ranks start from the same weights.
    model = halfstep.cast(GPT(Config(layers=2)).to(args.device), torch.bfloat16)
    if args.zero:
        say(f"Training a GPT on {shape[0]} ranks with ZeRO stage {args.zero}")
    else:
        say(f"Training a GPT on {shape[0]} FSDP x {shape[1]} tensor-parallel ranks")
        split(model, init_device_mesh(args.device, shape, mesh_dim_names=("fsdp", "tensor")))
    optimizer = halfstep.AdamW(
        model, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1, max_grad_norm=1.0, zero=args.zero
    )

    torch.manual_seed(1 + dist.get_rank() // args.tensor)  # Tensor-parallel ranks share a batch.
    train(model, optimizer, corpus.encode(corpus.python_reference()), args.steps)

    memory = optimizer.memory()
    state = (memory["masters"] + memory["moments"]) / sum(p.numel() for p in model.parameters())
    say(f"Optimizer state on rank 0: {state:.1f} bytes a parameter; one process would hold 10.")
    mismatches = halfstep.check_replicas(optimizer)
    say("\n".join(map(str, mismatches)) or "All replicas agree, bit for bit.")
    dist.destroy_process_group()
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main())
