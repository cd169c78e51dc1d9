"""Every release must load what version 1 of the format holds. Never write these files again.

Two ranks under ZeRO saved `checkpoint` after four fp16 steps, of which one overflowed.
They held the buffers "strided" and "flat" in parts, so that each form of piece is there.
`expected.safetensors` is the same run's state in one process, written by the safetensors package.
"""

import torch
from safetensors.torch import load_file

import halfstep
from checkpoints import VERSION_1, program, raw, version_1_model


def test_it_loads_whole():
    model = version_1_model()
    opt = halfstep.AdamW(model)
    extra = halfstep.load(VERSION_1 / "checkpoint", opt, model)

    found = dict(model.state_dict())
    for name, p in model.named_parameters():
        found |= {f"{name}:{key}": tensor for key, tensor in opt.state.get(p, {}).items()}
    expected = load_file(VERSION_1 / "expected.safetensors")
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
    program("verify", VERSION_1 / "checkpoint")
    program("export", VERSION_1 / "checkpoint", tmp_path)
    expected = load_file(VERSION_1 / "expected.safetensors")
    exported = load_file(tmp_path / "model.safetensors")
    assert exported.keys() == version_1_model().state_dict().keys() - {"3.weight"}
    assert all(raw(tensor) == raw(expected[name]) for name, tensor in exported.items())
