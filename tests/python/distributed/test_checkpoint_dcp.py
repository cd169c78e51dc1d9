"""torch.distributed.checkpoint saves, loads and reshards the optimizer under FSDP2."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import halfstep
from checkpoints import raw
from helpers import BF16, FP16, INF, noise, step
from layouts import square_mesh
from ranks import device_type, on_ranks, rank, this_device, world_size

FORMS = {
    "nested": StateDictOptions(),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True),
}


def build(dtype, sharded=True, lr=0.01):
    """On three ranks, one has no part of the last layer. On four, it is tensor parallel too."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 2)).to(dtype)
    if sharded and world_size() == 4:
        mesh = square_mesh()
        parallelize_module(model[0], mesh["inner"], ColwiseParallel())
        parallelize_module(model[2], mesh["inner"], RowwiseParallel())
        fully_shard(model, mesh=mesh["outer"])
    elif sharded:
        fully_shard(model, mesh=init_device_mesh(device_type(), (world_size(),)))
    scale = halfstep.DynamicLossScale(init_scale=256, growth_interval=3)
    parallel = None if sharded else False
    return model, halfstep.AdamW(model, lr=lr, loss_scale=scale, parallel=parallel)


def train(model, opt, steps):
    for number in steps:
        for i, p in enumerate(model.parameters()):
            factor = INF if number == 1 else opt.loss_scale
            grad = noise(p.shape, 100 * number + i).to(p.dtype) * factor
            if isinstance(p, DTensor):
                grad = distribute_tensor(grad, p.device_mesh, p.placements)
            p.grad = grad
        step(opt)
        opt.zero_grad()


def whole_state(model, opt):
    def whole(tensor):
        return raw(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    saved = opt.state_dict()
    state = {(i, key): whole(t) for i, entry in saved["state"].items() for key, t in entry.items()}
    weights = {name: whole(p) for name, p in model.named_parameters()}
    # A DTensor's remainder has the same bits under another type.
    state |= {key: value[1:] for key, value in state.items() if key[1] == "master_remainder"}
    groups = [g | {"betas": tuple(g["betas"])} for g in saved["param_groups"]]  # DCP makes lists.
    return state | weights | {"groups": groups}


def unbroken(dtype, steps):
    run = build(dtype, sharded=False)
    train(*run, range(steps))
    return whole_state(*run)


def both_dicts(model, opt, options):
    return dict(zip(("model", "opt"), get_state_dict(model, opt, options=options), strict=True))


def restore(model, opt, state, options):
    set_state_dict(
        model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"], options=options
    )


@on_ranks(lambda size, **_: size)
def stretch(size, folder, first, last):
    for dtype, form in ((BF16, "nested"), (FP16, "nested"), (BF16, "flat")):
        run = build(dtype, lr=0.5 if first else 0.01)
        if first:
            state = both_dicts(*run, FORMS[form])
            dcp.load(state, checkpoint_id=folder / f"{dtype}-{form}-{first}")
            restore(*run, state, FORMS[form])
        train(*run, range(first, last))
        assert whole_state(*run) == unbroken(dtype, last), (dtype, form)
        dcp.save(both_dicts(*run, FORMS[form]), checkpoint_id=folder / f"{dtype}-{form}-{last}")


def test_a_run_goes_on_exactly_on_other_numbers_of_ranks(tmp_path):
    stretch(size=3, folder=tmp_path, first=0, last=3)
    stretch(size=4, folder=tmp_path, first=3, last=5)


@on_ranks(2)
def test_full_state_dicts_and_halfsteps_own_checkpoints_are_exact_too(tmp_path):
    for dtype, broadcast in ((BF16, False), (BF16, True), (FP16, True)):
        run, resumed = build(dtype), build(dtype, lr=0.5)
        train(*run, range(3))
        state = both_dicts(*run, StateDictOptions(full_state_dict=True))
        if broadcast and rank() > 0:
            state = {"model": {}, "opt": {}}
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        if broadcast:
            with pytest.raises(halfstep.ArgumentError, match="Call set_model_state_dict"):
                restore(*resumed, state, options)
        set_model_state_dict(resumed[0], state["model"], options=options)
        set_optimizer_state_dict(*resumed, state["opt"], options=options)
        if not broadcast:  # A full state dict also suits a model that is not sharded.
            plain = build(dtype, sharded=False)
            restore(*plain, both_dicts(*run, options), StateDictOptions())
            assert whole_state(*plain) == unbroken(dtype, 3)
        halfstep.save(tmp_path, resumed[1], resumed[0])
        again = build(dtype)
        halfstep.load(tmp_path, again[1], again[0])
        for each in (resumed, again):
            train(*each, range(3, 5))
            assert whole_state(*each) == unbroken(dtype, 5), (dtype, broadcast)


@on_ranks(2)
def test_fsdp1_gathers_and_loads_state_of_several_types(tmp_path):
    def start(originals, moments):
        plain = build(BF16, sharded=False)[0]
        model = FullyShardedDataParallel(plain, device_id=this_device(), use_orig_params=originals)
        return model, halfstep.AdamW(model, lr=0.01, moments=moments)

    def go(model, opt, number):
        opt.backward(model(noise((4, 6), number).to(BF16)).float().square().mean())
        opt.step()
        opt.zero_grad()
        held = [p for p in model.parameters() if p.numel()]
        return [raw(t) for p in held for t in (opt.master(p), *opt.moments(p).values())]

    for options in ((True, "fp32"), (False, "fp32"), (True, "8bit"), (False, "bf16")):
        run, folder = start(*options), tmp_path / "-".join(map(str, options))
        resumed, direct = start(*options), start(*options)
        go(*run, 0)
        form = StateDictOptions(full_state_dict=options[1] != "fp32")
        dcp.save(both_dicts(*run, form), checkpoint_id=folder)
        state = both_dicts(*resumed, form)
        dcp.load(state, checkpoint_id=folder)
        restore(*resumed, state, form)
        direct[0].load_state_dict(run[0].state_dict())
        # On a CPU, torch's offloading would leave all of a parameter's state in one buffer.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        FullyShardedDataParallel.set_state_dict_type(
            run[0], StateDictType.FULL_STATE_DICT, None, config
        )
        gathered = FullyShardedDataParallel.optim_state_dict(*run)
        direct[1].load_state_dict(
            FullyShardedDataParallel.optim_state_dict_to_load(*direct, gathered)
        )
        assert go(*run, 1) == go(*resumed, 1) == go(*direct, 1), options


@on_ranks(2)
def test_asking_for_the_state_before_the_first_step_takes_no_step():
    for dtype in (BF16, FP16):
        run = build(dtype)
        assert len(get_optimizer_state_dict(*run)["state"]) == len(list(run[0].parameters()))
        train(*run, range(3))
        assert whole_state(*run) == unbroken(dtype, 3)
