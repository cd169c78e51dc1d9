"""ZeRO beside tensor, pipeline and expert parallelism, against the unsplit model."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as tp

import halfstep
from halfstep import ArgumentError, Parallel, Zero, place
from helpers import close_to
from layouts import Schedule, loss_of_one_in_two, marked_experts
from ranks import device_type, my_group, on_ranks, rank, this_device
from sharded import STAGES
from unsplit import ROUNDING, Net, Unsplit, batch, clipping_adamw, cross_entropy, local


class Whole:
    """An optimizer's whole state, as `Unsplit` reads it."""

    def __init__(self, opt):
        params = [p for group in opt.param_groups for p in group["params"]]
        self.state = {
            params[i]: {k: local(v) for k, v in entry.items()}
            for i, entry in opt.consolidated_state_dict()["state"].items()
        }


def follow(opt, unsplit, backward):
    for step in range(2):
        norm = unsplit.backward(step)
        backward(step)
        opt.step()
        opt.zero_grad()
        unsplit.step()
        assert opt.report.grad_norm == close_to(norm, ROUNDING)
    unsplit.assert_weights_and_moments(Whole(opt))
    assert halfstep.check_replicas(opt) == []


@on_ranks(8)
def test_zero_with_tensor_and_pipeline_parallelism_and_a_tied_embedding():
    mesh = init_device_mesh(device_type(), (2, 2, 2), mesh_dim_names=("pipe", "data", "tensor"))
    stage, part, _ = mesh.get_coordinate()
    other = dist.get_global_rank(mesh.get_group("pipe"), 1 - stage)
    for zero in (1, Zero(2, overlap_gather=True)):
        model = Net(tied=True).keep(*[("embed", "first"), ("second", "head")][stage])
        plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
        tp.parallelize_module(model[("first", "second")[stage]], mesh["tensor"], plan)
        tied = model.embed.weight if stage == 0 else model.head.out.weight
        if stage == 1:
            place(tied, name="embed.weight")
        unsplit = Unsplit(list(model.parameters()), tied=True)
        opt = clipping_adamw(model, zero=zero, parallel=Parallel(data=mesh.get_group("data")))

        def backward(step, model=model, tied=tied, zero=zero):
            inputs, targets = batch(step, part, 2)
            between = torch.empty(*inputs.shape, 8)
            if stage == 0:
                output = model(inputs)
                dist.send(output.detach(), other)
                dist.recv(between, other)
                output.backward(between)
            else:
                dist.recv(between, other)
                cross_entropy(model(between.requires_grad_()), targets).backward()
                dist.send(between.grad, other)
            assert all(
                zero == 1 or p is tied or local(p.grad).gradient.value is None
                for p in model.parameters()
            )
            dist.all_reduce(tied.grad, group=mesh.get_group("pipe"))

        follow(opt, unsplit, backward)


@on_ranks(4)
def test_zero_under_torchs_pipeline_schedule():
    pipe, data = my_group([0, 1], [2, 3]), my_group([0, 2], [1, 3])
    index, part = rank() % 2, rank() // 2
    for stage in STAGES:
        model = Net().keep(*[("embed", "first"), ("second", "head")][index])
        with pytest.raises(ArgumentError, match=r"Parallel\(data=group\)"):
            clipping_adamw(model, zero=stage)
        unsplit = Unsplit(list(model.parameters()))
        opt = clipping_adamw(model, zero=stage, parallel=Parallel(data=data))
        own = pipelining.PipelineStage(model, index, 2, this_device(), group=pipe)
        schedule = Schedule(own, 2, loss_fn=loss_of_one_in_two)

        def backward(step, opt=opt, schedule=schedule):
            inputs, targets = batch(step, part, 2)
            # The schedule divides `grad` by the number of micro-batches at its end.
            with opt.no_sync():
                schedule.step(inputs) if index == 0 else schedule.step(target=targets)

        follow(opt, unsplit, backward)


@on_ranks(4)
def test_experts_are_sharded_over_their_own_data_group():
    same_experts = my_group([0, 2], [1, 3])
    for stage in STAGES:
        model, _ = marked_experts()
        experts = list(model.head.experts.parameters())
        shared = [p for p in model.parameters() if not hasattr(p, "allreduce")]
        unsplit = Unsplit(shared + experts)
        model.head.experts[0].register_buffer("load", torch.tensor(rank()))
        groups = [{"params": shared}, {"params": experts, "data_group": same_experts}]
        opt = clipping_adamw(groups, model=model, zero=stage)
        assert model.head.experts[0].load == rank() % 2
        assert set(opt.owners(experts[0])) <= {rank() % 2, rank() % 2 + 2}

        def backward(step, model=model, unsplit=unsplit):
            terms = []
            for p in model.parameters():
                # The factors' mean is 1 over the right ranks, and over no others.
                factors = (
                    (0.5, 0.25, 1.5, 1.75) if hasattr(p, "allreduce") else (0.25, 0.5, 1, 2.25)
                )
                terms.append((p * local(unsplit.gradient(p))).sum() * factors[rank()])
            sum(terms).backward()

        follow(opt, unsplit, backward)
