"""`cast`, and the model's state dict with masters in place of its weights."""

import pytest
import torch
from torch import nn

import halfstep
from halfstep import ArgumentError
from helpers import BF16, FP32, FP64, adamw, differences, noise, same_bits, snapshot, train


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)
        self.first, self.tied, self.rnn = nn.Linear(4, 4), nn.Linear(4, 4), nn.GRU(4, 4)
        self.tied.weight = self.first.weight
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.register_buffer("frequencies", torch.rand(5))
        self.note = seed

    def get_extra_state(self):
        return torch.tensor(self.note)

    def set_extra_state(self, state):
        self.note = int(state)


def test_cast_leaves_buffers_and_running_statistics_in_float32(device, half):
    model = Model().to(device)
    model.conv(noise((2, 3, 4, 4), 0).to(device)).sum().backward()
    assert halfstep.cast(model, half) is model
    wide = {name for name, value in model.state_dict().items() if value.dtype == FP32}
    assert wide == {
        "frequencies",
        *(f"norm.{n}" for n in model.norm.state_dict() if "num" not in n),
    }
    assert model.tied.weight is model.first.weight
    assert (model.conv.weight.grad.dtype, model.phase.dtype) == (half, torch.complex64)
    assert halfstep.cast(model, FP64).norm.running_mean.dtype == FP64


def test_a_cast_models_running_mean_does_not_stall():
    model = halfstep.cast(nn.Sequential(nn.BatchNorm1d(2, momentum=0.005), nn.Linear(2, 2)), BF16)
    for _ in range(1200):
        assert model(torch.tensor([[9.0, 9.0], [11.0, 11.0]], dtype=BF16)).dtype == BF16
    assert model[0].running_mean.tolist() == pytest.approx([10, 10], abs=0.05)


def test_cast_takes_the_buffers_that_are_named_or_make_a_weight():
    model = halfstep.cast(Model(), BF16, buffers=["frequencies", "running_*"])
    assert {t.dtype for t in model.state_dict().values() if t.is_floating_point()} == {BF16}
    for normed in (nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm):
        layer = halfstep.cast(normed(nn.Linear(2, 2)), BF16)
        assert layer(torch.ones(2, dtype=BF16)).dtype == BF16


def test_cast_refuses_other_types_and_unknown_buffers():
    with pytest.raises(ArgumentError, match="names no buffer"):
        halfstep.cast(Model(), BF16, buffers="frequency")
    with pytest.raises(ArgumentError, match="int8"):
        halfstep.cast(Model(), torch.int8)


@pytest.mark.parametrize("wraps", [False, True])
def test_a_float32_model_comes_back_bit_for_bit(device, half, wraps):
    given = Model(1).state_dict()
    model = halfstep.cast(Model().to(device), half)
    model.conv.to(memory_format=torch.channels_last)
    if wraps:
        opt = halfstep.wrap(torch.optim.Adam(model.parameters()), model=model, loss_scale=None)
    else:
        opt = adamw(model)
    opt.load_master_state_dict(given)
    found = opt.master_state_dict()
    torch.testing.assert_close(found, dict(given), rtol=0, atol=0)
    assert found["tied.weight"] is found["first.weight"]
    torch.testing.assert_close(model.first.weight.cpu(), given["first.weight"].to(half))
    Model().load_state_dict(found)


def test_training_goes_on_from_loaded_masters_as_in_float32(device):
    exact, model = (nn.Linear(30, 40).to(device) for _ in range(2))
    opts = adamw(exact), adamw(halfstep.cast(model, BF16))
    opts[1].load_master_state_dict(exact.state_dict())
    for seed in range(3):
        for own, opt in zip((exact, model), opts, strict=True):
            own.weight.grad = noise((40, 30), seed).to(BF16).to(own.weight)
            opt.step()
    assert same_bits(opts[1].master_state_dict()["weight"], exact.weight)


def test_frozen_weights_keep_their_type_and_get_no_state():
    model = halfstep.cast(nn.Linear(3, 4), BF16)
    model.bias.requires_grad_(False)
    opt = adamw(model)
    opt.load_master_state_dict(nn.Linear(3, 4).state_dict())
    assert {k: v.dtype for k, v in opt.master_state_dict().items()} == {
        "weight": FP32,
        "bias": BF16,
    }
    assert not opt.state.get(model.bias)


def test_a_dict_that_does_not_fit_changes_nothing_unless_told(caplog):
    model = halfstep.cast(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), BF16)
    opt = adamw(model)
    train(opt, [0])
    before = snapshot(opt)
    given = {"0.weight": noise((4, 3), 0), "0.bias": noise((5,), 0), "other": noise((1,), 0)}
    message = r"Missing: '1.bias', '1.weight'. Not in the model: 'other'. Of another .* '0.bias'"
    with pytest.raises(ArgumentError, match=message):
        opt.load_master_state_dict(given)
    with pytest.raises(ArgumentError, match="plain tensor"):
        opt.load_master_state_dict({"0.weight": [1.0]}, strict=False)
    assert differences(snapshot(opt), before) == []
    opt.load_master_state_dict(given, strict=False)
    assert differences(snapshot(opt), before) == [(0, "master_remainder"), (0, "weight")]
    assert "Not in the model" in caplog.text
