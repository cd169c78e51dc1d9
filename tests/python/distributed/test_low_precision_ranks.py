"""Low-precision formats on several ranks: same bits, equal replicas, and loads in any layout."""

import copy
import functools
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import halfstep
from checkpoints import Run, program, raw
from helpers import BF16, make_model, model_loss, noise, step_raises, train
from layouts import make_share, runnable
from low_precision import FORMATS, SMALLEST, assert_near, has_master, moments_in, stored
from ranks import device_type, from_all, needs_fsdp2, on_ranks, rank, world_size
from sharded import BLOCK, STAGES, Weights
from test_checkpoint_dcp import FORMS, both_dicts, restore
from unsplit import Net, clipping_adamw

NAMES = ("bf16_no_master", "8bit")


def make_run(name, zero=0, memory_format=torch.channels_last):
    """ZeRO cuts the last two weights."""
    model = Weights(shapes=((), (0,), (45,), (67, 131), (24, 13, 7, 5)))
    model.w[-1].data = model.w[-1].data.contiguous(memory_format=memory_format)
    parallel = None if zero else False
    return Run(model, zero=zero, parallel=parallel, max_grad_norm=1.0, seed=7, **FORMATS[name])


def whole(run):
    """As `Run.state`, less the groups, and quick for large tensors."""
    state = run.opt.consolidated_state_dict()["state"]
    found = {(i, key): t for i, entry in state.items() for key, t in entry.items()}
    return copy.deepcopy(found | run.model.state_dict())


def assert_same(run, other):
    torch.testing.assert_close(whole(run), whole(other), rtol=0, atol=0, check_device=False)


@on_ranks(lambda size, **_: size)
def stretch(size, folder, first):
    for name in NAMES:
        alone, run = make_run(name).train(range(first + 2)), make_run(name, zero=size - 1)
        if first:
            run.load(folder / name)
        assert_same(run.train([first, first + 1]), alone)
        run.save(folder / name)
        for saved in (run.opt.state_dict(), run.opt.consolidated_state_dict()):
            resumed = make_run(name, zero=size - 1)
            resumed.model.load_state_dict(run.model.state_dict())
            resumed.opt.load_state_dict(saved)
            assert_same(resumed, alone)


def test_bits_do_not_depend_on_zero_or_a_resume_at_another_size(tmp_path):
    stretch(size=2, folder=tmp_path, first=0)
    stretch(size=3, folder=tmp_path, first=2)
    for name in NAMES:
        run = make_run(name)
        run.load(tmp_path / name)
        assert_same(run.train([4]), make_run(name).train(range(5)))


@on_ranks(2)
def test_formats_convert_under_zero_as_they_do_alone(tmp_path):
    make = functools.partial(make_run, memory_format=torch.contiguous_format)
    for source, target, stage in (("exact", "smallest", 2), ("8bit", "bf16", 1)):
        alone, run = (make(source, zero).train([0]) for zero in (0, stage))
        run.save(tmp_path)
        loaded = [make(target, stage) for _ in range(3)]
        loaded[0].load(tmp_path)
        dicts = run.opt.consolidated_state_dict(), run.opt.state_dict()
        for each, saved in zip(loaded[1:], dicts, strict=True):
            each.model.load_state_dict(run.model.state_dict())
            each.opt.load_state_dict(saved)
        for each in (alone, run):
            keys = {"moments": moments_in(target), "master_weights": has_master(target)}
            each.opt.param_groups[0].update(keys)
        alone.train([1])
        for each in (*loaded, run):
            assert_same(each.train([1]), alone)


@on_ranks(2)
def test_shards_that_are_not_row_major_turn_into_codes_only_by_way_of_the_whole(tmp_path):
    run, coded = make_run("exact", zero=1).train([0]), make_run("8bit", zero=1)
    with pytest.raises(halfstep.ArgumentError, match="consolidated_state_dict"):
        coded.opt.load_state_dict(run.opt.state_dict())
    run.opt.param_groups[0]["moments"] = "8bit"
    with pytest.raises(halfstep.ArgumentError, match=r"'w\.4' is not row-major"):
        run.train([1])
    run.opt.param_groups[0]["moments"] = "fp32"
    run.opt.zero_grad()
    alone = make_run("exact").train([0, 1])
    assert_same(run.train([1]), alone)
    run.save(tmp_path)
    coded.load(tmp_path)
    alone.opt.param_groups[0]["moments"] = "8bit"
    assert_same(coded.train([2]), alone.train([2]))


@on_ranks(2)
def test_replicas_stay_equal_and_ddp_has_the_bits_of_a_bare_model():
    for name in NAMES:
        torch.manual_seed(rank())
        model, bare = (make_model(BF16, device_type()) for _ in range(2))
        ddp = nn.parallel.DistributedDataParallel(model)
        opt, other = (halfstep.AdamW(m, lr=0.01, **FORMATS[name]) for m in (ddp, bare))
        for step in range(5):
            model_loss(ddp, 2 * step + rank()).backward()
            for p, twin in zip(model.parameters(), bare.parameters(), strict=True):
                twin.grad = p.grad.clone()
            for each in (opt, other):
                each.step()
                each.zero_grad()
        assert from_all(stored(opt)) == 2 * [stored(other)]
        assert halfstep.check_replicas(opt) == []


@on_ranks(2)
def test_ranks_that_would_round_differently_are_found():
    for keys, word in (({"seed": rank()}, "seed"), (SMALLEST if rank() else {}, "8bit")):
        with pytest.raises(halfstep.ArgumentError, match=word):
            halfstep.AdamW(make_model(BF16, device_type()), parallel=halfstep.Parallel(), **keys)
    opt = halfstep.AdamW(make_model(BF16, device_type()), parallel=False, seed=rank(), **SMALLEST)
    train(opt, range(2))
    assert halfstep.check_replicas(opt) != []


@on_ranks(2)
def test_a_tie_stays_equal_by_name_and_is_refused_by_mark():
    share = make_share("pipeline_tied")
    opt, unsplit = share.optimizer(moments="8bit"), share.unsplit()
    for step in range(3):
        share.backward(step, unsplit)
        opt.step()
        opt.zero_grad()
    assert halfstep.check_replicas(opt) == []

    share = make_share("marked_tie-shared")
    with pytest.raises(halfstep.ArgumentError, match=r"place\(\)"):
        share.optimizer(moments="8bit")
    opt = share.optimizer()
    share.backward(0, share.unsplit())
    opt.param_groups[0]["moments"] = "8bit"
    with step_raises(opt, halfstep.ArgumentError, r"place\(\)"):
        opt.step()


@on_ranks(2)
def test_plan_says_what_memory_finds_under_zero():
    count = 8 * BLOCK
    for stage in STAGES:
        for name in ("exact", "bf16", "smallest"):
            run = Run(Weights(shapes=[(count // 2,)] * 2), zero=stage, **FORMATS[name])
            run.opt.backward(run.model(run.model.gradients(0)))
            run.opt.step()
            line = f"plan --json --parameters {count} --zero {stage} --ranks {world_size()} "
            line += f"--moments {moments_in(name)} --master {'yes' if has_master(name) else 'no'}"
            plan, use = json.loads(program(*line.split()).stdout), run.opt.memory()
            del use["buffers"]
            assert use == {key: plan[key] for key in use}


def trained_whole(moments):
    model = Net()
    opt = clipping_adamw(model, parallel=False, moments=moments)
    train(opt, range(2))
    return opt, model


@pytest.mark.parametrize(
    ("size", "names"), [(3, ["fsdp2", "fsdp1-flat"]), (2, ["tensor", "fsdp1-original"])]
)
@on_ranks(lambda size, **_: size)
def test_low_precision_moments_load_into_a_layout_resume_there_and_come_back(tmp_path, size, names):
    for moments in ("bf16", "8bit"):
        first, model = trained_whole(moments)
        halfstep.save(tmp_path / "whole", first, model)
        for name in runnable(names):
            share, resumed = make_share(name), make_share(name)
            opt, other = (each.optimizer(moments=moments) for each in (share, resumed))
            halfstep.load(tmp_path / "whole", opt, share.model)
            halfstep.save(tmp_path / name, opt, share.model)
            back = Net()
            exact = clipping_adamw(back, parallel=False)
            halfstep.load(tmp_path / name, exact, back)
            for p, saved in zip(back.parameters(), model.parameters(), strict=True):
                for key, value in first.moments(saved).items():
                    # Other cuts put other elements under one scale, and round once more.
                    gaps = 0.5 * (moments == "8bit")
                    assert_near(exact.moments(p)[key], value, moments, gaps)

            halfstep.load(tmp_path / name, other, resumed.model)
            other.load_state_dict(copy.deepcopy(other.state_dict()))
            found = []
            for each, its in ((share, opt), (resumed, other)):
                each.run(2, its.scale_loss)
                its.step()
                found.append([raw(m) for p in each.held for m in its.moments(p).values()])
            assert found[0] == found[1] != [], name


@needs_fsdp2
@on_ranks(2)
def test_torchs_distributed_checkpoint_takes_bf16_moments(tmp_path):
    def build(**keys):
        mesh = torch.distributed.device_mesh.init_device_mesh(device_type(), (2,))
        model = torch.distributed.fsdp.fully_shard(make_model(BF16, device_type()), mesh=mesh)
        return model, halfstep.AdamW(model, lr=0.01, **keys)

    def go(model, opt, step):
        model(noise((4, 6), step).to(BF16)).float().square().mean().backward()
        opt.step()
        opt.zero_grad()
        return [raw(t) for p in model.parameters() for t in (p.to_local(), *opt.state[p].values())]

    for form, options in FORMS.items():
        run, resumed = (build(**FORMATS["bf16_no_master"]) for _ in range(2))
        go(*run, 0)
        dcp.save(both_dicts(*run, options), checkpoint_id=tmp_path / form)
        state = both_dicts(*resumed, options)
        dcp.load(state, checkpoint_id=tmp_path / form)
        restore(*resumed, state, options)
        assert go(*run, 1) == go(*resumed, 1)
