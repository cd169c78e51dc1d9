"""Rare things that autograd, threads and trainers do."""

import copy
import io

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    FP32,
    adamw,
    differences,
    make_param,
    make_params,
    named,
    snapshot,
    step,
    train,
)


def test_state_with_an_empty_parameter_can_be_saved(device, dtype):
    params = make_params(dtype, device, [(4,), (0,), (0, 3), (2,)])
    opt = adamw(params)
    train(opt, [0])
    file = io.BytesIO()
    torch.save(opt.state_dict(), file)
    before = snapshot(opt)
    opt.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert not differences(before, snapshot(opt))


def test_a_lazily_negated_gradient_moves_the_weight_the_right_way(device):
    real, imag = (torch.nn.Parameter(torch.ones(1, device=device)) for _ in range(2))
    imag.grad = torch.tensor([-3j], device=device).conj().imag
    real.grad = torch.tensor([3.0], device=device)
    assert imag.grad.is_neg()
    step(adamw([real, imag]))
    assert imag.item() == real.item() < 1


def test_a_gradient_of_zeros_without_memory_is_stepped(device):
    p = make_param((5,), FP32, device)
    opt = adamw([p])
    torch.sgn(p).sum().backward()
    assert step(opt).grad_norm == 0
    assert opt.state[p]["step"] == 1


def test_edits_through_the_callers_own_group_count(device):
    first, added = ({"params": [make_param((5,), FP32, device)]} for _ in range(2))
    opt = adamw([first])
    opt.add_param_group(added)
    first["lr"] = added["lr"] = 0.0
    before = [group["params"][0].clone() for group in (first, added)]
    train(opt, [0])
    assert all(map(torch.equal, before, [first["params"][0], added["params"][0]]))


def test_named_parameters_in_another_order_get_their_own_state(device):
    params = make_params(BF16, device, [(4,), (4,)])
    source, target = adamw(named(params)), adamw(named(params)[::-1])
    train(source, [0])
    target.load_state_dict(source.state_dict())
    for p in params:
        assert torch.equal(target.state[p]["exp_avg"], source.state[p]["exp_avg"])
    assert target.param_groups[0]["param_names"] == ["layer1.weight", "layer0.weight"]


def test_an_interrupted_load_is_finished_by_the_next_call(device, monkeypatch):
    source, target = (adamw(make_params(BF16, device)) for _ in range(2))
    train(source, range(3))
    train(target, [7])
    saved = copy.deepcopy(source.state_dict())

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.Tensor, "copy_", interrupt)
        target.load_state_dict(saved)
    for opt in (source, target):
        train(opt, [3])
    assert {key for _, key in differences(snapshot(source), snapshot(target))} <= {
        "weight",
        "master_remainder",
    }
    assert all(entry["step"] == 3 for entry in saved["state"].values())


def test_interleaved_views_step_unless_they_share_an_element(device):
    base = torch.zeros(4, 4, device=device)
    left, right, wide = map(torch.nn.Parameter, (base[:, :2], base[:, 2:], base[:, 1:]))
    train(adamw([left, right]), [0])
    assert base.ne(0).all()
    with pytest.raises(halfstep.StepError, match="share memory"):
        train(adamw([left, wide]), [0])


def test_a_parameter_in_two_groups_that_differ_slightly_is_refused(device):
    p = make_param((3,), FP32, device)
    for other in ({"lr": torch.tensor(1.04e-3)}, {"lr": torch.tensor(1e-3), "lr_scale": 0.1}):
        with pytest.raises(halfstep.ArgumentError, match="more than one"):
            adamw(
                [{"params": [("a", p)], "lr": torch.tensor(1e-3)}, {"params": [("b", p)], **other}]
            )


def test_a_scale_given_to_two_live_optimizers_warns(device):
    scale = halfstep.DynamicLossScale()
    first = adamw(make_params(FP16, device), loss_scale=scale)
    with pytest.warns(UserWarning, match="Another optimizer holds"):
        second = adamw(make_params(FP16, device), loss_scale=scale)
    assert first.loss_scale == second.loss_scale


def test_ctrl_c_while_the_engine_regroups_loses_no_parameter(monkeypatch):
    params = [torch.ones(2, requires_grad=True) for _ in range(6)]
    opt = halfstep.SGD(params, lr=1.0)

    def interrupted(param):
        if param is params[3]:
            raise KeyboardInterrupt
        return False

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("halfstep._torch.local_tensors.is_indirect", interrupted)
        opt.backward(sum(p.sum() for p in params))
    sum(p.sum() for p in params).backward()
    opt.step()
    assert not any(p.any() for p in params)


def test_a_tensor_subclass_of_the_users_may_lie_in_the_state():
    class Closed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return NotImplemented

    param = torch.ones(2, requires_grad=True)
    param.grad = torch.ones(2)
    opt = halfstep.SGD([param], lr=1.0)
    opt.step()
    opt.state[param]["mine"] = torch.ones(1).as_subclass(Closed)
    opt.step()
    assert param.tolist() == [-1, -1]
