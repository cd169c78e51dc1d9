"""One model in every layout. Each function runs on all ranks and returns this rank's share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

from halfstep import Parallel, place
from halfstep.utils import has_version
from ranks import HAS_FSDP2, device_type, my_group, on_ranks, rank, this_device, world_size
from unsplit import Net, Unsplit, batch, clipping_adamw, cross_entropy, loss_of

LAYOUTS = {}
# An older torch waits for only one message of a batch, and so hangs on gloo in all but GPipe.
HAS_1F1B = hasattr(pipelining.schedules, "_wait_batch_p2p")
Schedule = pipelining.Schedule1F1B if HAS_1F1B else pipelining.ScheduleGPipe


@dataclass
class Share:
    model: nn.Module | list[nn.Module]
    run: Callable | None = (
        None  # Forward and backward. Without it, gradients are cut from the whole.
    )
    parallel: Parallel | bool | None = None
    tied: bool = False
    frozen: tuple[str, ...] = ()
    groups: list | None = None
    # The unsplit parameters behind each name, where they are not simply the one of that name.
    names: dict[str, list[str]] = field(default_factory=dict)
    held: list = field(default_factory=list)  # The tensors that are stepped.
    give: Callable = lambda p, grad: setattr(p, "grad", grad)
    gradient: Callable = lambda p: p.grad

    def __post_init__(self):
        modules = self.model if isinstance(self.model, list) else [self.model]
        self.held = self.held or [p for module in modules for p in module.parameters()]

    def unsplit(self, norm_type=2.0):
        return Unsplit(self.held, self.tied, self.frozen, norm_type)

    def optimizer(self, **options):
        if self.groups:
            return clipping_adamw(self.groups, model=self.model, parallel=self.parallel, **options)
        return clipping_adamw(self.model, parallel=self.parallel, **options)

    def backward(self, step, unsplit, scale=lambda loss: loss):
        """Runs backward here and in `unsplit`. Returns the latter's norm."""
        norm = unsplit.backward(step)
        if self.run:
            self.run(step, scale)
        else:
            for p in self.held:
                self.give(p, scale(unsplit.gradient(p)))
        return norm


def layout(size, *variants):
    def register(build):
        for variant in variants or [None]:
            name = f"{build.__name__}-{variant}" if variant else build.__name__
            LAYOUTS[name] = (size, build, [variant] if variant else [])
        return build

    return register


def make_share(name):
    _, build, arguments = LAYOUTS[name]
    return build(*arguments)


def runnable(names):
    """Without the layouts that this torch cannot run on the CPU."""
    names = [name for name in names if HAS_FSDP2 or "fsdp2" not in name]
    return [name for name in names if HAS_1F1B or name != "pipeline_chunks"]


def in_layouts(*names, but=()):
    """Runs a test, whose argument is `name`, on the ranks of these layouts or of all."""
    lacking = pytest.mark.skip(reason="this torch cannot run the layout on the CPU")
    names = [name for name in names or LAYOUTS if name not in but]
    cases = [pytest.param(name, marks=() if runnable([name]) else lacking) for name in names]
    chosen = pytest.mark.parametrize("name", cases)
    return lambda test: chosen(on_ranks(lambda name, **_: LAYOUTS[name][0])(test))


def on_part_of_the_batch(model, part=0, parts=1):
    return lambda step, scale: scale(loss_of(model, step, part, parts)).backward()


def square_mesh():
    return init_device_mesh(device_type(), (2, 2), mesh_dim_names=("outer", "inner"))


def shard(model, mesh):
    # An older torch shards no ModuleDict. Its shards can still be stepped.
    for module in (model.first, model.second, model) if HAS_FSDP2 else model.values():
        fsdp.fully_shard(module, mesh=mesh)
    return model


def split_blocks(model, mesh):
    plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
    for block in (model.first, model.second):
        tp.parallelize_module(block, mesh, plan)
    return model


# Data parallel


@layout(1)
def alone():
    model = Net()
    return Share(model, on_part_of_the_batch(model))


@layout(2)
def ddp():
    model = DistributedDataParallel(Net())
    return Share(model, on_part_of_the_batch(model, rank(), 2))


@layout(3)
def averaged():
    model = Net()
    return Share(model, on_part_of_the_batch(model, rank(), 3), Parallel(data=dist.group.WORLD))


# DTensors


@layout(3)
def fsdp2():
    model = shard(Net(), init_device_mesh(device_type(), (world_size(),)))
    return Share(model, on_part_of_the_batch(model, rank(), world_size()))


@layout(4)
def fsdp2_hybrid():
    model = shard(Net(), square_mesh())
    return Share(model, on_part_of_the_batch(model, rank(), 4))


@layout(4)
def fsdp2_averaged_across_replicas():
    mesh = square_mesh()
    model = shard(Net(), mesh["inner"])
    parallel = Parallel(data=mesh.get_group("outer"))
    return Share(model, on_part_of_the_batch(model, rank(), 4), parallel)


@layout(4)
def fsdp2_and_tensor():
    mesh = square_mesh()
    model = shard(split_blocks(Net(), mesh["inner"]), mesh["outer"])
    return Share(model, on_part_of_the_batch(model, rank() // 2, 2))


@layout(2)
def tensor():
    model = split_blocks(Net(), init_device_mesh(device_type(), (2,)))
    return Share(model, on_part_of_the_batch(model))


@layout(2)
def sequence():
    plan = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "head.out": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    for block in ("first", "second"):
        plan[f"{block}.norm"] = tp.SequenceParallel()
        plan[f"{block}.up"] = tp.ColwiseParallel(input_layouts=Shard(1))
        plan[f"{block}.down"] = tp.RowwiseParallel(output_layouts=Shard(1))
    model = tp.parallelize_module(Net(), init_device_mesh(device_type(), (2,)), plan)
    return Share(model, on_part_of_the_batch(model))


# FSDP1


def wrap_in_fsdp1(form, **options):
    net = Net()
    units = {f"{unit}._flat_param": [] for unit in ("first", "second")} | {"_flat_param": []}
    for name, _ in net.named_parameters():
        units.get(f"{name.split('.')[0]}._flat_param", units["_flat_param"]).append(name)
    model = fsdp.FullyShardedDataParallel(
        net,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([type(net.first)]),
        device_id=this_device(),
        use_orig_params=form == "original",
        **options,
    )
    return Share(model, on_part_of_the_batch(model, rank(), world_size()), names=units)


@layout(3, "flat", "original")
def fsdp1(form):
    return wrap_in_fsdp1(form)


@layout(4, "flat", "original")
def fsdp1_hybrid(form):
    groups = (my_group([0, 1], [2, 3]), my_group([0, 2], [1, 3]))
    strategy = fsdp.ShardingStrategy.HYBRID_SHARD
    return wrap_in_fsdp1(form, process_group=groups, sharding_strategy=strategy)


# Pipelines


def loss_of_one_in_two(logits, targets):
    """From torch 2.7 on, the schedule itself divides by the number of micro-batches."""
    return cross_entropy(logits, targets) / (1 if has_version("torch", "2.7") else 2)


def run_pipeline(chunks, after=lambda: None):
    """Only the last stage sees the loss, and so only it scales."""
    count = 2 * len(chunks)
    stages = [
        pipelining.PipelineStage(chunk, rank() + 2 * i, count, this_device())
        for i, chunk in enumerate(chunks)
    ]
    scales = []

    def loss(logits, targets):
        return scales[-1](loss_of_one_in_two(logits, targets))

    if len(stages) == 1:
        schedule = Schedule(stages[0], 2, loss_fn=loss)
    else:
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_fn=loss)

    def run(step, scale):
        scales.append(scale)
        inputs, targets = batch(step)
        if rank() == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets)
        after()

    return run


@layout(2)
def pipeline_tied():
    stage = Net(tied=True).keep(*[("embed", "first"), ("second", "head")][rank()])
    weight = stage.embed.weight if rank() == 0 else stage.head.out.weight
    place(weight, name="embed.weight")
    run = run_pipeline([stage], after=lambda: dist.all_reduce(weight.grad))
    return Share(stage, run, Parallel(), tied=True)


@layout(2, "frozen", "no_gradients")
def pipeline_idle_stage(form):
    stage = Net().keep(*[("embed", "first", "second"), ("head",)][rank()])
    if rank() == 1 and form == "frozen":
        stage.requires_grad_(False)
    run = run_pipeline([stage], after=stage.zero_grad if rank() == 1 else lambda: None)
    return Share(stage, run, Parallel(), frozen=("head",))


@layout(2)
def pipeline_empty_stage():
    stage = Net() if rank() == 0 else nn.LogSoftmax(dim=-1)
    return Share(stage, run_pipeline([stage]), Parallel())


@layout(2)
def pipeline_chunks():
    chunks = [Net().keep(name) for name in [("embed", "second"), ("first", "head")][rank()]]
    return Share(chunks, run_pipeline(chunks), Parallel())


# Split by hand


def cut(model, name, take):
    """Replaces a parameter by a part of it."""
    owner, _, leaf = name.rpartition(".")
    p = nn.Parameter(take(model.get_parameter(name).detach()).clone())
    setattr(model.get_submodule(owner), leaf, p)
    return p


def strided(tensor, dim, index):
    """One of two ranks' parts of a tensor that is two matrices fused along `dim`."""
    return torch.cat(tensor.chunk(4, dim)[index::2], dim)


def keep_one_expert(model, index):
    model.head.experts = nn.ModuleList([model.head.experts[index]])
    leaves = ("weight", "bias")
    return {f"head.experts.0.{n}": [f"head.experts.{i}.{n}" for i in (0, 1)] for n in leaves}


@layout(4)
def placed():
    model, row, column = Net(), rank() // 2, rank() % 2
    tile = cut(model, "embed.weight", lambda w: w.chunk(2)[row].chunk(2, 1)[column])
    place(tile, global_shape=(12, 8), offset=(6 * row, 4 * column))
    rows = cut(model, "first.up.weight", lambda w: strided(w, 0, column))
    place(rows, global_shape=(16, 8), offset=(4 * column, 0), stride=(0, 2))
    columns = cut(model, "first.down.weight", lambda w: strided(w, 1, row))
    place(columns, global_shape=(8, 16), offset=(0, 4 * row), stride=(1, 2))
    start, end = [(0, 5), (5, 5), (5, 99), (99, 128)][rank()]
    flat = cut(model, "second.up.weight", lambda w: w.flatten()[start:end])
    place(flat, global_shape=(16, 8), flat_range=(start, end))
    names = keep_one_expert(model, column)
    for p in model.head.experts.parameters():
        assert place(p, stack=(column, 2)) is p
    return Share(model, names=names)


@layout(4, "tensor_model_parallel", "model_parallel", "is_tensor_parallel")
def marked(attribute):
    model, index = Net(), rank() % 2
    rows = cut(model, "first.up.weight", lambda w: strided(w, 0, index))
    columns = cut(model, "first.down.weight", lambda w: w.chunk(2, 1)[index])
    for p, dim, stride in ((rows, 0, 2), (columns, 1, 1)):
        setattr(p, attribute, True)
        if attribute == "tensor_model_parallel":
            p.partition_dim, p.partition_stride = dim, stride
    # Megatron sets the attribute on parameters that it does not split, too.
    setattr(model.embed.weight, attribute, False)
    model.embed.weight.partition_dim, model.embed.weight.partition_stride = -1, 1
    return Share(model, parallel=Parallel(tensor=my_group([0, 1], [2, 3])))


@layout(2, "shared", "ds_pipe_replicated", "pipeline_shared_module_pg")
def marked_tie(attribute):
    stage = Net(tied=True).keep(*[("embed", "first"), ("second", "head")][rank()])
    weight = stage.embed.weight if rank() == 0 else stage.head.out.weight
    setattr(weight, attribute, dist.group.WORLD if attribute.endswith("_pg") else rank() == 1)
    return Share(stage, parallel=Parallel(), tied=True)


def marked_experts():
    model = Net()
    names = keep_one_expert(model, rank() % 2)
    for p in model.head.experts.parameters():
        p.allreduce = False
    return model, names


@layout(2)
def own_experts():
    model, names = marked_experts()
    return Share(model, names=names)


@layout(4)
def replicated_experts():
    model, names = marked_experts()
    experts = list(model.head.experts.parameters())
    groups = [
        {"params": [p for p in model.parameters() if not hasattr(p, "allreduce")]},
        {"params": experts, "data_group": my_group([0, 2], [1, 3])},
    ]

    def give(p, grad):  # The factors' mean is 1 over the right ranks, and over no others.
        factors = (0.5, 0.25, 1.5, 1.75) if hasattr(p, "allreduce") else (0.25, 0.5, 1, 2.25)
        p.grad = grad * factors[rank()]

    parallel = Parallel(data=dist.group.WORLD)
    return Share(model, parallel=parallel, groups=groups, names=names, give=give)


@layout(2)
def main_grad():
    def give(p, grad):
        p.main_grad, p.grad = grad, torch.ones_like(p)

    return Share(Net(), parallel=Parallel(), give=give, gradient=lambda p: p.main_grad)


@layout(2, "main_grad", "grad")
def local_shards(attribute):
    model, shards = Net(), []
    for p in model.parameters():
        start, end = [(0, p.numel() // 3), (p.numel() // 3, p.numel())][rank()]
        shards.append(p.detach().flatten()[start:end].clone())
        p.fully_shard_param_local_shard = shards[-1]
        p.fully_shard_param_local_index = (start, end)
    return Share(
        model,
        held=shards,
        give=lambda p, grad: setattr(p, attribute, grad),
        gradient=lambda p: getattr(p, attribute),
    )
