"""The gradient norm and clipping."""

import math
from pathlib import Path

import pytest
import torch

from helpers import (
    BF16,
    FP32,
    FP64,
    INF,
    adamw,
    close_to,
    differences,
    exact_norm,
    make_param,
    make_params,
    mixed_params,
    norm_tolerance,
    set_grads,
    snapshot,
    step,
    train,
    with_reference,
)

NORM_TYPES = [1.0, 2.0, 3.0, INF]


def free_bytes(device):
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = 1024 * next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable"))
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return free if limit == "max" else min(free, int(limit) - 2**30)


def constant_gradient(size, value, dtype, device):
    p = torch.nn.Parameter(torch.zeros(size, dtype=dtype, device=device))
    p.grad = torch.full_like(p, value)
    return p


def test_norm_of_300_million_small_elements_is_exact(device):
    size = 300_000_000
    if free_bytes(device) < 18 * size:
        pytest.skip("needs 5.4 GB of free memory")
    p = constant_gradient(size, 0.001, BF16, device)
    assert step(adamw([p])).grad_norm == close_to(p.grad[0].item() * math.sqrt(size))


@pytest.mark.parametrize("norm_type", NORM_TYPES)
def test_norm_of_a_million_equal_elements_does_not_drift(device, dtype, norm_type):
    size = 1_000_003
    p = constant_gradient(size, 0.001, dtype, device)
    expected = close_to(p.grad[0].item() * size ** (1 / norm_type), norm_tolerance(norm_type))
    assert step(adamw([p], norm_type=norm_type)).grad_norm == expected


def test_small_elements_count_beside_a_large_one(device):
    p = constant_gradient(1_000_000, 2.0**-20, FP32, device)
    p.grad[0] = 1.0
    assert step(adamw([p])).grad_norm == close_to(math.sqrt(1 + 999_999 * 2.0**-40))


@pytest.mark.parametrize("norm_type", NORM_TYPES)
@pytest.mark.parametrize("magnitude", [5e37, 1e30, 1e-30], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_extreme_finite_gradients_are_clipped_not_skipped(device, dtype, magnitude, norm_type):
    params = make_params(dtype, device)
    _, reference = with_reference(params, max_grad_norm=1.0, norm_type=norm_type)
    set_grads(params, 0, scale=magnitude)
    report = reference.step_both()
    assert (report.clip_coef < 1) == (magnitude > 1)
    reference.check()


def test_huge_and_tiny_gradients_share_one_norm(device):
    params = make_params(BF16, device) + make_params(FP32, device)
    _, reference = with_reference(params, max_grad_norm=1.0)
    set_grads(params[::2], 0, scale=1e30)
    set_grads(params[1::2], 1, scale=1e-30)
    reference.step_both()
    reference.check()


@pytest.mark.parametrize("norm_type", NORM_TYPES)
@pytest.mark.parametrize("dtype", [torch.float16, BF16, FP32], ids=str)
def test_subnormal_gradients_have_their_exact_norm(device, dtype, norm_type):
    smallest = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    p = constant_gradient(1001, 3 * smallest, dtype, device)
    expected = close_to(3 * smallest * 1001 ** (1 / norm_type), norm_tolerance(norm_type))
    assert step(adamw([p], norm_type=norm_type)).grad_norm == expected


@pytest.mark.parametrize("norm_type", [1.0, 2.0, INF])
def test_fp64_gradients_are_measured_with_all_their_digits(device, norm_type):
    p = constant_gradient(1001, 1 + 2.0**-30, FP64, device)
    expected = close_to((1 + 2.0**-30) * 1001 ** (1 / norm_type))
    assert step(adamw([p], norm_type=norm_type)).grad_norm == expected


@pytest.mark.parametrize("norm_type", [1.0, 1.5, 2.0, 3.0, 10.0, 200.0, INF])
def test_every_norm_type_really_clips(device, dtype, norm_type):
    params = make_params(dtype, device)
    opt, reference = with_reference(
        params, max_grad_norm=0.5, norm_type=norm_type, betas=(0.0, 0.999)
    )
    set_grads(params, 0)
    report = reference.step_both()
    assert report.clip_coef == close_to(0.5 / (report.grad_norm + 1e-6))
    # With beta1 = 0 the first moment is the clipped gradient itself.
    clipped = [opt.state[p]["exp_avg"] for p in params]
    assert exact_norm(clipped, norm_type) == close_to(0.5, 2e-6)
    reference.check()


@pytest.mark.parametrize("norm_type", NORM_TYPES)
def test_four_dtypes_in_one_group_share_one_norm(device, norm_type):
    _, reference = with_reference(mixed_params(device), max_grad_norm=1.0, norm_type=norm_type)
    reference.train(range(3))
    reference.check()


@pytest.mark.parametrize("limit", [1e6, INF])
def test_a_norm_under_the_limit_changes_no_bit(device, limit):
    clipped, plain = adamw(mixed_params(device), max_grad_norm=limit), adamw(mixed_params(device))
    train(clipped, range(3))
    train(plain, range(3))
    assert clipped.report.clip_coef == plain.report.clip_coef == 1.0
    assert clipped.report.grad_norm == plain.report.grad_norm
    assert not differences(snapshot(clipped), snapshot(plain))


@pytest.mark.parametrize("norm_type", NORM_TYPES)
def test_zero_gradients_have_norm_zero_and_still_decay_the_weights(device, dtype, norm_type):
    params = make_params(dtype, device)
    _, reference = with_reference(params, max_grad_norm=1.0, norm_type=norm_type, weight_decay=0.5)
    set_grads(params, 0, scale=0.0)
    report = reference.step_both()
    assert (report.grad_norm, report.clip_coef) == (0.0, 1.0)
    reference.check()


@pytest.mark.parametrize("norm_type", NORM_TYPES)
@pytest.mark.parametrize("clip_per_group", [False, True])
def test_groups_are_clipped_together_or_each_by_its_own_norm(device, clip_per_group, norm_type):
    loud, quiet = make_params(BF16, device), make_params(FP32, device)
    _, reference = with_reference(
        [{"params": loud, "name": "loud"}, {"params": quiet, "name": "quiet"}],
        max_grad_norm=1.0,
        norm_type=norm_type,
        clip_per_group=clip_per_group,
    )
    set_grads(loud, 0)
    set_grads(quiet, 1, scale=1e-4)
    report = reference.step_both()
    reference.check()

    tolerance = norm_tolerance(norm_type)
    norms = {
        "loud": exact_norm([p.grad for p in loud], norm_type),
        "quiet": exact_norm([p.grad for p in quiet], norm_type),
    }
    assert report.group_norms == close_to(norms, tolerance)
    shared = 1 / (report.grad_norm + 1e-6)
    coefs = {"loud": shared, "quiet": shared}
    if clip_per_group:
        coefs = {"loud": 1 / (norms["loud"] + 1e-6), "quiet": 1.0}
    assert report.group_clip_coefs == close_to(coefs, tolerance)
    assert report.clip_coef == min(report.group_clip_coefs.values())


@pytest.mark.parametrize("norm_type", [1.0, 2.0, INF])
def test_norm_bits_do_not_depend_on_the_order_or_grouping_of_parameters(device, norm_type):
    params = [make_param((1000 + 37 * i,), FP32, device) for i in range(12)]
    for i, p in enumerate(params):
        set_grads([p], i, scale=3.0**i)
    layouts = [params, params[::-1], [{"params": params[i::3]} for i in range(3)]]
    assert len({step(adamw(layout, norm_type=norm_type)).grad_norm for layout in layouts}) == 1


def _through_halfstep(opt, loss):
    opt.backward(loss)
    return 1.0


def _through_a_grad_scaler(opt, loss):
    torch.amp.GradScaler(loss.device.type, init_scale=8.0).scale(loss).backward()
    return 8.0


def _assigned(opt, loss):
    (param,) = opt.param_groups[0]["params"]
    param.grad = torch.full_like(param, 1 / 64)
    return 1.0


def _from_autograd(opt, loss):
    (param,) = opt.param_groups[0]["params"]
    (param.grad,) = torch.autograd.grad(loss, param)
    return 1.0


@pytest.mark.parametrize(
    "backward", [_through_halfstep, _through_a_grad_scaler, _assigned, _from_autograd]
)
def test_grad_norms_divide_only_by_a_scale_that_the_gradients_carry(backward, device):
    param = make_param((16,), torch.float16, device)
    opt = adamw([param], loss_scale="auto")
    carried = backward(opt, param.float().sum() / 64)
    assert list(opt.grad_norms().values()) == [close_to(carried * 4 / 64)]


@pytest.mark.parametrize("has_main_grad", [False, True])
def test_grad_norms_after_a_step_are_still_unscaled(has_main_grad, device):
    param = make_param((16,), torch.float16, device)
    opt = adamw([param], loss_scale="auto")
    if has_main_grad:
        param.main_grad = torch.zeros_like(param, dtype=FP32)
    opt.backward(param.float().sum() / 64)
    if has_main_grad:
        param.main_grad += param.grad
        param.grad = None
    opt.step()
    for _ in range(2):
        assert list(opt.grad_norms().values()) == [close_to(4 / 64)]


def test_grad_norms_leave_a_grad_scalers_step_as_it_is(device):
    param = make_param((16,), torch.float16, device)
    opt = adamw([param], loss_scale="auto")
    scaler = torch.amp.GradScaler(param.device.type, init_scale=8.0)
    (param.grad,) = torch.autograd.grad(scaler.scale(param.float().sum() / 64), param)
    assert list(opt.grad_norms().values()) == [close_to(8 * 4 / 64)]
    scaler.step(opt)
    assert opt.report.grad_norm == close_to(4 / 64)
