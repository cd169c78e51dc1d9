"""The torch.distributed.checkpoint files of torch's AdamW load, with their weights as masters."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import halfstep
from halfstep.convert import dcp_planner
from helpers import BF16, FP16, FP32, noise, rounded
from ranks import on_ranks
from test_dcp_zero import MATRICES, assert_same, bits, fsdp, load, save, start, train, weights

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
        assert_took_over(load(run, tmp_path / form, form, planner=dcp_planner(run[1])), source)


@on_ranks(1)
def test_bfloat16_files_replace_old_masters_and_halfsteps_own_load_as_ever(tmp_path):
    source, run = torch_run(BF16), train(start(weights(shapes=MATRICES, seed=1)), [0])
    save(source, tmp_path / "torch")
    assert_took_over(load(run, tmp_path / "torch", planner=dcp_planner(run[1])), source)

    save(train(run, range(3)), tmp_path / "own")
    resumed = start(weights(shapes=MATRICES))
    assert_same(load(resumed, tmp_path / "own", planner=dcp_planner(resumed[1])), run)


@on_ranks(1)
def test_a_load_that_would_lose_the_masters_is_refused_before_it_reads(tmp_path):
    save(torch_run(), tmp_path / "torch")
    save(train(start(weights(FP16, MATRICES)), [0]), tmp_path / "fp16")
    run, twin = (train(start(weights(shapes=MATRICES, seed=1)), [0]) for _ in range(2))
    planner = dcp_planner(run[1])
    with pytest.raises(CheckpointException, match="Load the model in the same call"):
        state = {"opt": get_optimizer_state_dict(*run)}
        dcp.load(state, checkpoint_id=tmp_path / "torch", planner=planner)
    with pytest.raises(CheckpointException, match="every optimizer"):
        load(run, tmp_path / "torch", planner=dcp_planner())
    with pytest.raises(CheckpointException, match=r"Missing key.*master_remainder"):
        load(run, tmp_path / "fp16", planner=planner)
    save(torch_run(amsgrad=True), tmp_path / "amsgrad")
    with pytest.raises(CheckpointException, match=r"max_exp_avg_sq.*would not load"):
        load(run, tmp_path / "amsgrad", planner=planner)
    assert_same(run, twin)

    inner = torch.optim.AdamW(weights().parameters())
    with pytest.raises(halfstep.ArgumentTypeError, match="halfstep's optimizers"):
        dcp_planner(inner)
    with pytest.raises(halfstep.ArgumentError, match="wrapped optimizer's masters"):
        dcp_planner(halfstep.wrap(inner, parallel=False))
