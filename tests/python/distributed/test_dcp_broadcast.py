"""`broadcast_from_rank0`, where only rank 0 has the dict."""

import copy

import pytest
import torch
from torch.distributed.checkpoint import state_dict as dcp

import halfstep
from ranks import CPU, on_ranks, rank


@pytest.mark.parametrize("wrapped", [False, True])
@on_ranks(2, CPU)
def test_every_rank_gets_the_state_the_recent_norms_and_the_seed(wrapped):
    def build(seed):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8).bfloat16()
        keywords = {"parallel": False, "skip_spikes": True, "seed": seed}
        if wrapped:
            return model, halfstep.wrap(torch.optim.RMSprop(model.parameters()), **keywords)
        return model, halfstep.AdamW(model, moments="bf16", **keywords)

    model, opt = build(seed=7)
    for size in (1, 2, 3):
        opt.backward(model(torch.full([8], size).bfloat16()).sum())
        opt.step()
        opt.zero_grad()
    options = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    saved = copy.deepcopy(dcp.get_optimizer_state_dict(model, opt, options=options))

    other, loaded = build(seed=0)
    other.load_state_dict(model.state_dict())
    dcp.set_optimizer_state_dict(other, loaded, saved if rank() == 0 else {}, options=options)
    found, expected = loaded.state_dict(), opt.state_dict()
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)
    assert found["param_groups"][0]["halfstep"] == expected["param_groups"][0]["halfstep"]
