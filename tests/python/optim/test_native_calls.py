"""After the first, a step is one call into the extension, however many groups it has."""

import pytest
import torch

import halfstep
from helpers import BF16, FP16, make_model, model_loss
from native_calls import calls_of_a_step

OPTIMIZERS = {
    "plain": lambda groups: halfstep.AdamW(groups),
    "clipped": lambda groups: halfstep.AdamW(groups, max_grad_norm=1.0, skip_spikes=True),
    "8-bit": lambda groups: halfstep.Lion(groups, moments="8bit"),
    "fp32 sums": lambda groups: halfstep.SGD(groups, accumulate_in_fp32=True),
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_is_one_call(monkeypatch, device, dtype, kind):
    model = make_model(dtype, device)
    opt = OPTIMIZERS[kind]([{"params": [p]} for p in model.parameters()])
    assert calls_of_a_step(monkeypatch, opt, lambda: model_loss(model)) == ["step"]


def test_a_wrapped_optimizer_runs_inside_that_call(monkeypatch, device):
    model = make_model(BF16, device)
    opt = halfstep.wrap(torch.optim.RMSprop(model.parameters()))
    assert calls_of_a_step(monkeypatch, opt, lambda: model_loss(model)) == ["step"]
