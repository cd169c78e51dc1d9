"""Every release must load what version 1 of the format holds. Never write these files again.

Two ranks under ZeRO saved `checkpoint` after four fp16 steps, of which one overflowed.
They held the buffers "strided" and "flat" in parts, so that each form of piece is there.
`expected.safetensors` is the same run's state in one process, written by the safetensors package.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import halfstep
from checkpoints import program, raw

DATA = Path(__file__).parents[1] / "data" / "checkpoint_v1"


def build():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 4), nn.Linear(3, 4))
    model[3].weight = model[2].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("strided", torch.zeros(2, 8))
    model.register_buffer("flat", torch.zeros(3, 3))
    return model.half()


def test_it_loads_whole():
    model = build()
    opt = halfstep.AdamW(model)
    extra = halfstep.load(DATA / "checkpoint", opt, model)

    found = dict(model.state_dict())
    for name, p in model.named_parameters():
        found |= {f"{name}:{key}": tensor for key, tensor in opt.state.get(p, {}).items()}
    expected = load_file(DATA / "expected.safetensors")
    expected |= {key: count.double() for key, count in expected.items() if key.endswith(":step")}
    assert {k: raw(t) for k, t in found.items()} == {k: raw(t) for k, t in expected.items()}

    (group,) = opt.state_dict()["param_groups"]
    settings = {"lr": 0.125, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1, "tag": (1, 2)}
    assert settings.items() <= group.items()
    run = group["halfstep"]
    assert (run["steps"], opt.loss_scale, run["loss_scale"]["clean_steps"]) == (4, 128, 2)

    assert raw(extra.pop("seen")) == raw(torch.tensor([True, False, True]))
    assert extra == {"epoch": 3, "best": (0.25, None), 7: {b"id"}, "own": None}


def test_the_program_reads_it(tmp_path):
    program("verify", DATA / "checkpoint")
    program("export", DATA / "checkpoint", tmp_path)
    expected = load_file(DATA / "expected.safetensors")
    exported = load_file(tmp_path / "model.safetensors")
    assert exported.keys() == build().state_dict().keys() - {"3.weight"}
    assert all(raw(tensor) == raw(expected[name]) for name, tensor in exported.items())
