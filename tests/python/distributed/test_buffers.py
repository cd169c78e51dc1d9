"""Where halfstep averages the gradients, buffers and frozen weights are as under DDP."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import halfstep
from halfstep import Parallel, Zero
from helpers import noise
from ranks import collectives, device_type, from_all, my_group, on_ranks, rank


class Counter(nn.Module):
    """It assigns a new buffer in each forward."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", None, persistent=False)

    def forward(self, x):
        self.seen = x.detach().mean(0) + (0 if self.seen is None else self.seen)
        return x


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2), Counter())


def train(model, opt, steps=3):
    for step in range(steps):
        model(noise((6, 4), 10 * step + rank()).float()).square().mean().backward()
        opt.step()
        opt.zero_grad()


def buffers(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def same_on_all(tensor):
    first, *others = from_all(tensor.detach())
    return all(torch.equal(first, other) for other in others)


@on_ranks(2)
def test_after_each_step_all_ranks_have_the_buffers_of_ddps_rank_0():
    reference = net()
    train(DistributedDataParallel(reference), torch.optim.SGD(reference.parameters(), lr=0.1))
    expected = from_all(buffers(reference))[0]
    for keywords in ({"zero": 2}, {"parallel": Parallel(data=dist.group.WORLD)}):
        for shown in (True, False):
            model = net()
            train(model, halfstep.SGD(model if shown else model.parameters(), lr=0.1, **keywords))
            torch.testing.assert_close(buffers(model), expected)


@on_ranks(2)
def test_buffers_travel_together_and_with_none_nothing_is_sent():
    def per_step(model, **keywords):
        opt = halfstep.SGD(model, zero=Zero(1, **keywords))
        train(model, opt, 2)
        before = collectives()
        train(model, opt, 1)
        return collectives() - before

    assert per_step(nn.Linear(4, 4)) == per_step(nn.Linear(4, 4), broadcast_buffers=False)
    plain = per_step(own := net(), broadcast_buffers=False)
    assert not same_on_all(own[1].running_mean)
    many = net().extend(nn.BatchNorm1d(2, affine=False) for _ in range(5))
    assert per_step(many) == per_step(net()) > plain
    with pytest.raises(halfstep.ArgumentError, match="same broadcast_buffers"):
        halfstep.SGD(net(), zero=Zero(1, broadcast_buffers=rank() == 0))


@on_ranks(2)
def test_buffers_of_any_kind_follow_and_a_graph_that_saved_one_stays_valid():
    def kinds(seed):
        values = noise((3, 2), seed).float()
        with torch.inference_mode():
            cached = values.clone()
        return {
            "flags": values[:, 0] > 0,
            "wide": values.double().t(),
            "expanded": values[:1].clone().expand(5, 2),
            "sparse": values.cpu().to_sparse(),
            "empty": values[:0],
            "cached": cached,
        }

    model = nn.Linear(4, 2)
    for name, value in kinds(0).items():
        model.register_buffer(name, value)
    opt = halfstep.SGD(model, zero=1)
    for name, value in kinds(rank()).items():
        setattr(model, name, value)
    saved = (torch.ones(2, 3, requires_grad=True) * model.wide).sum()
    train(model, opt, 1)
    torch.testing.assert_close(buffers(model), kinds(0), rtol=0, atol=0)
    saved.backward()


@on_ranks(2)
def test_a_cache_that_grows_on_one_rank_stays_its_own():
    model = net()
    model.register_buffer("cache", torch.zeros(2 + rank()), persistent=False)
    opt = halfstep.SGD(model, zero=1)
    model.cache = torch.ones(2 + 2 * rank())
    train(model, opt)
    assert len(model.cache) == 2 + 2 * rank() and same_on_all(model[1].running_mean)


@on_ranks(2)
def test_buffers_that_are_registered_after_set_up_follow_too():
    model = nn.Sequential(nn.Linear(4, 2))
    opt = halfstep.SGD(model, zero=1)
    if rank():
        model.register_buffer("cache", torch.zeros(2), persistent=False)
    train(model, opt, 1)
    model.register_buffer("late", torch.tensor(rank()))
    train(model, opt, 1)
    assert model.late == 0
    model.append(nn.BatchNorm1d(2, affine=False))
    train(model, opt, 1)
    assert same_on_all(model[1].running_mean)


@on_ranks(2)
def test_a_backbone_that_the_optimizer_lacks_starts_as_the_first_ranks():
    frozen, unfrozen = net(rank()), net(rank())
    frozen[0].requires_grad_(False)
    halfstep.SGD(frozen[2].parameters(), zero=1)
    halfstep.SGD(unfrozen[2].parameters(), model=unfrozen, parallel=Parallel(data=dist.group.WORLD))
    assert halfstep.check_replicas(frozen) == halfstep.check_replicas(unfrozen) == []


@on_ranks(2)
def test_persistent_buffers_that_differ_in_shape_refuse_a_step_before_its_update():
    model = net()
    model.register_buffer("cache", torch.zeros(2 + rank()))
    with pytest.raises(halfstep.ArgumentError, match="'cache'"):
        halfstep.SGD(model, zero=2)
    model.cache = torch.zeros(2)
    opt = halfstep.SGD(model, zero=2)
    for odd in (torch.zeros(3), None):
        model.cache = odd if rank() else torch.zeros(2)
        train(model, opt, 1)
        before = model[0].weight.clone()
        with pytest.raises(halfstep.StepError, match=r"'cache'.*broadcast_buffers=False"):
            train(model, opt, 1)
        opt.zero_grad()
        assert torch.equal(model[0].weight, before)
    model.cache = torch.full((5,), float(rank()))
    train(model, opt, 1)
    assert model.cache.tolist() == [0] * 5

    model.cache = torch.zeros(1 + rank())
    train(model, opt, 1)
    model(noise((6, 4), rank()).float()).square().mean().backward()
    with pytest.raises(halfstep.StepError):  # Also on a rank that waits for a mean gradient.
        model[0].weight.grad.norm() if rank() else opt.step()


@on_ranks(2)
def test_averaging_starts_from_the_first_ranks_buffers_and_frozen_weights():
    for shown in (True, False):
        model = net()
        model[0].requires_grad_(False).weight.fill_(rank())
        model[1].running_mean.fill_(rank())
        trained = [p for p in model.parameters() if p.requires_grad]
        gc.freeze()  # As servers do, which hides the model from a search.
        halfstep.SGD(
            trained, model=model if shown else None, parallel=Parallel(data=dist.group.WORLD)
        )
        assert not model[0].weight.any() and not model[1].running_mean.any()


@on_ranks(2)
def test_experts_keep_their_own_buffers_also_under_a_second_optimizer():
    everyone, alone = Parallel(data=dist.group.WORLD), my_group([0], [1])
    for second_optimizer in (False, True):
        model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
        model[1].weight.data.fill_(1 + rank())
        for name, param in model[1].named_parameters():
            halfstep.place(param, name=f"expert{rank()}.{name}")
        groups = [{"params": [*part.parameters()]} for part in model]
        groups[1]["data_group"] = alone
        parts = [[group] for group in groups] if second_optimizer else [groups]
        opts = [halfstep.SGD(part, model=model, parallel=everyone) for part in parts]
        assert model[1].weight[0] == 1 + rank()
        train(model, opts[0], 2)
        assert same_on_all(model[0].running_var)
        assert not same_on_all(model[1].running_var)


@on_ranks(2)
def test_under_ddp_the_buffers_are_left_to_ddp():
    model = net()
    opt = halfstep.SGD(model, accumulate_in_fp32=True, parallel=Parallel(data=dist.group.WORLD))
    train(DistributedDataParallel(model, broadcast_buffers=False), opt)
    assert not same_on_all(model[1].running_mean)


@pytest.mark.parametrize("how", ["dtensor", "placed", "marked"])
@on_ranks(2)
def test_frozen_weights_that_are_sharded_over_the_data_group_keep_their_shards(how):
    from torch.distributed.tensor import DTensor, Shard

    model, own = net(), torch.full((2, 4), float(rank()))
    if how == "dtensor":
        mesh = dist.device_mesh.init_device_mesh(device_type(), (2,))
        model.base = nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)]), requires_grad=False)
    else:
        model.base = nn.Parameter(own, requires_grad=False)
    if how == "placed":
        halfstep.place(model.base, global_shape=(4, 4), offset=(2 * rank(), 0))
    if how == "marked":
        model.base.tensor_model_parallel = True
    trained = [p for p in model.parameters() if p.requires_grad]
    train(model, halfstep.SGD(trained, lr=0.1, zero=1, model=model))
    assert own.tolist() == [[rank()] * 4] * 2
