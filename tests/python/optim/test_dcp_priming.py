"""torch.distributed.checkpoint loads all state, and asking for it does not change a run."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.checkpoint import state_dict as dicts

import halfstep
from helpers import BF16
from wrapping import RULES, Matrices, assert_same, train, whole

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Drifting(optim.Optimizer):
    """Its step changes weights, groups and attributes, whatever the learning rate and gradient."""

    def __init__(self, params):
        super().__init__(params, {"count": 0})
        self.calls = []

    @torch.no_grad()
    def step(self, closure=None):
        self.calls.append(torch.rand(()))
        (group,) = self.param_groups
        group["count"] += 1
        group.setdefault("total", torch.zeros(())).add_(1)
        for p in group["params"]:
            self.state[p]["last"] = self.state[p].get("last", 1) + p.grad
            p -= self.state[p]["last"] * group["count"] * group["total"] * len(self.calls)


BUILDS = {
    "fused": lambda model: halfstep.AdamW(model),
    "8bit": lambda model: halfstep.AdamW(model, moments="8bit"),
    "rprop": lambda model: halfstep.wrap(optim.Rprop(model.w)),
    "two": lambda model: halfstep.wrap(RULES["two"](list(model.w))),
}


def start(kind, dtype=BF16):
    model = Matrices(dtype)
    return model, BUILDS[kind](model)


@pytest.mark.parametrize("rule", [optim.Adam, optim.Rprop, Drifting])
def test_asking_a_wrapper_for_its_state_leaves_no_trace(rule):
    runs = [(model := Matrices(torch.float32), halfstep.wrap(rule(model.w))) for _ in range(2)]
    random = torch.get_rng_state()
    assert len(dicts.get_optimizer_state_dict(*runs[0])["state"]) == len(runs[0][0].w)
    assert torch.equal(torch.get_rng_state(), random)
    for run in runs:
        train(*run, range(2))
    assert_same(list(runs[0][0].w), list(runs[1][0].w))


@pytest.mark.parametrize("kind", BUILDS)
def test_a_resume_is_exact_with_a_gradient_left_over_and_from_before_any_step(kind, tmp_path):
    for steps in (0, 2):
        source, target, unbroken = start(kind), start(kind), start(kind)
        train(*source, range(steps))
        dcp.save(dicts.get_optimizer_state_dict(*source), checkpoint_id=tmp_path / f"{steps}")
        target[0].load_state_dict(source[0].state_dict())
        target[0](target[0].gradients(9)).backward()
        room = dicts.get_optimizer_state_dict(*target)
        dcp.load(room, checkpoint_id=tmp_path / f"{steps}")
        dicts.set_optimizer_state_dict(*target, room)
        target[1].zero_grad()
        train(*target, range(steps, 4))
        train(*unbroken, range(4))
        assert_same(whole(*target), whole(*unbroken))


@pytest.mark.parametrize("kind", ["fused", "rprop"])
def test_a_new_optimizer_that_is_handed_to_dcp_itself_gets_its_state(kind, tmp_path):
    source, target = start(kind), start(kind)
    train(*source, range(2))
    dcp.save(dict(zip("mo", source, strict=True)), checkpoint_id=tmp_path)
    dcp.load(dict(zip("mo", target, strict=True)), checkpoint_id=tmp_path)
    for run in (source, target):
        train(*run, [2])
    assert_same(whole(*target), whole(*source))


def test_a_flattened_dict_is_refused_where_a_gradient_would_make_dcp_drop_it():
    source, target = start("fused"), start("fused")
    train(*source, [0])
    options = dicts.StateDictOptions(flatten_optimizer_state_dict=True)
    saved = dicts.get_optimizer_state_dict(*source, options=options)
    target[0](target[0].gradients(9)).backward()
    with pytest.raises(halfstep.ArgumentError, match=r"zero_grad\(\)"):
        dicts.set_optimizer_state_dict(*target, saved, options=options)


def partly_stepped(kind):
    model, opt = start(kind)
    opt.backward(model.w[0].sum())
    opt.step()
    opt.zero_grad()
    return model, opt


def test_an_optimizer_with_state_for_some_parameters_gets_that_of_all(tmp_path):
    source, target = start("fused"), partly_stepped("fused")
    train(*source, range(2))
    options = dicts.StateDictOptions(flatten_optimizer_state_dict=True)
    flattened = dicts.get_optimizer_state_dict(*source, options=options)
    with pytest.raises(halfstep.ArgumentError, match="only some of its parameters"):
        dicts.set_optimizer_state_dict(*target, flattened, options=options)
    dcp.save(dict(zip("mo", source, strict=True)), checkpoint_id=tmp_path)
    dcp.load(dict(zip("mo", target, strict=True)), checkpoint_id=tmp_path)
    assert_same(whole(*target), whole(*source))


def test_a_wrapper_with_state_for_some_parameters_refuses_to_load_only_those(tmp_path):
    source, target = start("rprop"), partly_stepped("rprop")
    train(*source, range(2))
    saved = dicts.get_optimizer_state_dict(*source)
    dcp.save({"o": saved}, checkpoint_id=tmp_path)
    with pytest.raises(halfstep.ArgumentError, match="only some of its parameters"):
        dcp.load({"o": target[1]}, checkpoint_id=tmp_path)
    room = dicts.get_optimizer_state_dict(*target)
    dcp.load({"o": room}, checkpoint_id=tmp_path)
    with pytest.raises(halfstep.ArgumentError, match="only some of its parameters"):
        dicts.set_optimizer_state_dict(*target, room)
    dicts.set_optimizer_state_dict(*target, saved)
    assert len(target[1].state) == len(target[0].w)
