"""`opt.state` and `opt.param_groups` may be replaced, as they may in torch."""

import copy
import gc
import weakref
from collections import defaultdict

import pytest
import torch
from torch import nn, optim

import halfstep
from halfstep import ArgumentError, StepError
from helpers import BF16, FP32, same_bits
from wrapping import RULES, ByHand, Matrices, assert_same, train, whole


def adam(params):
    return optim.AdamW(params, lr=1e-2)


def two_adams(params):
    return [adam(params[:2]), adam(params[2:])]


BUILDS = {
    "fused": lambda model: halfstep.AdamW(model, lr=1e-2),
    "bf16": lambda model: halfstep.AdamW(model, lr=1e-2, moments="bf16"),
    "8bit": lambda model: halfstep.AdamW(model, lr=1e-2, moments="8bit"),
    "wrap": lambda model: halfstep.wrap(adam(list(model.w))),
    "wrap of two": lambda model: halfstep.wrap(two_adams(list(model.w))),
}


def fresh_entry(p):
    zeros = {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.tensor(0.0), **zeros}


def assign_entries(opt, params):
    for p in params:
        opt.state[p] = fresh_entry(p)


def assign_values(opt, params):
    for p in params:
        opt.state[p].update(fresh_entry(p))


RESETS = {
    "new dict": lambda opt, _: setattr(opt, "state", defaultdict(dict)),
    "setstate": lambda opt, _: opt.__setstate__({"state": defaultdict(dict)}),
    "entries": assign_entries,
    "values": assign_values,
}


@pytest.mark.parametrize("kind", BUILDS)
def test_after_a_reset_the_step_is_a_first_step(kind):
    for reset in RESETS.values():
        model = Matrices()
        opt = BUILDS[kind](model)
        train(model, opt, range(2))
        reset(opt, model.w)
        hand = ByHand([opt.master(p) for p in model.w], adam)
        train(model, opt, [2], hand)
        # A step is 1e-2, and the low-precision formats round the moments that it is made of.
        slack = 1e-3 if kind in ("bf16", "8bit") else 1e-6
        for p, master in zip(model.w, hand.masters, strict=True):
            torch.testing.assert_close(opt.master(p), master.detach(), rtol=0, atol=slack)


@pytest.mark.parametrize("kind", BUILDS)
def test_a_state_that_was_put_aside_can_be_put_back(kind):
    runs = [(model := Matrices(FP32), BUILDS[kind](model)) for _ in range(2)]
    for run in runs:
        train(*run, range(2))
    model, opt = runs[0]
    kept, opt.state = opt.state, defaultdict(dict)
    assert not opt.state_dict()["state"]
    opt.state = kept
    for run in runs:
        train(*run, [2])
    assert_same(list(model.w), list(runs[1][0].w))


def test_an_entry_that_the_caller_holds_stays_the_parameters():
    model = Matrices()
    opt = halfstep.AdamW(model)
    train(model, opt, [0])
    entry = opt.state[model.w[0]]
    for count in (10, 20):
        entry["step"] = count
        train(model, opt, [1])
        assert opt.state[model.w[0]]["step"] == count + 1


def test_8_bit_moments_say_why_they_cannot_be_edited_in_place():
    model = Matrices()
    opt = BUILDS["8bit"](model)
    train(model, opt, [0])
    with pytest.raises(ArgumentError, match=r"opt\.moments\(p\)"):
        opt.state[model.w[0]]["exp_avg"].zero_()


class KeepsBf16(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p -= self.state[p].setdefault("sum", torch.zeros_like(p, dtype=BF16)).add_(p.grad / 3)


def test_a_wrapped_optimizers_own_16_bit_state_stays_so(tmp_path):
    model, hand = Matrices(), ByHand(Matrices().w, KeepsBf16)
    opt = halfstep.wrap(KeepsBf16(model.w), model=model)
    train(model, opt, range(2), hand)
    halfstep.save(tmp_path, opt)
    opt = halfstep.wrap(KeepsBf16(model.w), model=model)
    halfstep.load(tmp_path, opt)
    train(model, opt, [2], hand)
    hand.check(opt, model.w)


@pytest.mark.parametrize("how", ["entries", "data", "all but the count"])
@pytest.mark.parametrize("kind", ["fused", "8bit"])
def test_state_that_is_moved_away_is_freed_at_once_and_used_when_back(kind, how):
    runs = [(model := Matrices(), BUILDS[kind](model)) for _ in range(2)]
    for run in runs:
        train(*run, range(2))
    opt = runs[0][1]
    first_count = opt.state[runs[0][0].w[0]]["step"].data_ptr()
    for entry in opt.state.values():
        for key in list(entry):
            if how == "data":
                entry[key].data = entry[key].clone()
            elif how == "entries" or key != "step":
                entry[key] = entry[key].clone()
    # `opt.memory()` would first copy the state back.
    held = opt._engine.native.memory()
    assert (held.moments, held.masters) == (0, 0)
    assert opt.state[runs[0][0].w[0]]["step"].data_ptr() != first_count
    for run in runs:
        train(*run, range(2, 4))
    assert_same(whole(*runs[0]), whole(*runs[1]))


def test_state_stays_where_it_is_when_garbage_that_saw_its_storage_is_collected():
    model = Matrices()
    opt = halfstep.AdamW(model)
    train(model, opt, [0])
    moment = opt.state[model.w[0]]["exp_avg"]
    garbage = [view.untyped_storage() for entry in opt.state.values() for view in entry.values()]
    garbage.append(garbage)
    del garbage
    gc.collect()
    assert opt._engine.native.memory().moments > 0
    train(model, opt, [1])
    assert opt.state[model.w[0]]["exp_avg"] is moment
    del moment
    for entry in opt.state.values():
        entry.update({key: view.clone() for key, view in entry.items()})
    assert opt._engine.native.memory().moments == 0


def test_watching_the_state_keeps_no_optimizer_alive():
    model = Matrices()
    opt = halfstep.AdamW(model)
    train(model, opt, [0])
    gc.disable()
    try:
        link = weakref.ref(opt._engine)
        del opt
        assert link() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("how", ["assign", "append"])
@pytest.mark.parametrize("build", [adam, two_adams])
def test_a_wrapper_takes_new_groups_and_then_their_state(build, how):
    def start():
        model = Matrices()
        return model, halfstep.wrap(build(list(model.w)[:4]))

    model, opt = start()
    opt.add_param_group({"params": [model.w[4]], "lr": 0.1})
    train(model, opt, range(2))
    again, resumed = start()
    group = {**resumed.param_groups[-1], "params": [again.w[4]]}
    if how == "assign":
        resumed.param_groups = [*map(dict, resumed.param_groups), group]
    else:
        resumed.param_groups.append(group)
    again.load_state_dict(model.state_dict())
    resumed.load_state_dict(opt.state_dict())
    for run in ((model, opt), (again, resumed)):
        train(*run, [2])
    assert_same(list(again.w), list(model.w))


def test_groups_of_several_wrapped_optimizers_cannot_be_interleaved():
    opt = halfstep.wrap(RULES["two"](list(Matrices().w)))
    before = list(opt.param_groups)
    with pytest.raises(ArgumentError, match="in the optimizers' order"):
        opt.param_groups = before[::-1]
    assert all(a is b for a, b in zip(opt.param_groups, before, strict=True))


@pytest.mark.parametrize("named", [False, True])
def test_the_constructor_compares_no_group_with_every_other(named, monkeypatch):
    compared = []
    monkeypatch.setattr("halfstep.optim.groups._alike", lambda *pair: compared.append(pair))
    params = [nn.Parameter(torch.ones(1)) for _ in range(50)]
    opt = halfstep.SGD([{"params": [(f"p{i}", p) if named else p]} for i, p in enumerate(params)])
    assert (len(opt.param_groups), compared) == (50, [])


class Packed(torch.Tensor):
    """Keeps its values in another tensor, as a quantised weight does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        made.payload = values
        return made

    def __repr__(self):
        return "Packed"

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        result = op(*(a.payload if isinstance(a, cls) else a for a in args), **(kwargs or {}))
        return cls(result) if op is torch.ops.aten.detach.default else result


def packed_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model[1].weight = nn.Parameter(Packed(model[1].weight.detach()), requires_grad=False)
    return model


def descend(model, opt):
    model(torch.ones(3)).square().sum().backward()
    opt.step()
    opt.zero_grad()


SGDS = [
    lambda model: halfstep.SGD(model.named_parameters(), lr=0.1, momentum=0.9),
    lambda model: halfstep.wrap(optim.SGD(model.named_parameters(), lr=0.1, momentum=0.9)),
]


@pytest.mark.parametrize("build", SGDS)
def test_a_frozen_tensor_subclass_is_no_obstacle_and_torchs_state_loads(build):
    model, reference = packed_model(), packed_model()
    opt = build(model)
    plain = optim.SGD(reference.named_parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        descend(model, opt)
        descend(reference, plain)
        opt.load_state_dict(copy.deepcopy(plain.state_dict()))
    torch.testing.assert_close(model(torch.ones(3)), reference(torch.ones(3)))


@pytest.mark.parametrize("build", SGDS)
def test_a_trained_tensor_subclass_is_refused_by_its_class(build):
    model = packed_model()
    opt, before = build(model), model[0].weight.detach().clone()
    model.requires_grad_(True)
    with pytest.raises(StepError, match=r"'1\.weight' is a Packed"):
        descend(model, opt)
    assert same_bits(model[0].weight, before)
    with pytest.raises(ArgumentError, match=r"'1\.weight' is a Packed"):
        build(model)
