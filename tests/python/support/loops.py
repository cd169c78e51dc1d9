"""Loops written for plain float32 torch, and the set-ups in which `p.grad` is not the gradient."""

from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn

import halfstep
from halfstep.nn import DeferredLinear, GradientQueue
from halfstep.utils import full
from helpers import BF16, FP16, FP32
from ranks import device_type

SGD = {"lr": 0.125, "momentum": 0.5, "weight_decay": 0.125}
ZERO_1, ZERO_2 = (halfstep.Zero(stage, bucket_bytes=8192) for stage in (1, 2))
SCALED = {"loss_scale": 64}
# The weights' dtype and the optimizer's keywords. The other words of a name say what else it has.
MODES = {
    "fp16": (FP16, SCALED),
    "fp32 scaled": (FP32, SCALED),
    "sums": (BF16, {"accumulate_in_fp32": True}),
    "fp16 sums": (FP16, {"accumulate_in_fp32": True, **SCALED}),
    "deferred": (BF16, {}),
    "fp16 deferred": (FP16, SCALED),
    "fp16 wrap": (FP16, SCALED),
    "spikes": (FP32, {"skip_spikes": True}),
}
ON_RANKS = {
    "zero1": (FP32, {"zero": ZERO_1}),
    "zero2": (FP32, {"zero": ZERO_2}),
    "fp16 zero1": (FP16, {"zero": ZERO_1, **SCALED}),
    "fp16 zero2": (FP16, {"zero": ZERO_2, **SCALED}),
    "sums zero2": (BF16, {"zero": ZERO_2, "accumulate_in_fp32": True}),
    "deferred zero2": (FP32, {"zero": ZERO_2}),
    "wrap zero2": (FP32, {"zero": ZERO_2}),
    "data": (FP32, {}),
    "fp16 data": (FP16, SCALED),
    "fp16 ddp": (FP16, SCALED),
    "fp16 ddp views": (FP16, SCALED),
    "sums ddp": (BF16, {"accumulate_in_fp32": True}),
    "fp16 fsdp2": (FP16, SCALED),
    "sums fsdp2": (BF16, {"accumulate_in_fp32": True}),
}


class Branches(nn.Module):
    """Its gradients depend on the batch alone, and are exact in any dtype."""

    def __init__(self, queue=None):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        layer = nn.Linear if queue is None else lambda *sizes: DeferredLinear(*sizes, queue=queue)
        self.layers = nn.ModuleList(layer(72, outputs) for outputs in (3, 64, 5))
        for p in self.parameters():
            p.data = torch.randint(-8, 9, p.shape, generator=generator) / 8

    def forward(self, seed, unused=()):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randint(-2, 3, (2, 72), generator=generator).to(self.layers[0].bias.dtype)
        loss = 0
        for index, layer in enumerate(self.layers):
            weights = torch.randint(-2, 3, (2, layer.out_features), generator=generator) / 8
            loss = loss + (0 if index in unused else (layer(x).float() * weights).sum())
        return loss


class Ours:
    def __init__(self, mode, **keywords):
        dtype, options = (MODES | ON_RANKS)[mode]
        self.words = mode.split()
        self.rank = dist.get_rank() if mode in ON_RANKS else 0
        self.model = self.run = Branches(GradientQueue(2) if "deferred" in mode else None).to(dtype)
        options = {**options, **keywords}
        if "data" in self.words:
            options["parallel"] = halfstep.Parallel(data=dist.group.WORLD)
        if "ddp" in self.words:
            views = "views" in self.words
            self.run = nn.parallel.DistributedDataParallel(
                self.model, find_unused_parameters=True, gradient_as_bucket_view=views
            )
        if "fsdp2" in self.words:
            from torch.distributed.fsdp import fully_shard

            mesh = dist.device_mesh.init_device_mesh(device_type(), (dist.get_world_size(),))
            for module in (self.model.layers[1], self.model):
                fully_shard(module, mesh=mesh)
        if "wrap" in self.words:
            inner = torch.optim.SGD(self.model.parameters(), **SGD)
            self.opt = halfstep.wrap(inner, model=self.run, **options)
        else:
            self.opt = halfstep.SGD(self.run, **SGD, **options)

    def backward(self, seed, unused=((), ()), sync=True):
        with nullcontext() if sync else getattr(self.run, "no_sync", self.opt.no_sync)():
            self.opt.backward(self.run(2 * seed + self.rank, unused[self.rank]))

    def weights(self):
        return [full(self.opt.master(p)) for p in self.model.parameters()]


class Plain:
    """One float32 process that has the mean of the ranks' gradients, as under DDP."""

    def __init__(self, ranks=1):
        self.model, self.ranks = Branches(), ranks
        self.opt = torch.optim.SGD(self.model.parameters(), **SGD)

    def backward(self, seed, unused=((), ()), sync=True, without=None):
        for rank in set(range(self.ranks)) - {without}:
            (self.model(2 * seed + rank, unused[rank]) / self.ranks).backward()

    def weights(self):
        return [p.detach() for p in self.model.parameters()]


def assert_close(ours, theirs, tolerance=1e-5):
    for got, want in zip(ours, theirs, strict=True):
        got = full(got).double()
        error, size = (got - want).norm().item(), want.double().norm().item()
        assert error <= tolerance * size, f"{error} of {size}"


def gradients(run):
    return [p.grad for p in run.model.parameters() if p.grad is not None]


# What loops do between backward and the step. Each returns the numbers that it has read.


def clip(run, order=2.0, foreach=None):
    return [nn.utils.clip_grad_norm_(run.model.parameters(), 0.25, order, foreach=foreach)]


def clip_largest_one_by_one(run):
    return clip(run, float("inf"), foreach=False)


def clip_3_norm(run):
    return clip(run, 3.0)


def clip_one_layer(run):
    return [nn.utils.clip_grad_norm_(run.model.layers[1].parameters(), 0.25)]


def clip_by_halfstep(run):
    if isinstance(run, Plain):
        return clip(run)
    return [
        halfstep.clip_grad_norm_(
            run.model, 0.25, parallel=None if run.opt._distribution.parallel else False
        )
    ]


def divide(run):
    for gradient in gradients(run):
        gradient.div_(4)


def divide_data(run):
    for gradient in gradients(run):
        gradient.data /= 2


def divide_one(run):
    for gradient in gradients(run)[:1]:
        gradient.mul_(-0.5)


def assign(run):
    for p in run.model.parameters():
        p.grad = None if p.grad is None else p.grad / 2


def mask(run):
    for gradient in gradients(run):
        local = gradient.to_local() if hasattr(gradient, "to_local") else gradient.data
        if local.dim() == 2:
            local[:, :40] = 0


def clamp(run):
    if gradients(run):
        nn.utils.clip_grad_value_(run.model.parameters(), 0.125)


def read_norms(run):
    return [gradient.data.norm(order) for gradient in gradients(run) for order in (1, 2)]


def read_elements(run):
    return [gradient.clone().float() for gradient in gradients(run)]


def clear_model(run):
    run.model.zero_grad()


def clear_layer(run):
    run.model.layers[1].zero_grad()


def zero_model(run):
    run.model.zero_grad(set_to_none=False)


def clear_optimizer(run):
    run.opt.zero_grad()


def zero_optimizer(run):
    run.opt.zero_grad(set_to_none=False)


CLEARING = (clear_model, zero_model, clear_optimizer, zero_optimizer)
HABITS = (
    clip,
    clip_largest_one_by_one,
    clip_3_norm,
    clip_one_layer,
    clip_by_halfstep,
    divide,
    divide_data,
    divide_one,
    assign,
    mask,
    clamp,
    read_norms,
    read_elements,
    clear_layer,
    *CLEARING,
)


@contextmanager
def naming(*habits):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{error}, after {[h.__name__ for h in habits]}") from error


def check_each_habit(mode, ranks=1):
    """Once just before the step. Nothing is then rounded to 16 bits that was not exact in them."""
    ours, plain = Ours(mode), Plain(ranks)
    for seed, habit in enumerate(HABITS):
        read = []
        for run in (ours, plain):
            run.backward(2 * seed)
            run.backward(2 * seed + 1)
            read.append(habit(run) or [])
            if habit in (*CLEARING, clear_layer):
                assert [p.grad is None for p in run.model.layers[1].parameters()] == [
                    habit not in (zero_model, zero_optimizer)
                ] * 2
            run.opt.step()
            run.opt.zero_grad()
        with naming(habit):
            assert_close(*read)
            assert_close(ours.weights(), plain.weights())
