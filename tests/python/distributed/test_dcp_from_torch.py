"""The torch.distributed.checkpoint files of torch's AdamW load, with their weights as masters."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import halfstep
from helpers import BF16, FP16, FP32, noise, rounded
from ranks import from_all, on_ranks
from test_dcp_zero import (
    MATRICES,
    as_dict,
    assert_same,
    bits,
    fsdp,
    load,
    save,
    start,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def torch_run(dtype=FP32, **settings):
    model = weights(dtype, MATRICES)
    opt = torch.optim.AdamW(model.parameters(), lr=0.03, betas=(0.8, 0.9), **settings)
    for number in range(2):
        for i, p in enumerate(model.w):
            p.grad = noise(p.shape, 10 * number + i).to(p)
        opt.step()
        opt.zero_grad()
    # Halfway between two bfloat16 values, where torch rounds down and a master's weight rounds up.
    model.w[1].data[0, :2] = torch.tensor([1 + 2**-8, -1 - 2**-8])
    model.w[0].data[0] = model.w[2].data[0, 0] = 1 + 2**-8
    return model, opt


def assert_took_over(run, source):
    (model, opt), saved = run, run[1].consolidated_state_dict()
    for index, (p, old) in enumerate(zip(model.w, source[0].w, strict=True)):
        entry, theirs = saved["state"][index], source[1].state[old]
        assert bits(opt.master(p)) == bits(old.float())
        assert bits(p) == bits(rounded(old.detach().float(), p.dtype))
        assert entry["step"] == 2
        for key in ("exp_avg", "exp_avg_sq"):
            assert bits(entry[key]) == bits(theirs[key].float())
    assert (opt.get_lr(), tuple(opt.param_groups[0]["betas"])) == (0.03, (0.8, 0.9))
    assert opt.loss_scale == 256


@on_ranks(2)
def test_stored_weights_become_the_masters_in_any_layout(tmp_path):
    source = torch_run()
    for form in ("nested", "flat", "itself"):
        save(source, tmp_path / form, form)
    for dtype, layout, form in (
        (BF16, 0, "itself"),
        (BF16, 2, "nested"),
        (BF16, "fsdp", "flat"),
        (FP16, 1, "flat"),
        (FP16, "fsdp", "nested"),
        (FP32, 1, "nested"),
    ):
        model = weights(dtype, MATRICES, seed=1)
        run = start(fsdp(model)) if layout == "fsdp" else start(model, layout)
        assert_took_over(load(run, tmp_path / form, form), source)

    # A host's own planner is as it was afterwards.
    planner, run = dcp.DefaultLoadPlanner(), start(weights(shapes=MATRICES, seed=1), 1)
    assert_took_over(load(run, tmp_path / "itself", "itself", planner=planner), source)
    assert not any(map(callable, vars(planner).values()))

    for layout, form in ((1, "flat"), (0, "itself")):
        model = weights(shapes=MATRICES, seed=1)
        opt = halfstep.wrap(torch.optim.AdamW(model.parameters()), model=model, zero=layout)
        saved = load((model, opt), tmp_path / form, form)[1].consolidated_state_dict()["state"]
        for index, old in enumerate(source[0].w):
            assert bits(opt.master(model.w[index])) == bits(old)
            assert bits(saved[index]["exp_avg"]) == bits(source[1].state[old]["exp_avg"])

    model, opt = load(start(fsdp(weights(shapes=MATRICES)), moments="8bit"), tmp_path / "nested")
    for p, old in zip(model.w, source[0].w, strict=True):
        for key, moment in opt.moments(p).items():
            exact = source[1].state[old][key]
            error = (torch.cat(from_all(moment)) - exact).abs()
            assert (error <= exact.abs() / 16 + exact.abs().max() / 2**15).all()


@on_ranks(2)
def test_an_optimizer_that_loads_after_its_model_finds_the_weights_by_name(tmp_path):
    """Lightning makes two loads from one folder, and Accelerate has a folder for each."""
    source = torch_run()
    saved = as_dict(source, "nested")
    dcp.save(saved, checkpoint_id=tmp_path / "both")
    dcp.save({"opt": saved["opt"]}, checkpoint_id=tmp_path / "apart")
    for folder in ("both", "apart"):
        model, opt = train(start(fsdp(weights(shapes=MATRICES, seed=1))), [0])
        dcp.load({"model": model}, checkpoint_id=tmp_path / "both")
        state = {"opt": get_optimizer_state_dict(model, opt)}
        dcp.load(state, checkpoint_id=tmp_path / folder)
        set_optimizer_state_dict(model, opt, state["opt"])
        for p, old in zip(model.w, source[0].w, strict=True):
            assert bits(p) == bits(old.bfloat16())
            expected = old.detach().bfloat16().float() if folder == "apart" else old.detach()
            # Where torch's cast rounded a tie down, the master is the next float32 below it.
            is_tie = (expected - old.bfloat16()).abs() == (expected.abs().log2().floor() - 8).exp2()
            is_tie &= old.bfloat16().abs() < expected.abs()
            expected = torch.where(is_tie, expected.nextafter(torch.zeros(())), expected)
            assert bits(opt.master(p)) == bits(expected)


@on_ranks(1)
def test_bfloat16_files_replace_old_masters_and_halfsteps_own_load_as_ever(tmp_path):
    source, run = torch_run(BF16), train(start(weights(shapes=MATRICES, seed=1)), [0])
    save(source, tmp_path / "torch")
    assert_took_over(load(run, tmp_path / "torch"), source)

    save(train(run, range(3)), tmp_path / "own")
    resumed = start(weights(shapes=MATRICES))
    assert_same(load(resumed, tmp_path / "own"), run)


@on_ranks(1)
def test_a_load_that_would_lose_the_masters_is_refused_before_it_reads(tmp_path):
    saved = as_dict(torch_run(), "nested")
    dcp.save(saved | {"ema": saved["model"]}, checkpoint_id=tmp_path / "torch")
    save(train(start(weights(FP16, MATRICES)), [0]), tmp_path / "fp16")
    save(start(weights(shapes=MATRICES), master_weights=False), tmp_path / "no_master")
    save(torch_run(amsgrad=True), tmp_path / "amsgrad")
    run, twin = (train(start(weights(shapes=MATRICES, seed=1)), [0]) for _ in range(2))
    with pytest.raises(CheckpointException, match="Load the model in the same call"):
        dcp.load({"opt": get_optimizer_state_dict(*run)}, checkpoint_id=tmp_path / "torch")
    planner = dcp.DefaultLoadPlanner()
    for folder in ("fp16", "no_master"):
        with pytest.raises(CheckpointException, match=r"Missing key.*master_remainder"):
            load(run, tmp_path / folder, planner=planner)
    with pytest.raises(CheckpointException, match=r"max_exp_avg_sq.*would not load"):
        load(run, tmp_path / "amsgrad", planner=planner)
    assert_same(run, twin)
