"""Averages, whole masters and schedule-free modes on several ranks."""

import pytest
import torch
from torch import nn

import halfstep
from halfstep import EMA, Zero
from helpers import BF16, FP16, differences, noise, same_bits
from layouts import LAYOUTS, make_share, runnable
from ranks import on_ranks, rank
from sharded import BUCKET, SHAPES, Weights, whole_run
from test_dcp_zero import load, save
from unsplit import Net, clipping_adamw, local, loss_of

KINDS = ("AdamW", "ScheduleFreeAdamW", "wrap")


def start(kind, stage, seed=0, ema=EMA(0.9, warmup=True)):  # noqa: B008
    # Under ZeRO, a wrapped optimizer never sees a tensor with no elements.
    shapes = [shape for shape in SHAPES if shape != (0,) or kind != "wrap"]
    model = Weights(FP16 if kind == "wrap" else BF16, shapes, seed)
    model.register_buffer("count", torch.zeros(3))
    options = {"zero": Zero(stage, bucket_bytes=BUCKET)} if stage else {"parallel": False}
    options |= {"model": model, "ema": ema, "loss_scale": None}
    if kind == "wrap":
        return model, halfstep.wrap(torch.optim.RMSprop(model.parameters()), **options)
    return model, getattr(halfstep, kind)(model, lr=1e-2, **options)


def train(model, opt, seeds):
    getattr(opt, "train", lambda: None)()
    for seed in seeds:
        model.count += seed
        opt.backward(model(model.gradients(seed, only=[0, 2, 3] if seed == 1 else None)))
        opt.step()
        opt.zero_grad()


def everything(model, opt):
    whole = {(-2, name): value for name, value in opt.master_state_dict(ema=True).items()}
    return whole_run(model, opt) | whole


@pytest.mark.parametrize("size", [2, 3])
@on_ranks(lambda size, **_: size)
def test_zero_has_the_bits_of_one_process_also_across_evaluations_and_resumes(size, tmp_path):
    for kind in KINDS:
        single, run = start(kind, 0), start(kind, size - 1)
        train(*single, range(3))
        train(*run, range(3))
        with single[1].ema_weights(), run[1].ema_weights():
            assert differences(run[0].state_dict(), single[0].state_dict()) == []
        for _, opt in (single, run):
            getattr(opt, "eval", lambda: None)()
        assert differences(everything(*run), everything(*single)) == [], kind
        halfstep.save(tmp_path / kind, run[1], run[0])
        save(run, tmp_path / f"{kind}-dcp", "nested")
        resumed = [start(kind, stage, seed=1) for stage in (0, 1, 2, 1)]
        for model, opt in resumed[:2]:
            halfstep.load(tmp_path / kind, opt, model)
        resumed[2][1].load_state_dict(run[1].consolidated_state_dict())
        resumed[2][0].load_state_dict(run[0].state_dict())
        load(resumed[3], tmp_path / f"{kind}-dcp", "nested")
        for number, each in enumerate((single, run, *resumed)):
            train(*each, [3])
            assert differences(everything(*each), everything(*single)) == [], (kind, number)


@pytest.mark.parametrize("form", ["nested", "flat", "itself"])
@on_ranks(2)
def test_dcp_keeps_an_average_and_starts_one_that_its_files_lack(form, tmp_path):
    plain, single = start("AdamW", 1, ema=None), start("AdamW", 0, seed=2)
    train(*plain, range(2))
    save(plain, tmp_path / "plain", form)
    single[1].load_state_dict(plain[1].consolidated_state_dict())
    single[0].load_state_dict(plain[0].state_dict())
    run = load(start("AdamW", 2, seed=1), tmp_path / "plain", form)
    train(*run, [2, 3])
    save(run, tmp_path / "averaged", form)
    run = load(start("AdamW", 1, seed=3), tmp_path / "averaged", form)
    train(*run, [4])
    train(*single, [2, 3, 4])
    assert differences(everything(*run), everything(*single)) == []


SPLIT = [
    ["ddp", "tensor", "pipeline_tied", "pipeline_chunks", "pipeline_empty_stage"],
    ["fsdp2", "fsdp1-flat", "fsdp1-original", "averaged"],
    ["fsdp2_and_tensor", "fsdp2_hybrid", "marked-tensor_model_parallel"],
]


@pytest.mark.parametrize("names", [*map(runnable, SPLIT)], ids=["2 ranks", "3 ranks", "4 ranks"])
@on_ranks(lambda names: LAYOUTS[names[0]][0])
def test_each_layout_gives_and_takes_the_unsplit_masters_and_averages(names):
    for name in names:
        share = make_share(name)
        unsplit, opt = share.unsplit(), share.optimizer(ema=0.5)
        first = Net(share.tied).state_dict()
        share.backward(0, unsplit)
        unsplit.step()
        opt.step()
        for ema in (False, True):
            exact = {k: v.float().cpu() for k, v in unsplit.model.state_dict().items()}
            exact = {k: (v + first[k].cpu()) / 2 for k, v in exact.items()} if ema else exact
            if share.tied:
                del exact["head.out.weight"]  # `place` has given it the embedding's name.
            torch.testing.assert_close(opt.master_state_dict(ema), exact, msg=name)
        assert bool(opt.master_state_dict(rank=1)) == (rank() == 1)

        if name in ("fsdp2", "fsdp1-flat", "fsdp2_and_tensor", "tensor", "ddp"):
            whole = Net()
            whole.load_state_dict(exact)
            with torch.no_grad():
                own = loss_of(share.model, 5)
                with opt.ema_weights():
                    torch.testing.assert_close(loss_of(share.model, 5), loss_of(whole, 5))
                assert same_bits(loss_of(share.model, 5), own), name

        opt.load_master_state_dict({key: first[key] for key in exact})
        values = torch.cat([*(p.flatten() for p in Net(share.tied).parameters()), torch.zeros(1)])
        for p in share.held:
            assert torch.equal(local(p).flatten(), values[unsplit.positions(p)]), name


@on_ranks(3)
def test_a_cast_model_comes_back_bit_for_bit_under_zero_and_fsdp2():
    given = {name: value + 0.001 for name, value in Net().state_dict().items()}
    for name in runnable(["fsdp2", "averaged"]):
        model = halfstep.cast(make_share(name).model, BF16)
        opt = clipping_adamw(model, zero=2 * (name == "averaged"))
        opt.load_master_state_dict(given)
        assert differences(opt.master_state_dict(), given) == []
        whole = halfstep.cast(Net(), BF16)
        clipping_adamw(whole, parallel=False).load_master_state_dict(given)
        assert same_bits(loss_of(model, 0), loss_of(whole, 0))


@on_ranks(2)
def test_an_evaluation_of_the_average_leaves_ddps_broadcast_of_buffers_due():
    runs = []
    for evaluates in (False, True):
        torch.manual_seed(0)
        ddp = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        opt = halfstep.AdamW(ddp, ema=0.5)
        for seed in range(3):
            opt.backward(ddp.train()(noise((4, 3), 10 * seed + rank())).cumsum(0).square().sum())
            opt.step()
            if evaluates:
                with opt.ema_weights(), torch.no_grad():
                    ddp.eval()(noise((4, 3), 0))
        runs.append(ddp.state_dict())
    assert differences(*runs) == []
