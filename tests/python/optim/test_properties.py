"""Properties over random shapes, strides, dtypes and options."""

import copy
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

import halfstep
from helpers import (
    DTYPES,
    HAS_GRAD_DTYPE,
    INF,
    NAN,
    adamw,
    close_to,
    differences,
    exact_norm,
    make_param,
    named,
    noise,
    norm_tolerance,
    params_of,
    snapshot,
    step,
    train,
    with_reference,
)

dtypes = st.sampled_from(DTYPES)
norm_types = st.sampled_from([1.0, 2.0, INF]) | st.floats(1.0, 8.0)

# Small shapes of any rank, and lengths on either side of a vector, a block or a chunk of work.
shapes = st.lists(st.integers(0, 7), max_size=4).map(tuple) | st.builds(
    lambda power, offset: (2**power + offset,), st.integers(2, 16), st.integers(-1, 1)
)

options = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.just(0.0) | st.floats(1e-6, 0.5),
        "betas": st.tuples(st.floats(0.0, 0.99), st.floats(0.0, 0.999)),
        "eps": st.floats(1e-12, 1e-2),
        "weight_decay": st.floats(0.0, 0.5),
        "maximize": st.booleans(),
        "max_grad_norm": st.floats(1e-3, 1e3),
        "norm_type": norm_types,
        "clip_per_group": st.booleans(),
        "loss_scale": st.floats(0.25, 4096.0),
    },
)


@st.composite
def strided(draw, shape, dtype, device):
    """Random values with dimensions in any order, gaps between elements, and any offset."""
    strides, span = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = span * draw(st.sampled_from([1, 1, 1, 2]))
        span = strides[dim] * max(shape[dim], 1)
    offset = draw(st.integers(0, 9))
    storage = torch.full((offset + span,), NAN, dtype=dtype, device=device)
    return storage.as_strided(shape, strides, offset).copy_(noise(shape, draw(st.integers(0, 99))))


@st.composite
def parameters(draw, device, shapes=shapes):
    """A parameter with a gradient, each in a layout and dtype of its own."""
    shape, dtype = draw(shapes), draw(dtypes)
    p = torch.nn.Parameter(draw(strided(shape, dtype, device)))
    if HAS_GRAD_DTYPE:
        p.grad_dtype = dtype = draw(st.just(dtype) | dtypes)
    p.grad = draw(strided(shape, dtype, device))
    return p


@given(data=st.data(), options=options)
def test_any_step_matches_the_reference(device, data, options):
    params = data.draw(st.lists(parameters(device), min_size=1, max_size=4))
    cut = data.draw(st.integers(0, len(params)))
    _, reference = with_reference([{"params": params[:cut]}, {"params": params[cut:]}], **options)
    for _ in range(3):
        reference.step_both(grad_multiplier=data.draw(st.sampled_from([1.0, 0.3])))
        for p in params:
            present = p.grad is not None and data.draw(st.integers(0, 3))
            p.grad = data.draw(strided(p.shape, p.grad.dtype, device)) if present else None
    reference.check()


@given(data=st.data(), options=options, value=st.sampled_from([NAN, INF, -INF]))
def test_a_non_finite_element_anywhere_changes_nothing(device, data, options, value):
    params = data.draw(
        st.lists(parameters(device, shapes.filter(math.prod)), min_size=1, max_size=3)
    )
    opt = adamw(named(params), **options)
    assert not step(opt).skipped
    before = snapshot(opt)
    name, p = named(params)[data.draw(st.integers(0, len(params) - 1))]
    p.grad[tuple(data.draw(st.integers(0, size - 1)) for size in p.shape)] = value
    report = step(opt)
    assert report.skipped
    assert [(entry.name, entry.nans + entry.infs) for entry in report.non_finite] == [(name, 1)]
    assert not differences(snapshot(opt), before)


@given(
    values=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=40),
    norm_type=norm_types,
)
def test_any_finite_gradient_has_the_right_norm_and_a_finite_clipped_step(
    device, values, norm_type
):
    p = make_param((len(values),), torch.float32, device)
    p.grad = torch.tensor(values, dtype=torch.float32, device=device)
    opt = adamw([p], max_grad_norm=1.0, norm_type=norm_type)
    report = step(opt)
    assert not report.skipped
    assert report.grad_norm == close_to(exact_norm([p.grad], norm_type), norm_tolerance(norm_type))
    assert all(tensor.isfinite().all() for tensor in snapshot(opt).values())


@given(
    layout=st.lists(st.tuples(shapes, dtypes), min_size=1, max_size=2),
    policy=st.sampled_from(["torch", "deepspeed_fp16", "deepspeed", "megatron", "internlm"]),
    overflows=st.sets(st.integers(0, 7), max_size=4),
    saved_at=st.integers(0, 7),
)
def test_resuming_at_any_step_changes_no_bit(device, layout, policy, overflows, saved_at):
    def build(params):
        scale = halfstep.DynamicLossScale(policy, init_scale=64.0, growth_interval=2)
        return adamw(params, loss_scale=scale, max_grad_norm=1.0)

    original = build([make_param(shape, dtype, device) for shape, dtype in layout])
    train(original, range(saved_at), overflows)
    resumed = build(copy.deepcopy(params_of(original)))
    resumed.load_state_dict(original.state_dict())
    for opt in (original, resumed):
        train(opt, range(saved_at, 8), overflows)
    assert resumed.loss_scale == original.loss_scale
    assert not differences(snapshot(resumed), snapshot(original))


@given(
    policy=st.sampled_from(["torch", "deepspeed_fp16", "deepspeed", "megatron", "internlm"]),
    growth=st.floats(1.01, 100.0),
    interval=st.integers(1, 4),
    hysteresis=st.integers(1, 3),
    overflows=st.lists(st.booleans(), min_size=1, max_size=60),
)
def test_a_scale_stays_in_bounds_and_moves_the_right_way(
    policy, growth, interval, hysteresis, overflows
):
    scale = halfstep.DynamicLossScale(
        policy,
        init_scale=64.0,
        growth_factor=growth,
        backoff_factor=1 / growth,
        growth_interval=interval,
        hysteresis=hysteresis,
        min_scale=2.0,
        max_scale=1024.0,
        raise_error_at_min_scale=False,
    )
    for overflow in overflows:
        before = scale.scale
        scale.update(overflow)
        assert 2.0 <= scale.scale <= before if overflow else before <= scale.scale <= 1024.0
