"""wrap steps any torch optimizer as a loop with float32 masters would."""

import copy
import gc
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import halfstep
from halfstep import ArgumentError, ArgumentTypeError, StepError
from helpers import BF16, FP16, FP32, INF, NAN, close_to, make_param, same_bits
from wrapping import RULES, ByHand, Matrices, assert_same, train, whole


def run(build, dtype=BF16, device="cpu", model=None, **options):
    model = model or Matrices(dtype).to(device)
    shared = {"max_grad_norm": 1.0} | {k: options[k] for k in options.keys() & {"clip_per_group"}}
    hand = ByHand(model.w, build, **shared)
    scale = halfstep.DynamicLossScale(init_scale=256) if dtype == FP16 else None
    opt = halfstep.wrap(build(list(model.w)), model=model, loss_scale=scale, **shared | options)
    return model, opt, hand


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_it_equals_a_loop_with_masters_kept_by_hand(rule, dtype, device):
    model, opt, hand = run(RULES[rule], dtype, device)
    train(model, opt, range(4), hand)
    assert opt.report.clip_coef < 1
    hand.check(opt, model.w)


def test_groups_are_clipped_apart_and_the_multiplier_comes_before_the_norm():
    model, opt, hand = run(RULES["two"], FP16, clip_per_group=True)
    for seed in range(3):
        gradients = model.gradients(seed)
        gradients[seed] = None
        opt.backward(model(gradients))
        opt.step(grad_multiplier=0.25)
        opt.zero_grad()
        assert opt.report.grad_norm == close_to(
            hand.step([g if g is None else g / 4 for g in gradients])
        )
    hand.check(opt, model.w)


def test_transposed_and_scalar_and_empty_parameters():
    model = Matrices(shapes=[(7, 9), (), (0, 3)])
    model.w[0] = nn.Parameter(model.w[0].detach().t())
    model, opt, hand = run(RULES["rmsprop"], model=model)
    train(model, opt, range(3), hand)
    hand.check(opt, model.w)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64], ids=str)
def test_wide_parameters_are_their_own_masters(dtype):
    params = [nn.Parameter(torch.linspace(1, 2, 5).to(dtype)) for _ in range(2)]
    optimizers = [halfstep.wrap(optim.RMSprop(params[:1])), optim.RMSprop(params[1:])]
    for p, opt in zip(params, optimizers, strict=True):
        p.grad = (p.detach() * (1 + 2j if dtype.is_complex else 3)).clone()
        opt.step()
    assert_same(*params)


def test_no_inner_step_at_construction_or_on_a_skip_and_all_skip_together():
    model, calls = Matrices(FP16), []
    inners = RULES["two"](list(model.w))
    for inner in inners:
        inner.register_step_pre_hook(lambda inner, *_: calls.append(inner))
    before = copy.deepcopy(model.state_dict())
    opt = halfstep.wrap(inners, model=model, loss_scale=halfstep.DynamicLossScale(init_scale=64))
    assert (calls, len(opt.state), opt.report) == ([], 0, None)
    for bad, value in ((0, NAN), (4, INF)):
        gradients = model.gradients(0)
        gradients[bad][0, 0] = value
        opt.backward(model(gradients))
        opt.step()
        opt.zero_grad()
        assert [found.name for found in opt.report.non_finite] == [f"w.{bad}"]
    opt.step()  # With no gradients.
    assert (calls, len(opt.state), opt.loss_scale) == ([], 0, 16)
    assert_same(model.state_dict(), before)
    train(model, opt, [0])
    assert calls == inners


@pytest.mark.parametrize("on_inner", [False, True])
def test_a_scheduler_works_on_either_also_after_a_skip_and_a_load(on_inner):
    model, opt, hand = run(RULES["rmsprop"])
    schedulers = [
        optim.lr_scheduler.OneCycleLR(target, 0.1, total_steps=8)
        for target in (opt.optimizers[0] if on_inner else opt, hand.optimizers[0])
    ]
    model.w[0].grad = torch.full_like(model.w[0], NAN)
    opt.step()
    opt.zero_grad()
    hand.optimizers[0].step()
    for seed in range(4):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for scheduler in schedulers:
                scheduler.step()
        train(model, opt, [seed], hand)
        opt.load_state_dict(opt.state_dict())
    assert opt.get_lr() == hand.groups[0]["lr"]
    hand.check(opt, model.w)


def test_groups_and_state_are_the_inner_ones():
    model, opt, hand = run(RULES["two"])
    muon, adamw = opt.optimizers
    train(model, opt, [0], hand)
    assert opt.state[model.w[0]] is muon.state[model.w[0]]
    assert opt.state[model.w[3]]["exp_avg"] is adamw.state[model.w[3]]["exp_avg"]
    assert list(opt.state) == list(model.w)
    assert opt.memory()["moments"] == sum(
        t.nbytes for m in hand.masters for t in hand.state(m).values()
    )
    opt.set_lr(0.5)
    with pytest.raises(ArgumentError, match="lr"):
        opt.set_lr(-1)
    for group in hand.groups:
        group["lr"] = 0.5
    opt.state = {}
    for inner in hand.optimizers:
        inner.state.clear()
    train(model, opt, [1], hand)
    hand.check(opt, model.w)


def test_the_inner_optimizers_own_load_keeps_every_bit_and_live_groups():
    model, opt, hand = run(RULES["rmsprop"])
    (inner,) = opt.optimizers
    train(model, opt, [0], hand)
    inner.load_state_dict(copy.deepcopy(inner.state_dict()))
    assert opt.param_groups[0] is inner.param_groups[0]
    train(model, opt, [1], hand)
    hand.check(opt, model.w)


def test_hooks_run_on_the_wrapper_and_the_inner_ones_see_what_is_stepped():
    model = Matrices(FP16)
    inner = optim.SGD(model.named_parameters(), lr=0.1)
    opt, seen = halfstep.wrap(inner, loss_scale=8), []
    gradients = model.gradients(0)
    gradients[0] = None

    def look(inner, *_):
        (group,) = inner.param_groups
        seen.append(
            {n: p.grad.clone() for n, p in zip(group["param_names"], group["params"], strict=True)}
        )

    inner.register_step_pre_hook(look)
    opt.register_step_pre_hook(lambda *_: seen.append("before"))
    opt.register_step_post_hook(lambda *_: seen.append("after"))
    loss = opt.step(lambda: opt.backward(model(gradients)) or 5)
    assert loss == 5
    assert_same(seen, ["before", {f"w.{i}": gradients[i] for i in range(1, 5)}, "after"])
    assert inner.param_groups[0]["param_names"] == [f"w.{i}" for i in range(5)]


def test_edited_weights_are_kept(half):
    model, opt, hand = run(RULES["rmsprop"], half)
    train(model, opt, [0, 1], hand)
    edits = [
        lambda w: w[0].data.zero_(),
        lambda w: w[1].data[::2].fill_(-37),
        lambda w: setattr(w[2], "data", torch.full_like(w[2], 9)),
    ]
    for seed, edit in enumerate(edits):
        edit(model.w)
        edit(hand.masters)
        train(model, opt, [seed], hand)
    hand.check(opt, model.w)


def test_groups_are_added_to_the_wrapper_or_to_an_inner_one():
    model, opt, hand = run(RULES["two"])
    train(model, opt, [0], hand)
    for position, target in ((1, opt), (0, opt.optimizers[0])):
        model.w.append(make_param((4, 3), BF16, "cpu", position))
        hand.masters.append(nn.Parameter(model.w[-1].detach().float()))
        target.add_param_group({"params": [model.w[-1]], "lr": 0.3})
        hand.optimizers[position].add_param_group({"params": [hand.masters[-1]], "lr": 0.3})
        train(model, opt, [1], hand)
    for bad in (model.w[0], nn.Parameter(torch.empty(3, device="meta"))):
        with pytest.raises(ValueError, match=r"more than one|meta"):
            opt.add_param_group({"params": [bad]})
    train(model, opt, [2], hand)
    hand.check(opt, model.w)


class Careless(optim.Optimizer):
    """Has a table by tensor, keeps the last gradient with no copy, and assigns to `data`."""

    def __init__(self, params, assigns):
        super().__init__(params, {"lr": 0.1})
        self.assigns = assigns
        self.counts = {}

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            change = (p.grad + self.state[p].get("last", 0)) * getattr(p, "factor", 1)
            self.state[p]["last"] = p.grad
            if self.assigns:
                p.data = p.data - change
            else:
                self.counts[p] = self.counts.get(p, 0) + 1
                p.data -= change / self.counts[p]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("assigns", [False, True])
def test_the_habits_of_other_optimizers(assigns, dtype):
    model, opt, hand = run(lambda params: Careless(params, assigns), dtype)
    model.w[1].factor = hand.masters[1].factor = 3
    train(model, opt, range(3), hand)
    hand.check(opt, model.w)


class KeepsParameters(optim.Optimizer):
    """Steps its own list of them, and looks them up in tables of every kind."""

    def __init__(self, params):
        params = list(params)
        super().__init__(params, {})
        self.module = nn.ParameterList(params)
        self.pairs = [(f"p{i}", p) for i, p in enumerate(params)]
        self.no_decay = {params[0]}
        self.tables = SimpleNamespace(lrs={id(p): 0.1 * (i + 1) for i, p in enumerate(params)})

    @torch.no_grad()
    def step(self, closure=None):
        for (_, p), same in zip(self.pairs, self.module.parameters(), strict=True):
            if p.grad is not None:
                same.mul_(1 if p in self.no_decay else 0.9)
                p -= self.tables.lrs[id(p)] * p.grad


def test_parameters_that_an_optimizer_keeps_in_attributes_are_stand_ins_too():
    model, opt, hand = run(KeepsParameters, FP16)
    get_optimizer_state_dict(model, opt)  # Its pretended step finds them too.
    train(model, opt, range(2), hand)
    gradients = [*model.gradients(2)[:4], None]
    opt.backward(model(gradients))
    opt.step()
    hand.step(gradients)
    hand.check(opt, model.w)
    (inner,) = opt.optimizers
    assert all(a is b is c for a, (_, b), c in zip(model.w, inner.pairs, inner.module, strict=True))


def test_an_inner_error_reaches_the_caller_and_the_run_goes_on():
    model, opt, hand = run(RULES["rmsprop"])
    train(model, opt, [0], hand)
    hook = opt.optimizers[0].register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(model, opt, [1])
    hook.remove()
    opt.zero_grad()
    train(model, opt, [2], hand)
    hand.check(opt, model.w)


def test_the_inner_one_cannot_step_alone_until_the_wrapper_is_gone():
    model, opt, _ = run(RULES["sgd"])
    (inner,), before = opt.optimizers, whole(model, opt)
    model(model.gradients(0)).backward()
    with pytest.raises(StepError, match=r"what halfstep.wrap returned"):
        inner.step()
    assert_same(whole(model, opt), before)
    del opt
    gc.collect()
    inner.step()
    assert not same_bits(model.w[0], before[0]["w.0"])


def test_what_cannot_be_wrapped_is_refused():
    params = list(Matrices().w)
    nested = optim.SGD(params)
    nested.base = optim.Adam(params)
    for given, kind, text in [
        (Matrices(), ArgumentTypeError, "needs a torch optimizer"),
        ([], ArgumentTypeError, "needs a torch optimizer"),
        (halfstep.AdamW(params), ArgumentError, "has all that wrap adds"),
        (optim.LBFGS(params), ArgumentError, "evaluates the model"),
        ([optim.SGD(params), optim.Adam(params[:1])], ArgumentError, "more than one"),
        (nested, ArgumentError, "another optimizer, its `base`"),
    ]:
        with pytest.raises(kind, match=text):
            halfstep.wrap(given)
    with pytest.raises(ArgumentError, match="offload"):
        halfstep.wrap(optim.SGD(params), offload=True)


@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Rprop"]
)
def test_torchs_other_optimizers(name):
    for options in ({"foreach": True}, {"fused": True})[: 2 if name in ("Adam", "AdamW") else 1]:
        model, opt, hand = run(lambda ps, o=options: getattr(optim, name)(ps, **o))
        train(model, opt, range(2), hand)
        hand.check(opt, model.w)
        assert opt.optimizers[0].param_groups[0]["params"][0] is model.w[0]


def test_no_float32_gradient_is_held_between_steps(device):
    class Peeking(torch.optim.SGD):
        def step(self):
            grads = [p.grad for p in self.param_groups[0]["params"]]
            seen.extend(weakref.ref(grad.untyped_storage()) for grad in grads)
            super().step()

    seen, p = [], make_param((300, 300), BF16, device)
    opt = halfstep.wrap(Peeking([p], momentum=0.9))
    for value in (1, INF):
        p.grad = torch.full_like(p, value)
        opt.step()
        assert opt.memory()["buffers"] < p.numel()
    assert [storage() for storage in seen] == [None]
