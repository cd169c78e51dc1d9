"""wrap refuses a rule whose update would change with the layout."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed import fsdp

import halfstep
from halfstep import ArgumentError
from helpers import FP32
from ranks import on_ranks, rank, this_device
from wrapping import RULES, ByHand, Matrices, Muon, Orthogonal, train


class AdaptsItsLearningRate(optim.Optimizer):
    """Like Prodigy, it finds its learning rate from sums over all parameters, and starts slowly."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.0, "d": 1e-6})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        moved = size = 0.0
        for p in group["params"]:
            start = self.state[p].setdefault("start", p.clone())
            moved += float((p.grad * (start - p)).sum())
            size += float(p.grad.abs().sum())
        group["d"] = max(group["d"], 100 * moved / size)
        for p in group["params"]:
            p -= group["lr"] * group["d"] * p.grad.sign()


class NormalizesLate(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["count"] += 1
        size = sum(p.grad.norm() for p in group["params"]) if group["count"] > 500 else 1
        for p in group["params"]:
            p -= p.grad / size


class SharesItsWork(optim.SGD):
    def step(self, closure=None):
        super().step()
        for p in self.param_groups[0]["params"]:
            dist.broadcast(p.detach(), 0)


class Noisy(optim.SGD):
    """Elementwise, but random."""

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p += torch.randn_like(p) - p.grad


@on_ranks(2)
def test_zero_refuses_sums_over_all_parameters_and_collectives():
    model = Matrices(seed=rank())
    before = [p.detach().clone() for p in model.w]
    for rule, text in (
        (AdaptsItsLearningRate, "statistics over all"),
        (NormalizesLate, "statistics over all"),
        (SharesItsWork, "communicates"),
    ):
        with pytest.raises(ArgumentError, match=f"{rule.__name__} .*{text}"):
            halfstep.wrap(rule(model.w), zero=1)
        halfstep.wrap(rule(model.w), parallel=False)
    assert all(map(torch.equal, model.w, before))
    random = torch.get_rng_state()
    for inner in (Noisy(model.w), Orthogonal(model.w, lr=0.1)):
        halfstep.wrap(inner, zero=1)
        assert not inner.state
    assert torch.equal(torch.get_rng_state(), random)


@on_ranks(2)
def test_pieces_of_tensors_take_only_elementwise_rules():
    def flattened(use_orig_params):
        model = fsdp.FullyShardedDataParallel(
            Matrices(FP32), device_id=this_device(), use_orig_params=use_orig_params
        )
        return list(model.parameters())

    def placed(**how):
        return [halfstep.place(nn.Parameter(torch.ones(4, 6)), name="w", **how)]

    def halves():
        return placed(global_shape=(8, 6), offset=(4 * rank(), 0))

    for params, rule in (
        (halves(), Muon),
        (halves(), optim.Adafactor),
        (halves(), AdaptsItsLearningRate),
        (flattened(True), optim.Adafactor),
        (flattened(False), optim.Adafactor),
    ):
        with pytest.raises(ArgumentError, match="depends on other elements"):
            halfstep.wrap(rule(params, **({"lr": 0.1} if rule is Muon else {})))
    for rule in (optim.Adagrad, optim.RAdam, Noisy):
        halfstep.wrap(rule(halves()))
    halfstep.wrap(Muon(placed(stack=(rank(), 2)), lr=0.1))


@on_ranks(2)
def test_under_zero_an_inner_optimizer_cannot_lose_state_on_its_own():
    model = Matrices()
    hand = ByHand(model.w, RULES["two"])
    opt = halfstep.wrap(RULES["two"](list(model.w)), model=model, zero=1)
    train(model, opt, [0], hand)
    with pytest.raises(ArgumentError, match="only some parameters"):
        opt.optimizers[1].state_dict()

    # A group in the middle would have the later ones partitioned anew.
    first = opt.optimizers[0]
    first.add_param_group({"params": [nn.Parameter(torch.ones(200, 200))]})
    with pytest.raises(halfstep.Error):
        train(model, opt, [1])
    first.param_groups.pop()
    opt.zero_grad()
    train(model, opt, [1], hand)
    hand.check(opt, model.w)
