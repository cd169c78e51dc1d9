"""Models whose parameters are replaced, sharded or swapped after the optimizer has seen them."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import halfstep
from halfstep import Parallel, StepError
from helpers import BF16, noise
from ranks import device_type, needs_fsdp2, on_ranks, rank


def net(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(dtype)


def train(model, opt, steps=2, set_to_none=True):
    for step in range(steps):
        batch = noise((6, 4), step).to(next(model.parameters()).dtype)
        model(batch).float().square().mean().backward()
        opt.step()
        opt.zero_grad(set_to_none)


def shard(model):
    mesh = init_device_mesh(device_type(), (2,))
    fsdp.fully_shard(model[0], mesh=mesh)
    return fsdp.fully_shard(model, mesh=mesh)


def assert_as_in_torch(model, steps):
    reference = net()
    train(reference, torch.optim.AdamW(reference.parameters(), lr=0.1), steps)
    whole = [halfstep.utils.full(p.detach()) for p in model.parameters()]
    torch.testing.assert_close(whole, [*reference.parameters()])


REPLACEMENTS = {
    "layer": lambda model: model.__setitem__(2, nn.Linear(4, 4)),
    "weight": lambda model: setattr(model[2], "weight", nn.Parameter(torch.ones(4, 4))),
    "assign": lambda model: model.load_state_dict(net().state_dict(), assign=True),
}


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_replaced_parameter_is_refused_until_the_groups_have_the_new_one(how, steps_before):
    model = net()
    opt = halfstep.SGD(model, lr=0.1)
    train(model, opt, steps_before)
    REPLACEMENTS[how](model)
    before = [p.clone() for p in model.parameters()]
    for _ in range(2):
        with pytest.raises(StepError, match=r"no longer has .*\.weight"):
            train(model, opt, 1)
    assert all(map(torch.equal, before, model.parameters()))
    opt.param_groups[0]["params"] = list(model.parameters())
    train(model, opt, 1)
    assert not any(map(torch.equal, before, model.parameters()))


def test_a_replacement_is_also_found_where_zeroed_gradients_are_kept():
    model = net()
    opt = halfstep.SGD(model)
    train(model, opt, set_to_none=False)
    model[2] = nn.Linear(4, 4)
    with pytest.raises(StepError, match="no longer has"):
        train(model, opt, 1, set_to_none=False)


def test_a_new_head_may_have_an_optimizer_of_its_own():
    model = net()
    opt = halfstep.SGD(model)
    train(model, opt)
    model[2] = nn.Linear(4, 4)
    _second = torch.optim.SGD(model[2].parameters())
    before = model[0].weight.clone()
    train(model, opt)
    assert not torch.equal(model[0].weight, before)


def test_parameters_may_be_moved_removed_or_left_to_another_optimizer():
    model = net().append(nn.Linear(4, 4))
    opt = halfstep.SGD([*model[:3].parameters()], model=model)
    model[0] = nn.Sequential(model[0])
    train(model, opt)
    model[2] = nn.Identity()
    train(model, opt)
    model[2] = nn.Linear(4, 4)
    opt.add_param_group({"params": model[2].parameters()})
    train(model, opt)


@needs_fsdp2
@on_ranks(2)
def test_fsdp2_may_run_a_forward_before_the_optimizer_is_built_but_not_shard_after():
    for build in (
        lambda model: halfstep.AdamW(model, lr=0.1),
        lambda model: halfstep.AdamW(model.parameters(), lr=0.1),
        lambda model: halfstep.AdamW([{"params": model.named_parameters()}], lr=0.1, model=model),
    ):
        model = shard(net())
        with torch.no_grad():
            model(torch.ones(1, 4))
        train(model, build(model))
        assert_as_in_torch(model, 2)

    for keywords in ({}, {"max_grad_norm": 1.0}):
        model = net()
        opt = halfstep.AdamW(model, **keywords)
        with pytest.raises(StepError, match="after you shard"):
            train(shard(model), opt)


@needs_fsdp2
@on_ranks(2)
def test_names_and_state_outlast_a_move_of_an_fsdp2_model():
    model, reference = shard(net()), net()
    for name, param in model.named_parameters():
        halfstep.place(param, name=f"stage.{name}")
    model.to(device_type())
    opt, plain = halfstep.AdamW(model, lr=0.1), torch.optim.AdamW(reference.parameters(), lr=0.1)
    for _ in range(2):
        train(model, opt)
        train(reference, plain)
        model.to(device_type())
    whole = [p.full_tensor() for p in model.parameters()]
    torch.testing.assert_close(whole, [*reference.parameters()])
    model(torch.ones(1, 4)).sum().backward()
    assert sorted(opt.grad_norms()) == sorted(f"stage.{n}" for n, _ in model.named_parameters())


@on_ranks(2)
def test_in_swap_mode_masters_and_placements_outlast_moves_and_loads(tmp_path):
    def build():
        model = net(BF16)
        model[0].weight.data += rank()
        model[2].weight.data += rank()
        halfstep.place(model[0].weight, name="split", stack=(rank(), 2))
        model[2].weight.tensor_model_parallel = True
        parallel = Parallel(tensor=torch.distributed.group.WORLD)
        return model, halfstep.AdamW(model, lr=0.1, parallel=parallel)

    def step(model, opt):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        opt.step()
        opt.zero_grad()

    torch.__future__.set_swap_module_params_on_conversion(True)  # The process ends with its test.
    (model, opt), (still, still_opt), (back, back_opt) = build(), build(), build()
    for _ in range(2):
        step(model, opt)
        step(still, still_opt)
        model.to(device_type()).load_state_dict(
            {k: v.clone() for k, v in model.state_dict().items()}
        )
    halfstep.save(tmp_path / "swapped", opt)
    halfstep.load(tmp_path / "swapped", back_opt)
    for p, q in zip(back.parameters(), still.parameters(), strict=True):
        assert torch.equal(back_opt.master(p), still_opt.master(q))
