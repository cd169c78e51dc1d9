"""plain_step.py DEVICE: one AdamW step there, which must give the CPU's bits.

It waits for the device after each stage, so the log's last line names the stage that failed.
"""

import sys

import torch

import halfstep


def take_step(device: str) -> dict[str, torch.Tensor]:
    def reached(stage: str) -> None:
        torch.get_device_module(device).synchronize()
        print(f"{device}: {stage}", flush=True)

    generator = torch.Generator().manual_seed(0)
    start, gradient = torch.randn(2, 1000, 1003, generator=generator).bfloat16()
    weight = start.to(device, copy=True).requires_grad_()
    weight.grad = gradient.to(device)
    reached("made the tensors")
    optimizer = halfstep.AdamW([weight], lr=0.01, max_grad_norm=1.0)
    reached("made the optimizer")
    optimizer.step()
    reached(f"took the step: {optimizer.report}")
    if torch.equal(weight.cpu(), start):
        sys.exit(f"The step on {device} left the weights as they were.")
    moments = {name: optimizer.state[weight][name] for name in ("exp_avg", "exp_avg_sq")}
    tensors = {"weight": weight, "master": optimizer.master(weight), **moments}
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def main(device: str) -> None:
    print(halfstep.__file__, halfstep.backends(), flush=True)
    expected, found = take_step("cpu"), take_step(device)
    differences = [
        f"{name} differs from the CPU's in {len(wrong)} elements, first at {wrong[0].tolist()}"
        for name in expected
        if len(wrong := (found[name] != expected[name]).nonzero())
    ]
    if differences:
        sys.exit("\n".join(differences))


if __name__ == "__main__":
    main(*sys.argv[1:])
