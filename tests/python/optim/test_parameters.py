"""Parameters that come and go, lie oddly in memory, are tied, or are replaced."""

import gc
import weakref

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    NAN,
    adamw,
    differences,
    make_model,
    make_param,
    make_params,
    mixed_params,
    model_loss,
    named,
    noise,
    params_of,
    same_bits,
    set_grads,
    snapshot,
    step,
    train,
    wide,
    with_reference,
)


def test_a_parameter_without_a_gradient_is_left_alone(device, dtype):
    params = make_params(dtype, device)
    opt, reference = with_reference(params, weight_decay=0.5, max_grad_norm=1.0)
    for seed, absent in enumerate([0, 1, 1, 2, 0, 1]):
        set_grads(params, seed)
        params[absent].grad = None
        before = snapshot(opt)
        reference.step_both()
        assert absent not in {i for i, _ in differences(snapshot(opt), before)}
    assert [opt.state[p]["step"].item() for p in params] == [4, 3, 5]
    reference.check()


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_step_with_no_gradient_at_all_changes_nothing(device, earlier_steps):
    scale = halfstep.DynamicLossScale(init_scale=4.0, growth_interval=1)
    opt = adamw(mixed_params(device), weight_decay=0.5, loss_scale=scale, max_skipped_steps=1)
    train(opt, range(earlier_steps))
    opt.zero_grad()
    before, scale_before = snapshot(opt), opt.loss_scale
    for _ in range(3):
        opt.step()
    assert not differences(snapshot(opt), before)
    assert opt.loss_scale == scale_before
    assert opt.report.grad_norm == 0


def test_frozen_parameters_get_no_state(device, dtype):
    params = make_params(dtype, device)
    frozen = params[1].requires_grad_(False)
    before = frozen.clone()
    opt, reference = with_reference(params, weight_decay=0.5)
    reference.train(range(2))
    reference.check()
    assert frozen not in opt.state
    assert same_bits(frozen, before)


def test_parameters_can_be_frozen_and_unfrozen_in_mid_run(device, dtype):
    model = make_model(dtype, device)
    model[0].requires_grad_(False)
    opt, reference = with_reference(model, max_grad_norm=0.1)
    for seed, frozen in enumerate([0, 0, 2, 2, 2, 0]):
        model.requires_grad_(True)
        model[frozen].requires_grad_(False)
        opt.zero_grad()
        model_loss(model, seed).backward()
        reference.step_both()
    assert [opt.state[p]["step"].item() for p in model.parameters()] == [3] * 4
    reference.check()


@pytest.mark.parametrize("norm_type", [2.0, 3.0, INF])
@pytest.mark.parametrize("shapes", [[(), (0,), (3, 0, 2), (1,), (5,)], [(0,)], [()]], ids=str)
def test_empty_and_scalar_parameters_are_stepped(device, shapes, norm_type):
    params = mixed_params(device, shapes)
    _, reference = with_reference(params, max_grad_norm=0.1, norm_type=norm_type)
    reference.train(range(3))
    reference.check()


@pytest.mark.parametrize("clip_per_group", [False, True])
def test_empty_groups_have_norm_zero(device, clip_per_group):
    groups = [{"params": []}, {"params": make_params(BF16, device)}, {"params": []}]
    opt, reference = with_reference(groups, max_grad_norm=1.0, clip_per_group=clip_per_group)
    reference.train(range(2))
    reference.check()
    assert opt.report.group_norms == {0: 0.0, 1: opt.report.grad_norm, 2: 0.0}


def test_a_group_added_in_mid_run_starts_at_step_one_and_joins_the_norm(device, dtype):
    opt, reference = with_reference(make_params(BF16, device), max_grad_norm=1.0)
    reference.train(range(3))
    opt.add_param_group({"params": make_params(dtype, device), "lr": 0.1})
    reference.train(range(3, 5))
    assert [opt.state[p]["step"].item() for p in params_of(opt)] == [5, 5, 5, 2, 2, 2]
    reference.check()


def test_hundreds_of_small_tensors_are_each_stepped_once(device):
    params = mixed_params(device, [(n,) for n in range(1, 101)])
    _, reference = with_reference(params, max_grad_norm=1.0)
    reference.train(range(2))
    reference.check()


def laid_out(values, layout):
    """A tensor with these 4-d values whose memory is arranged in the given way."""
    if layout == "channels_last":
        return values.contiguous(memory_format=torch.channels_last)
    if layout == "transposed":
        return values.transpose(0, 3).contiguous().transpose(0, 3)
    if layout == "odd_offset":
        return values.new_zeros(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "every_other":
        return values.new_zeros((*values.shape, 2))[..., 1].copy_(values)
    return values.contiguous()


LAYOUTS = ["contiguous", "channels_last", "transposed", "odd_offset", "every_other"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_right_elements_are_updated_whatever_the_strides(device, dtype, layout):
    shape = (7, 5, 11, 13)
    p = torch.nn.Parameter(laid_out(noise(shape, 0).to(device, dtype), layout))
    address, strides = p.data_ptr(), p.stride()
    _, reference = with_reference([p], max_grad_norm=1.0)
    for seed, grad_layout in enumerate(LAYOUTS, start=1):
        p.grad = laid_out(noise(shape, seed).to(device, dtype), grad_layout)
        reference.step_both()
        reference.check()
    assert (p.data_ptr(), p.stride()) == (address, strides)


def test_a_broadcast_gradient_counts_once_for_every_element(device, dtype):
    p = make_param((9, 33), dtype, device)
    _, reference = with_reference([p], max_grad_norm=1.0)
    p.grad = noise((33,), 0).to(device, dtype).expand(9, 33)
    reference.step_both()
    reference.check()


@pytest.mark.parametrize("view", [slice(3, 40), slice(1, 90, 3)], ids=str)
def test_memory_around_a_view_is_neither_read_nor_written(device, dtype, view):
    weights = torch.full((100,), 7.0, dtype=dtype, device=device)
    grads = torch.full_like(weights, NAN)
    p = torch.nn.Parameter(weights[view])
    p.grad = grads[view].fill_(1.0)
    _, reference = with_reference([p], lr=0.5)
    reference.step_both()
    reference.check()
    weights[view] = 7.0
    assert (weights == 7.0).all()


def test_neighbours_in_one_flat_buffer_are_separate_parameters(device, dtype):
    flat = noise((100,), 0).to(device, dtype)
    params = [torch.nn.Parameter(part) for part in flat.split([1, 33, 66])]
    _, reference = with_reference(params)
    reference.train(range(2))
    reference.check()
    assert same_bits(flat, torch.cat(params))


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize(
    "listing",
    [
        lambda p, q: [p, q, p],
        lambda p, q: [("embedding", p), ("body", q), ("head", p)],
        lambda p, q: [{"params": [("embedding", p), ("body", q)]}, {"params": [("head", p)]}],
        lambda p, q: torch.nn.ParameterList([p, q, p]),
        lambda p, q: [torch.nn.ParameterList([p, q]), torch.nn.ParameterList([p])],
    ],
    ids=["twice", "two_names", "two_equal_groups", "in_a_module", "in_two_modules"],
)
def test_a_tied_weight_is_counted_and_updated_once(device, listing):
    tied = adamw(listing(*make_params(BF16, device)[1:]), max_grad_norm=1.0)
    plain = adamw(make_params(BF16, device)[1:], max_grad_norm=1.0)
    assert len(tied.param_groups[0]["params"]) == len(params_of(tied)) == 2
    train(tied, range(2))
    train(plain, range(2))
    assert tied.report.grad_norm == plain.report.grad_norm
    assert not differences(snapshot(tied), snapshot(plain))


def test_a_tied_weight_in_groups_with_different_settings_is_refused(device):
    p = make_param((3,), BF16, device)
    with pytest.raises(halfstep.ArgumentError, match=r"embedding|head"):
        adamw([{"params": [("embedding", p)]}, {"params": [("head", p)], "weight_decay": 0.0}])


def test_groups_that_are_added_in_a_row_reach_the_engine_at_once(device):
    ours, theirs = ([make_param((3,), FP32, device, i) for i in range(20)] for _ in range(2))
    opt, reference = halfstep.SGD(ours[:1], lr=0.5), torch.optim.SGD(theirs[:1], lr=0.5)
    regroupings = opt._engine.generation
    for optimizer, params in ((opt, ours), (reference, theirs)):
        for number, p in enumerate(params[1:]):
            optimizer.add_param_group({"params": [p], "lr": 2.0**-number})
    for bad in ({"params": ours[-1:]}, {"params": [], "lr": -1.0}):
        with pytest.raises(halfstep.ArgumentError):
            opt.add_param_group(bad)
    assert opt._engine.generation - regroupings < 5
    opt.add_param_group({"params": [late := make_param((3,), FP32, device)]})
    assert torch.equal(opt.master(late), late)
    for optimizer, params in ((opt, ours), (reference, theirs)):
        sum(p.sum() for p in params).backward()
        optimizer.step()
    assert all(map(torch.equal, ours, theirs))


def test_adding_a_parameter_that_is_already_there_is_refused(device):
    params = make_params(BF16, device)
    opt = adamw(params)
    with pytest.raises(halfstep.ArgumentError):
        opt.add_param_group({"params": params[:1]})
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize("second", [slice(0, 10), slice(9, 20), slice(3, 5)], ids=str)
def test_two_parameters_on_the_same_memory_are_refused(device, second):
    flat = noise((20,), 0).to(device, BF16)
    before = flat.clone()
    params = [torch.nn.Parameter(flat[:10]), torch.nn.Parameter(flat[second])]
    opt = adamw(named(params))
    set_grads(params, 0)
    with pytest.raises(halfstep.StepError, match=r"(?s)layer\d.*layer\d"):
        opt.step()
    assert same_bits(flat, before)


def test_parameters_tied_through_data_in_mid_run_are_refused(device):
    params = make_params(FP32, device, [(5,), (5,)])
    opt = adamw(params)
    train(opt, [0])
    params[1].data = params[0].data
    with pytest.raises(halfstep.StepError):
        opt.step()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_storage_is_followed_and_the_old_one_left_alone(device, dtype, layout):
    p = make_param((3, 4, 5, 6), dtype, device)
    _, reference = with_reference([p])
    reference.train(range(2))
    old = p.data
    before = old.clone()
    p.data = laid_out(old.clone(), layout)
    reference.train(range(2, 4))
    reference.check()
    assert same_bits(old, before)


def test_a_model_may_be_cast_before_the_first_step(device, dtype):
    model = make_model(FP32, device)
    _, reference = with_reference(model)
    model.to(dtype)
    reference.train(range(2))
    reference.check()


@pytest.mark.parametrize(
    "replace",
    [lambda t: t.to(FP32), lambda t: t.to(FP16), lambda t: t[:4].clone(), lambda t: t.view(16, 8)],
    ids=["wider", "same_width", "smaller", "reshaped"],
)
def test_a_parameter_that_no_longer_fits_its_state_is_refused_by_name(device, replace):
    params = make_params(BF16, device)
    opt = adamw(named(params))
    train(opt, [0])
    opt.zero_grad()
    params[1].data = replace(params[1].data)
    for p in params:
        p.grad = torch.ones_like(p)
    before = snapshot(opt)
    with pytest.raises(halfstep.StepError, match=r"layer1\.weight"):
        opt.step()
    assert not differences(snapshot(opt), before)


def test_dropping_the_state_lets_a_cast_model_go_on(device):
    model = make_model(BF16, device)
    opt, reference = with_reference(model)
    train(opt, [0])
    model.to(FP32)
    with pytest.raises(halfstep.StepError):
        opt.step()
    opt.state.clear()
    reference.train(range(2))
    reference.check()


def test_a_rewritten_parameter_list_is_followed(device, dtype):
    old, new = make_params(dtype, device), make_param((4, 9), dtype, device)
    opt, reference = with_reference(old)
    reference.train(range(2))
    dropped = wide(old[1])
    opt.param_groups[0]["params"] = [old[2], new, old[0]]
    reference.train(range(2, 4))
    assert torch.equal(wide(old[1]), dropped)
    del reference.slots[old[1]]
    reference.check()


def test_a_parameter_moved_to_another_group_takes_that_groups_settings(device):
    a, b, c = make_params(BF16, device)
    opt, reference = with_reference([{"params": [a, b]}, {"params": [c], "lr": 0.3}])
    reference.train(range(2))
    opt.param_groups[1]["params"].insert(0, opt.param_groups[0]["params"].pop())
    reference.train(range(2, 4))
    reference.check()


def test_backward_through_a_graph_from_before_the_step_raises(device, dtype):
    p = make_param((5,), dtype, device)
    opt = adamw([p])
    loss = (p * p).sum()
    loss.backward(retain_graph=True)
    opt.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_graph_on_a_parameter_that_was_not_stepped_stays_usable(device):
    stepped, idle = make_params(FP32, device)[:2]
    opt = adamw([stepped, idle])
    loss = (idle * idle).sum()
    set_grads([stepped], 0)
    opt.step()
    loss.backward()
    assert torch.equal(idle.grad, 2 * idle)


def test_the_optimizer_does_not_keep_gradients_alive(device):
    params = make_params(BF16, device)
    opt = adamw(params)
    set_grads(params, 0)
    storages = [weakref.ref(p.grad.untyped_storage()) for p in params]
    params[0].grad[0] = NAN
    opt.step()
    opt.zero_grad()
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3
    assert [entry.nans for entry in opt.report.non_finite] == [1]


def test_plain_leaf_tensors_serve_as_parameters(device, dtype):
    tensors = [noise((5,), seed).to(device, dtype).requires_grad_() for seed in range(2)]
    _, reference = with_reference(iter(tensors))
    reference.train(range(2))
    reference.check()


def test_weights_and_norms_have_the_same_bits_for_any_layout_of_the_gradient(device, dtype):
    shape, results = (7, 5, 11, 13), []
    for layout in LAYOUTS:
        p = make_param(shape, dtype, device)
        opt = adamw([p], max_grad_norm=1.0)
        p.grad = laid_out(noise(shape, 1).to(device, dtype), layout)
        results.append((step(opt).grad_norm, snapshot(opt)))
    for norm, state in results[1:]:
        assert norm == results[0][0]
        assert not differences(state, results[0][1])
