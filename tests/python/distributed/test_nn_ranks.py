"""Deferred gradients, initial values and the other helpers, on real ranks."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

import halfstep
from halfstep import utils
from halfstep.distributed import communicator
from halfstep.nn import DeferredLinear, GradientQueue, normal_
from halfstep.optim.gradients import deferred_work
from helpers import BF16, FP32, FP64, close_to, exact_norm, make_model, noise, same_bits
from layouts import Schedule
from ranks import device_type, from_all, my_group, needs_fsdp2, on_ranks, rank, this_device


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dim", [0, 1])
@on_ranks(2)
def test_with_sequence_parallelism_the_gradients_are_autograds(dim):
    for micro_batches, limit in [(0, 8), (1, 8), (2, 8), (8, 8), (8, 3), (2, 1), (2, 0)]:
        torch.manual_seed(0)
        whole, queue = nn.Linear(5, 6, dtype=FP64), GradientQueue(limit)
        layer = DeferredLinear(
            5, 3, dtype=FP64, queue=queue, sequence_group=dist.group.WORLD, sequence_dim=dim
        )
        layer.load_state_dict({k: v.chunk(2)[rank()] for k, v in whole.state_dict().items()})
        for seed in range(micro_batches):
            x = noise((2 + 2 * seed, 4, 5), seed).double().requires_grad_()
            part = x.detach().chunk(2, dim)[rank()].requires_grad_()
            whole(x).square().sum().backward()
            layer(part).square().sum().backward()
            assert_equal(part.grad, x.grad.chunk(2, dim)[rank()])
        assert queue.drain() == min(micro_batches, limit)
        if micro_batches:
            assert_equal(layer.weight.main_grad, whole.weight.grad.chunk(2)[rank()])
            assert_equal(layer.bias.grad, whole.bias.grad.chunk(2)[rank()])
        else:
            assert not hasattr(layer.weight, "main_grad")


@on_ranks(2)
def test_each_gather_starts_before_the_product_before_it_through_two_buffers():
    layer = DeferredLinear(5, 3, queue=GradientQueue(), sequence_group=dist.group.WORLD)
    for _ in range(4):
        layer(torch.ones(2, 5)).sum().backward()
    events, buffers, gather = [], [], communicator.all_gather_single

    def noted(whole, *args, **keywords):
        events.append("gather")
        buffers.append(whole.data_ptr())
        return gather(whole, *args, **keywords)

    communicator.all_gather_single = noted
    deferred_work.Product.add_to = lambda *_: events.append("product")
    layer.queue.drain()
    assert events == ["gather", *["gather", "product"] * 3, "product"]
    assert buffers[:2] == buffers[2:]
    assert buffers[0] != buffers[1]


@pytest.mark.parametrize("micro_batches", [2, 8])
@on_ranks(2)
def test_a_pipeline_of_two_stages_steps_as_the_whole_model(micro_batches):
    whole, model = make_model(FP64, this_device()), make_model(FP64, this_device())
    layer = DeferredLinear.sharing(model[2 * rank()], queue=GradientQueue(4))
    stage = nn.Sequential(layer, nn.Tanh()) if rank() == 0 else layer
    opt = halfstep.SGD(stage, lr=0.1, max_grad_norm=1.0, parallel=halfstep.Parallel())
    plain = torch.optim.SGD(whole.parameters(), lr=0.1)

    def loss(output, target):
        return (output - target).square().sum()

    # The schedule would scale `grad` alone.
    options = {"scale_grads": False} if utils.has_version("torch", "2.7") else {}
    schedule = Schedule(
        pipelining.PipelineStage(stage, rank(), 2, this_device()),
        micro_batches,
        loss_fn=loss,
        **options,
    )
    for seed in range(3):
        x, target = noise((16, 6), seed).double(), noise((16, 2), 9 + seed).double()
        schedule.step(x) if rank() == 0 else schedule.step(target=target)
        assert len(layer.queue) == min(micro_batches, 4)
        if rank() == 1:
            layer.queue.drain()  # While the first stage is still in backward.
        opt.step()
        opt.zero_grad()
        plain.zero_grad()
        loss(whole(x), target).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 1.0).item()
        plain.step()
        assert opt.report.grad_norm == close_to(norm)
    assert_equal(layer.weight, whole[2 * rank()].weight)


def tied(queue, dtype):
    torch.manual_seed(0)
    table = nn.Embedding(7, 4, dtype=dtype)
    return nn.Sequential(table, DeferredLinear.sharing(table, queue=queue))


@pytest.mark.parametrize("way", [1, 2, "data", "ddp"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
@on_ranks(2)
def test_the_main_gradients_are_averaged(way, dtype):
    model, alone = tied(GradientQueue(1), dtype), tied(GradientQueue(), dtype)
    if way == "ddp":
        model = DistributedDataParallel(model)
    options = {
        "data": {"parallel": halfstep.Parallel(data=dist.group.WORLD)},
        "ddp": {"accumulate_in_fp32": True},
    }
    opt = halfstep.SGD(model, lr=0, **options.get(way, {"zero": way}))
    for each in (model, alone):
        for token in (rank(), 5):
            each(torch.tensor([token])).float().square().sum().backward()
    opt.step()
    alone[1].queue.drain()
    mean = sum(from_all(alone[0].weight.main_grad)) / 2
    # Where DDP or a sum rounds the lookup's 16-bit gradient in another order.
    slack = 2**-8 if (way, dtype) == ("ddp", BF16) else 1e-6
    assert opt.report.grad_norm == close_to(exact_norm([mean]), slack)


@on_ranks(2)
def test_ddp_would_miss_the_gradient_and_is_refused():
    with pytest.raises(halfstep.StepError, match="DDP does not average"):
        DistributedDataParallel(tied(GradientQueue(), FP32))(torch.tensor([1]))


@needs_fsdp2
@on_ranks(2)
def test_fsdp2_would_miss_the_gradient_and_is_refused():
    layer = DeferredLinear(2, 2, queue=GradientQueue())
    fsdp.fully_shard(layer, mesh=init_device_mesh(device_type(), (2,)))
    with pytest.raises(halfstep.StepError, match="FSDP"):
        layer(torch.ones(2))


def filled(model):
    for name, param in model.named_parameters():
        normal_(param, 0.02, name=name, seed=3)
    return model


@on_ranks(4)
def test_the_same_seed_gives_the_same_tensor_in_every_layout():
    def make():
        return nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 5)).to(BF16)

    unsplit = filled(make())
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("dp", "tp"))
    for tensor_parallel, sharded in [(True, False), (False, True), (True, True)]:
        model = make()
        if tensor_parallel:
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, mesh["tp"], plan)
        if sharded:
            fsdp.fully_shard(model, mesh=mesh["dp"])
        for ours, expected in zip(filled(model).parameters(), unsplit.parameters(), strict=True):
            assert same_bits(utils.full(ours), expected)
        weight = model[0].weight
        assert utils.local(weight).shape == (12 // 2 ** (tensor_parallel + sharded), 7)
        assert utils.data_group(weight) == (mesh["dp"].get_group() if sharded else None)
    assert utils.data_group(weight, "tp") == mesh["tp"].get_group()

    marked = torch.empty(5, 6, dtype=BF16)
    marked.tensor_model_parallel, marked.partition_dim = True, 1
    with pytest.raises(halfstep.ArgumentError, match="tensor_group"):
        normal_(marked, 0.02, name="1.weight")
    normal_(marked, 0.02, name="1.weight", seed=3, tensor_group=mesh["tp"].get_group())
    assert same_bits(marked, unsplit[1].weight.chunk(2, 1)[rank() % 2].contiguous())


@on_ranks(2)
def test_unwrapping_goes_through_ddp_and_fsdp():
    model = nn.Linear(2, 2)
    model.config = "here"
    for wrapped in (
        torch.compile(DistributedDataParallel(model)),
        fsdp.FullyShardedDataParallel(model, device_id=this_device()),
    ):
        assert utils.unwrap(wrapped) is model
        assert utils.find_attribute(wrapped, "config") == "here"


@on_ranks(4)
def test_one_rank_logs_or_one_in_each_stage():
    logger, handler = logging.Logger("test"), BufferingHandler(10)
    logger.addHandler(handler)
    utils.log_on_rank(logger, logging.INFO, "first")
    utils.log_on_rank(logger, logging.INFO, "last", rank=-1)
    utils.log_per_stage(logger, logging.INFO, "stage", groups=[my_group([0, 1], [2, 3]), None])
    said = from_all([record.msg for record in handler.buffer])
    assert said == [["first", "stage"], [], ["stage"], ["last"]]
    with pytest.raises(halfstep.ArgumentError, match="no rank 4"):
        utils.log_on_rank(logger, logging.INFO, "nobody", rank=4)
