"""A wrapped optimizer resumes exactly, by every way of saving it."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import state_dict as dcp

import halfstep
from checkpoints import files_of
from halfstep import ArgumentError, CheckpointError
from helpers import BF16, FP16, FP32, NAN
from wrapping import RULES, ByHand, Counting, Matrices, assert_same, train, whole

BUILDS = RULES | {"counting": Counting}


def start(rule, dtype=FP16, seed=0):
    model = Matrices(dtype, seed=seed)
    scale = halfstep.DynamicLossScale(init_scale=16, growth_interval=3)
    inner = BUILDS[rule](list(model.w))
    return model, halfstep.wrap(inner, model=model, max_grad_norm=1.0, loss_scale=scale)


def by_torch_save(source, target, _):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in source], file)
    file.seek(0)
    weights, saved = torch.load(file, weights_only=True)
    target[1].load_state_dict(saved)
    target[0].load_state_dict(weights)


def by_live_dict(source, target, _):
    for ours, theirs in zip(target, source, strict=True):
        ours.load_state_dict(theirs.state_dict())


def by_checkpoint(source, target, folder):
    halfstep.save(folder, source[1], source[0])
    halfstep.load(folder, target[1], target[0])


@pytest.mark.parametrize("way", [by_torch_save, by_live_dict, by_checkpoint])
@pytest.mark.parametrize("rule", BUILDS)
def test_it_resumes_exactly(rule, way, tmp_path):
    # Into a new optimizer, into one that has stepped, and from one that has not.
    for dtype, saved_after, loaded_after in (
        (FP16, 2, 0),
        (BF16, 2, 1),
        (FP32, 1, 0),
        (BF16, 0, 1),
    ):
        source, target = start(rule, dtype), start(rule, dtype, seed=1)
        train(*source, range(saved_after))
        train(*target, range(loaded_after))
        source[1].set_lr(0.03)
        way(source, target, tmp_path)
        for run in (source, target):
            train(*run, range(2, 5))
        assert_same(whole(*source), whole(*target))


@pytest.mark.parametrize("way", [by_torch_save, by_checkpoint])
def test_a_save_after_only_a_skip_or_an_edit_has_the_weights(way, tmp_path):
    source, target = start("rmsprop", BF16), start("rmsprop", BF16, seed=1)
    source[1].backward(source[0](source[0].gradients(0)) * NAN)
    source[1].step()
    source[1].zero_grad()
    for _ in range(2):
        way(source, target, tmp_path)
        for run in (source, target):
            train(*run, [1])
        assert_same(whole(*source), whole(*target))
        source[0].w[1].data.neg_()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_goes_on_by_itself(clone):
    source = start("two")
    train(*source, [0])
    target = clone(source)
    for run in (source, target):
        train(*run, [1, 2])
    assert_same(whole(*source), whole(*target))


@pytest.mark.parametrize("rule", ["rmsprop", "adafactor", "counting"])
def test_plain_torch_dicts_load_uncast_and_torch_takes_ours(rule):
    model, opt = start(rule, BF16)
    hand = ByHand(model.w, BUILDS[rule], max_grad_norm=1.0)
    hand.step(model.gradients(0))
    for p, master in zip(model.w, hand.masters, strict=True):
        p.data.copy_(master)
        master.data.copy_(p)
    opt.load_state_dict(hand.optimizers[0].state_dict())
    train(model, opt, [1], hand)
    hand.check(opt, model.w)
    if rule != "counting":
        hand.optimizers[0].load_state_dict(copy.deepcopy(opt.state_dict()))
        train(model, opt, [2], hand)
        assert_same([opt.master(p) for p in model.w], hand.masters)


def test_a_load_is_all_or_nothing(tmp_path):
    model, opt = start("two")
    other = start("two", seed=1)
    train(model, opt, [0])
    train(*other, [1, 2])
    other[1].set_lr(0.5)
    before = whole(model, opt)
    flaws = [
        (lambda saved: saved["state"][4].update(master=torch.zeros(2)), "shape"),
        (lambda saved: saved["state"].update({4: 7}), "w.4"),
        (lambda saved: saved["param_groups"][1].pop("betas"), "betas.*AdamW"),
        (lambda saved: saved["param_groups"][1].update(lr=-1.0), "lr"),
        (lambda saved: saved["param_groups"].pop(), "number of parameter groups"),
        (lambda saved: saved["param_groups"][0]["halfstep"].update(steps=-1), "steps"),
    ]
    for spoil, text in flaws:
        saved = copy.deepcopy(other[1].state_dict())
        spoil(saved)
        with pytest.raises(halfstep.Error, match=text):
            opt.load_state_dict(saved)
        assert_same(whole(model, opt), before)

    halfstep.save(tmp_path, *reversed(start("rmsprop")))
    with pytest.raises(CheckpointError, match="RMSprop"):
        halfstep.load(tmp_path, opt, model)
    halfstep.save(tmp_path, *reversed(other))
    file = max(tmp_path.rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.write_bytes(data)
    with pytest.raises(CheckpointError):
        halfstep.load(tmp_path, opt, model)
    assert_same(whole(model, opt), before)

    twin = start("two")
    train(*twin, [0, 3])
    train(model, opt, [3])
    assert_same(whole(model, opt), whole(*twin))


def test_without_moments_masters_go_from_one_rule_to_another(tmp_path):
    model, opt = start("rmsprop", BF16)
    train(model, opt, [0, 1])
    halfstep.save(tmp_path, opt, model)
    fused_model = Matrices(seed=1)
    for other, other_opt in (start("muon", BF16, 1), (fused_model, halfstep.AdamW(fused_model))):
        halfstep.load(tmp_path, other_opt, other, moments=False)
        assert_same([*map(other_opt.master, other.w)], [*map(opt.master, model.w)])
        assert_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("rule", ["rmsprop", "two", "sgd", "adagrad"])
def test_torchs_distributed_checkpoint_finds_every_key_and_takes_no_step(rule):
    source, twin, target = start(rule), start(rule), start(rule, seed=1)
    for run in (source, twin):
        train(*run, [0, 1])
    saved = dcp.get_optimizer_state_dict(*source)
    assert_same(whole(*source), whole(*twin))
    room = dcp.get_optimizer_state_dict(*target)
    assert target[1].report is None
    assert {name: set(entry) for name, entry in room["state"].items()} == {
        name: set(entry) for name, entry in saved["state"].items()
    }
    target[0].load_state_dict(source[0].state_dict())
    dcp.set_optimizer_state_dict(*target, saved)
    for run in (twin, target):
        train(*run, [2, 3])
    assert_same(whole(*twin), whole(*target))


def test_state_dict_hooks_run_once_on_each_side():
    model, opt = start("counting")
    train(model, opt, [0])
    seen = []
    for name, target in (("outer", opt), ("inner", opt.optimizers[0])):
        target.register_state_dict_post_hook(lambda _, d, n=name: seen.append((n, sorted(d))))
        target.register_load_state_dict_post_hook(lambda _, n=name: seen.append(n))
    opt.load_state_dict(opt.state_dict())
    keys = ["param_groups", "state"]
    assert seen == [("inner", keys), ("outer", [*keys, "wrapped"]), "inner", "outer"]


def test_an_inner_optimizers_own_masters_are_refused():
    model, opt = start("sgd")
    opt.state[model.w[0]]["master"] = model.w[0].float()
    with pytest.raises(ArgumentError, match="masters of its own"):
        opt.state_dict()


def test_any_state_is_stored_as_named_tensors_and_comes_back_as_it_was(tmp_path):
    (model, opt), (other, resumed) = start("rmsprop"), start("rmsprop", seed=1)
    train(model, opt, [0])
    odd = {"n": 3, "x": 0.1, "on": True, "big": 2**70, "none": None, "text": "a/b", "empty": []}
    odd |= {"pair": (torch.ones(2), {7: 1.5, "a/b": {}}), 5: torch.ones(9, 7), "a/b": 1, "": 2}
    opt.optimizers[0].state[model.w[0]].update(odd)
    halfstep.save(tmp_path, opt, model)
    halfstep.load(tmp_path, resumed, other)
    found = resumed.optimizers[0].state[other.w[0]]
    assert repr([found[key] for key in odd]) == repr([*odd.values()])
    stored = {key.split(":")[0]: t for key, t in load_file(files_of(tmp_path)[0]).items()}
    assert [stored[f"w.0/{key}"].tolist() for key in ("n", "x", "step", "pair/0")] == [
        3,
        0.1,
        1,
        [1, 1],
    ]
    assert torch.equal(stored["w.0/square_avg"], found["square_avg"].cpu())
