"""Every release must load what version 1 of the format holds. Never write these files again.

Two ranks under ZeRO saved `checkpoint` after four fp16 steps, of which one overflowed.
They held the buffers "strided" and "flat" in parts, so that each form of piece is there.
`expected.safetensors` is the same run's state in one process, written by the safetensors package.
`wrapped` and `8bit` are two steps in one process, each with its state dicts in a .pt file.
"""

import torch
from safetensors.torch import load_file

import halfstep
from checkpoints import VERSION_1, program, raw, version_1_model
from ranks import on_ranks, rank
from wrapping import Counting, Matrices, assert_same, whole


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


def test_a_wrapped_optimizers_state_loads_whole():
    model = Matrices(shapes=((3, 2), (2, 2), (4, 2)), seed=1)
    rules = Counting, torch.optim.Adafactor, torch.optim.RMSprop
    opt = halfstep.wrap([rule([p]) for rule, p in zip(rules, model.w, strict=True)], model=model)
    halfstep.load(VERSION_1 / "wrapped", opt, model)
    weights, expected = torch.load(VERSION_1 / "wrapped.pt")
    found = whole(model, opt)
    assert_same(
        [found[0], found[1]["state"], found[1]["wrapped"]],
        [weights, expected["state"], expected["wrapped"]],
    )


def test_8_bit_moments_load_whole():
    model = Matrices(shapes=((3, 20),), seed=1)
    opt = halfstep.AdamW(model, moments="8bit")
    halfstep.load(VERSION_1 / "8bit", opt, model)
    assert_same(opt.state_dict()["state"], torch.load(VERSION_1 / "8bit.pt")[1]["state"])


@on_ranks(2)
def test_each_rank_gets_its_own_buffers_and_values():
    model = torch.nn.Module()
    model.register_buffer("mean", torch.zeros(2))
    extra = halfstep.load(VERSION_1 / "per_rank", None, model)
    assert (model.mean.tolist(), extra["own"].tolist()) == ([10 + rank()] * 2, [*range(rank() + 1)])
