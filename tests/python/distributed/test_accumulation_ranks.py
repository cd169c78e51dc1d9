"""accumulate_in_fp32, a GradScaler and torch.compile, on several ranks."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

import halfstep
from halfstep import ArgumentError, Parallel, StepError
from helpers import BF16, FP16, FP32, close_to, exact_norm, make_model, model_loss
from ranks import HAS_FSDP2, device_type, from_all, on_ranks, rank, this_device
from wrapping import ByHand, Matrices, assert_same

LAYOUTS = ["ddp", "averaged", 1, 2] + ["fsdp2"] * HAS_FSDP2


def momentum(params):
    return optim.SGD(params, lr=1.0, momentum=0.5)


def start(layout, dtype=BF16, wraps=False, ddp=None, **options):
    """The model as it is called, its optimizer, and the run by hand."""
    model = Matrices(dtype)
    hand = ByHand(model.w, momentum, options.get("max_grad_norm"))
    if layout == "ddp":
        model = DistributedDataParallel(model, **ddp or {})
    elif layout == "fsdp2":
        fsdp.fully_shard(model, mesh=init_device_mesh(device_type(), (2,)))
    elif layout == "averaged":
        options["parallel"] = Parallel(data=dist.group.WORLD)
    else:
        options["zero"] = layout
    if wraps:
        return model, halfstep.wrap(momentum(model.parameters()), model=model, **options), hand
    return model, halfstep.SGD(model, lr=1.0, momentum=0.5, **options), hand


def check(model, opt, hand):
    assert_same([opt.master(p) for p in model.parameters()], hand.masters)


def micro_batch(number, of_rank):
    """Its mean over two ranks is exact in 16 bits. A sum with the first needs more."""
    size = 256 if number == 0 else 1 / 4
    return [(g.clamp(-3, 3) + 2 * of_rank) * size for g in Matrices().gradients(number)]


def mean_of(batches):
    """Of two ranks' sums."""
    columns = ([g for g in column if g is not None] for column in zip(*batches, strict=True))
    return [sum(column) / 2 if column else None for column in columns]


@on_ranks(2)
def test_the_step_gets_the_mean_of_the_fp32_sums():
    for case, (layout, holds_back) in enumerate(product(LAYOUTS, (False, True))):
        wraps = case % 3 == 0
        views = {"gradient_as_bucket_view": wraps}
        model, opt, hand = start(layout, BF16, wraps, views, accumulate_in_fp32=True)
        no_sync = (model if layout == "ddp" else opt).no_sync if holds_back else nullcontext
        for count in (3, 1):
            for number in range(count):
                with no_sync() if number < count - 1 else nullcontext():
                    model(micro_batch(number, rank())).backward()
                if number == 1 and not holds_back:
                    opt.grad_norms()  # It averages what there is so far.
            opt.step(grad_multiplier=0.25)
            (model if holds_back else opt).zero_grad()
            mean = mean_of(micro_batch(n, r) for n in range(count) for r in (0, 1))
            assert count == 1 or not torch.equal(mean[1], mean[1].to(BF16).float())
            assert opt.report.grad_norm == close_to(hand.step([g / 4 for g in mean]))
        check(model, opt, hand)


@on_ranks(2)
def test_parameters_that_some_ranks_or_micro_batches_do_not_use():
    # For each micro-batch, what rank 0 and rank 1 use. Nobody uses the last parameter.
    schedule = [([0, 1, 2], [0, 1]), ([0, 3], [0, 1]), ([0], [0, 3])]

    def batch(number, of_rank):
        gradients = Matrices().gradients(2 * number + of_rank)
        return [
            g.sign() if i in schedule[number][of_rank] else None for i, g in enumerate(gradients)
        ]

    for layout, holds_back in product(["ddp", "averaged", 1, 2], (False, True)):
        unused = {"find_unused_parameters": True}
        model, opt, hand = start(layout, ddp=unused, accumulate_in_fp32=True)
        no_sync = (model if layout == "ddp" else opt).no_sync if holds_back else nullcontext
        for _ in range(2):
            for number in range(3):
                with no_sync() if number < 2 else nullcontext():
                    model(batch(number, rank())).backward()
            opt.step()
            opt.zero_grad()
            mean = mean_of(batch(n, r) for n in range(3) for r in (0, 1))
            assert opt.report.grad_norm == close_to(hand.step(mean))
        check(model, opt, hand)
        assert not opt.state.get([*model.parameters()][4])


@on_ranks(2)
def test_sums_that_nobody_would_average_are_refused():
    model = Matrices()
    with pytest.raises(ArgumentError, match="Pass the DDP module"):
        halfstep.SGD(model, accumulate_in_fp32=True)
    opt = halfstep.SGD(model, accumulate_in_fp32=True, parallel=False)
    ddp = DistributedDataParallel(model)
    ddp(micro_batch(0, rank())).backward()
    with pytest.raises(StepError, match="Pass the DDP module"):
        opt.step()

    model = Matrices()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["w.0"])
    with pytest.raises(ArgumentError, match="DDP ignores"):
        halfstep.SGD(DistributedDataParallel(model), accumulate_in_fp32=True)
    with pytest.raises(ArgumentError, match="FSDP1"):
        model = fsdp.FullyShardedDataParallel(Matrices(), device_id=this_device())
        halfstep.SGD(model, accumulate_in_fp32=True)


@on_ranks(2)
def test_halfsteps_clip_grad_norm_sees_the_last_micro_batch_too():
    for layout in ("averaged", "ddp", 2):
        model, opt, _ = start(layout, accumulate_in_fp32=True)
        for number in range(3):
            model(micro_batch(number, rank())).backward()
        parallel = Parallel(data=dist.group.WORLD) if layout == "averaged" else None
        norm = halfstep.clip_grad_norm_(model, 1.0, parallel=parallel)
        mean = mean_of(micro_batch(n, r) for n in range(3) for r in (0, 1))
        assert norm.item() == close_to(exact_norm(mean))
        opt.step()
        assert opt.report.grad_norm * opt.report.clip_coef == close_to(1.0, 1e-6)


@on_ranks(2)
def test_every_grad_scaler_follows_an_overflow_on_one_rank():
    ways = [(FP32, "plain"), (FP32, "unscales"), (FP16, "plain"), (FP16, "sums")]
    for case, (layout, (dtype, way)) in enumerate(product(LAYOUTS, ways)):
        options = {"max_grad_norm": 1.0, "accumulate_in_fp32": way == "sums"}
        model, opt, hand = start(layout, dtype, wraps=case % 3 == 0, **options)
        kind = ShardedGradScaler if layout == "fsdp2" and dtype == FP16 else torch.amp.GradScaler
        scaler = kind(device_type(), init_scale=64, growth_interval=2)
        for seed, scale in enumerate([64, 32, 32], start=1):
            gradients = micro_batch(seed, rank())
            if seed == 2 and rank() == 1:
                gradients[1][0, 0] = 1e38
            scaler.scale(model(gradients)).backward()
            if way == "unscales":
                scaler.unscale_(opt)
            scaler.step(opt, grad_multiplier=2.0)
            scaler.update()
            opt.zero_grad()
            assert (opt.report.skipped, scaler.get_scale()) == (seed == 2, scale)
            if seed != 2:
                mean = mean_of(micro_batch(seed, r) for r in (0, 1))
                assert opt.report.grad_norm == close_to(hand.step([2 * g for g in mean]))
        check(model, opt, hand)


@on_ranks(2)
def test_ranks_with_different_scales_or_multipliers_are_refused():
    for scale, multiplier in ((1 + rank(), 1), (1, 1 + rank())):
        model, opt, hand = start(1, FP32, wraps=True)
        scaler = torch.amp.GradScaler(device_type(), init_scale=scale)
        scaler.scale(model(micro_batch(1, rank()))).backward()
        with pytest.raises(StepError, match="grad_multiplier"):
            scaler.step(opt, grad_multiplier=multiplier)
        check(model, opt, hand)


@on_ranks(2)
def test_a_compiled_model_under_ddp_and_zero():
    for zero in (0, halfstep.Zero(2, overlap_gather=True)):
        runs = []
        for compiles in (False, True):
            plain = make_model(BF16, device_type())
            model = plain if zero else DistributedDataParallel(plain)
            model = torch.compile(model, backend="eager") if compiles else model
            inner = optim.RMSprop(model.parameters(), lr=1e-3)
            opt = halfstep.wrap(inner, model=model, zero=zero, accumulate_in_fp32=True)
            for seed in range(4):
                model_loss(model, 2 * seed + rank()).backward()
                if seed % 2:
                    opt.step(grad_multiplier=0.5)
                    opt.zero_grad()
            runs.append([plain.state_dict(), opt.consolidated_state_dict()])
        assert_same(*runs)
        assert_same(*from_all(runs[1]))
