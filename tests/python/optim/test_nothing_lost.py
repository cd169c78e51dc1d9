"""Seeds, long step counts, modules' extra state, groups' tensors and subclasses come back."""

import copy
import io
import subprocess
import sys
from collections import defaultdict, namedtuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import halfstep
from checkpoints import Calibrated, Run, program, raw
from helpers import BF16, FP32, noise, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def linear(device="cpu", seed=0):
    model = nn.Linear(33, 8, bias=False)
    model.weight.data = noise((8, 33), seed).to(device, BF16)
    return model


def by_checkpoint(run, resumed, folder):
    run.save(folder)
    resumed.load(folder)


def by_state_dict(run, resumed, _folder, edit=lambda saved: saved):
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.opt.load_state_dict(edit(through_a_file(run.opt.state_dict())))


def by_dcp(run, resumed, folder, edit=lambda saved: saved, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    saved = get_optimizer_state_dict(run.model, run.opt, options=options)
    dcp.save(edit(saved), checkpoint_id=folder)
    loaded = get_optimizer_state_dict(resumed.model, resumed.opt, options=options)
    dcp.load(loaded, checkpoint_id=folder)
    resumed.model.load_state_dict(run.model.state_dict())
    set_optimizer_state_dict(resumed.model, resumed.opt, loaded, options=options)


ROUTES = [by_checkpoint, by_state_dict, by_dcp]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("saved", "given"), [(5, 0), (0, 5), (-1, 3)])
def test_a_resumed_run_rounds_by_the_saved_seed(device, tmp_path, route, saved, given):
    options = {"moments": "bf16", "master_weights": False, "skip_spikes": True}
    run = Run(linear(device), seed=saved, **options).train(range(2))
    resumed = Run(linear(device, 1), seed=given, **options).train([7])
    route(run, resumed, tmp_path)
    copied = copy.deepcopy(resumed)
    for each in (run, resumed, copied):
        each.opt.add_param_group({"params": []})  # The engine makes its keys anew.
        each.train(range(2, 5))
    assert raw(resumed.model.weight) == raw(copied.model.weight) == raw(run.model.weight)


@pytest.mark.parametrize("route", [by_state_dict, by_dcp])
def test_a_state_dict_with_no_seed_and_float32_counts_keeps_the_constructors(tmp_path, route):
    def as_first_released(saved):
        run = saved["param_groups"][0]["halfstep"]
        keys = ("format_version", "steps", "hopeless_skips", "loss_scale", "loss_scale_override")
        saved["param_groups"][0]["halfstep"] = {key: run[key] for key in keys} | {
            "recent_norms": [],
            "spikes_in_a_row": 0,
        }
        saved["state"] = {k: e | {"step": e["step"].float()} for k, e in saved["state"].items()}
        return saved

    run, resumed = (Run(linear(), seed=5, master_weights=False) for _ in range(2))
    route(run.train(range(2)), resumed, tmp_path, as_first_released)
    assert raw(resumed.train([2]).model.weight) == raw(run.train([2]).model.weight)


@pytest.mark.parametrize("route", ROUTES)
def test_a_step_count_goes_on_past_2_to_the_24(device, tmp_path, route):
    run, resumed = Run(linear(device)).train([0]), Run(linear(device, 1))
    run.opt.state[run.model.weight]["step"].fill_(2**24 - 1)
    route(run.train(range(2)), resumed, tmp_path)
    assert resumed.train(range(2)).opt.state[resumed.model.weight]["step"].item() == 2**24 + 3


def test_rounding_stays_unbiased_past_2_to_the_24_steps(device):
    p = nn.Parameter(torch.full((1000,), 1.5, dtype=BF16, device=device))
    opt = halfstep.SGD([p], lr=2**-10, master_weights=False)
    p.grad = torch.ones_like(p)
    opt.step()
    opt.state[p]["step"].fill_(2**24)
    for _ in range(199):
        opt.step()
    # With the same noise in each step, seven in eight elements would never move.
    assert p.max() < 1.45
    assert p.double().mean().item() == pytest.approx(1.5 - 200 * 2**-10, abs=0.01)


def calibrated(*states):
    return nn.Sequential(*map(Calibrated, states))


@pytest.mark.parametrize("extra", [None, {"epoch": 3}])
def test_modules_get_their_extra_state_back(device, tmp_path, extra):
    amax = noise((2, 3), 0).to(device, BF16)
    model = calibrated({"amax": amax, "calls": (7, None)}, amax.cpu(), io.BytesIO(b"\0x"), None)
    run, resumed = Run(model.to(device)), Run(calibrated(0, 0, 0, 0).to(device))
    expected = raw(amax)
    saving = halfstep.save(tmp_path, run.opt, torch.compile(model), extra, wait=False)
    amax.zero_()
    saving.wait()
    assert resumed.load(tmp_path) == extra
    nested, bare, file, nothing = (module.state for module in resumed.model)
    assert (raw(nested["amax"]), nested["amax"].device) == (expected, amax.device)
    assert (nested["calls"], raw(bare), bare.is_cpu) == ((7, None), expected, True)
    assert (file.read(), nothing) == (b"\0x", None)


def test_extra_state_that_does_not_match_is_named_and_nothing_changes(tmp_path):
    Run(nn.Sequential(Calibrated(1), Calibrated(2), nn.Linear(2, 2))).save(tmp_path)
    resumed = Run(nn.Sequential(Calibrated(0), nn.Linear(2, 2), Calibrated(0)))
    before = raw(resumed.model[0].weight)
    with pytest.raises(halfstep.CheckpointError, match=r"Missing.*'2\._extra.*Only.*'1\._extra"):
        resumed.load(tmp_path)
    assert (resumed.model[0].state, raw(resumed.model[0].weight)) == (0, before)
    resumed.load(tmp_path, strict=False)
    assert (resumed.model[0].state, resumed.model[2].state) == (1, 0)


def test_a_checkpoint_with_no_extra_state_leaves_the_modules_theirs(tmp_path):
    Run(nn.Sequential(nn.Linear(2, 2))).save(tmp_path)
    resumed = Run(calibrated(4))
    resumed.load(tmp_path)
    assert resumed.model[0].state == 4


def test_extra_state_keeps_its_type_or_is_refused(tmp_path):
    Run(calibrated([torch.Size([2, 3])])).save(tmp_path)
    resumed = Run(calibrated(0))
    resumed.load(tmp_path)
    assert repr(resumed.model[0].state) == "[torch.Size([2, 3])]"
    for value in (defaultdict(list), namedtuple("Point", "x")(1)):
        with pytest.raises(halfstep.ArgumentTypeError, match=type(value).__name__):
            Run(calibrated({"inside": value})).save(tmp_path)
        halfstep.save(tmp_path / "extra", None, extra=value)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_loaded_master_of_another_dtype_is_converted_or_refused(dtype):
    run, resumed = (Run(linear().to(dtype), loss_scale=None) for _ in range(2))
    saved = run.train(range(2)).opt.state_dict()
    saved["state"][0] = {key: value.double() for key, value in saved["state"][0].items()}
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.opt.load_state_dict(saved)
    assert raw(resumed.opt.master(resumed.model.weight)) == raw(run.opt.master(run.model.weight))
    wider = Run(linear().double())
    with pytest.raises(halfstep.ArgumentError, match=r"'weight' has a 'master.*halfstep\.load"):
        wider.opt.load_state_dict(run.opt.state_dict())
    assert not wider.opt.state


def test_extra_state_that_would_need_a_pickle_is_refused_by_its_name(tmp_path):
    with pytest.raises(halfstep.ArgumentTypeError, match=r"1\._extra_state\['recipe'\] is a"):
        Run(calibrated(0, {"recipe": object()})).save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("wrapped", [False, True])
def test_tensors_in_a_group_come_back_as_they_were(device, tmp_path, wrapped):
    def build():
        model = nn.Linear(2, 2, device=device)
        shared = {"lr": 0.1, "held": torch.zeros(())}
        groups = [{"params": [p], "owner": [p], **shared} for p in model.parameters()]
        return halfstep.wrap(torch.optim.SGD(groups)) if wrapped else halfstep.SGD(groups)

    tensors = {
        "calls": torch.tensor(2**60 + 1),
        "row": noise((1, 3), 0).to(device, BF16),
        "none": torch.ones(0, 2, dtype=torch.bool),
        "held": torch.tensor(3.0),
    }
    opt, resumed = build(), build()
    opt.param_groups[0].update(tensors, nested={"a": (tensors["row"], 1)})
    halfstep.save(tmp_path, opt)
    held = resumed.param_groups[0]["held"]
    halfstep.load(tmp_path, resumed)
    first, second = resumed.param_groups
    for key, tensor in tensors.items():
        assert (raw(first[key]), first[key].device) == (raw(tensor), tensor.device)
    assert raw(first["nested"]["a"][0]) == raw(tensors["row"])
    assert first["held"] is held
    assert second["held"] == 0
    assert first["owner"][0] is first["params"][0]


def test_a_background_save_that_fails_unheard_fails_the_process(tmp_path):
    script = (
        "import resource, sys, torch, halfstep\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "halfstep.save(sys.argv[1], None, extra=torch.ones(1000), wait=False)\n"
        "print('trained')"
    )
    command = [sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "trained\n")
    assert "A background save failed" in done.stderr


class Opaque(torch.Tensor):
    """A quantised weight with no memory of its own."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        assert op is torch.ops.aten.detach.default
        return cls(args[0].codes, args[0].scale)


class Quantised(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None


def with_frozen(kind, seed):
    model = nn.Linear(3, 4, dtype=FP32)
    codes = (noise((3, 4), seed) * 50).to(torch.int8).t()
    model.weight = nn.Parameter(kind(codes, noise((4,), seed)), requires_grad=False)
    return model, halfstep.AdamW([model.bias], model=model)


def test_a_frozen_tensor_subclass_is_saved_and_loaded_by_its_inner_tensors(tmp_path):
    (model, opt), (other, resumed) = with_frozen(Quantised, 0), with_frozen(Quantised, 1)
    halfstep.save(tmp_path, opt, model)
    halfstep.load(tmp_path, resumed, other)
    assert raw(other.weight.codes) == raw(model.weight.codes)
    assert raw(other.weight.scale) == raw(model.weight.scale)
    program("export", tmp_path, tmp_path)
    assert {*load_file(tmp_path / "model.safetensors")} == {"bias", "weight.codes", "weight.scale"}


def test_a_subclass_that_hides_its_values_is_refused_by_its_name(tmp_path):
    model, opt = with_frozen(Opaque, 0)
    with pytest.raises(halfstep.ArgumentTypeError, match=r"'weight' is of .* subclass Opaque"):
        halfstep.save(tmp_path, opt, model)


def test_a_load_right_after_groups_were_assigned_fills_the_new_parameters():
    first, second = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    saver = halfstep.SGD([{"params": [first]}, {"params": [second]}], momentum=0.5)
    first.grad, second.grad = torch.ones(3), torch.full((3,), 2.0)
    saver.step()
    opt = halfstep.SGD([first], momentum=0.5)
    opt.param_groups = [*opt.param_groups, {**opt.param_groups[0], "params": [second]}]
    opt.load_state_dict(saver.state_dict())
    assert opt.moments(second)["momentum_buffer"].tolist() == [2.0] * 3
