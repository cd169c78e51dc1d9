"""Every pair of options either trains as the equations say, or is refused at construction."""

import contextlib
import json
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn

import halfstep
from halfstep.optim.keywords import Keywords
from helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    assert_within,
    close_to,
    differences,
    exact_norm,
    make_param,
    norm_tolerance,
    through_a_file,
    wide,
)
from low_precision import GAP
from option_pairs import GUARD, ON_TWO_RANKS, OPTIONS, all_pairs, cases, pairs_in, refusals
from ranks import device_type, on_ranks
from rules import MOMENTS, RULES, UPDATES, ours, torchs

SHAPES = ((4200,), (5, 7), (45,))  # The first spans two shards, and is a group of its own.
# Not a round multiplier, or Lion would take the sign of sums that cancel but for their rounding.
UNIT, MULTIPLIER = 2.0**-12, 250.3
LR = 0.125  # Far over the last place of a bfloat16 weight, for the cases with no master.
BEFORE, AFTER = ("clean", "clean", "overflow"), ("spike", "clean", "overflow", "overflow")


class Weights(nn.Module):
    def __init__(self, dtypes, seed):
        super().__init__()
        self.w = nn.ParameterList(
            make_param(shape, dtypes[i % len(dtypes)], device_type(), seed + i)
            for i, shape in enumerate(SHAPES)
        )

    def forward(self, gradients):
        return sum((p.double() * g).sum() for p, g in zip(self.w, gradients, strict=True))


class Run:
    """Each step is held to the float64 equations, from the state that the last was seen to leave.

    So the noise of a low-precision format does not add up, and the bounds stay those of one step.
    """

    def __init__(self, case, ranks, folder):
        self.case, self.ranks, self.folder = case, ranks, folder
        self.rank = dist.get_rank() if ranks > 1 else 0
        self.rule = case["rule"].removeprefix("wrapped ")
        self.is_wrapped = self.rule != case["rule"]
        self.averages = ranks > 1 and bool(case["zero"] or case["parallel"] in ("data", "ddp"))
        self.generator = torch.Generator().manual_seed(0)
        self.limit = case["max_grad_norm"] and 0.4 * self.norm(self.draw("clean")[1])
        choice = case["loss_scale"]
        self.is_dynamic = choice in ("dynamic", "own") or (
            choice == "auto" and FP16 in case["dtypes"]
        )
        self.scale = {"own": 64.0, 8.0: 8.0}.get(choice, 65536.0 if self.is_dynamic else 1.0)
        self.clean_steps = self.updates = 0
        self.norms, self.ema = [], {}

    def is_in_doubt(self):
        """Whether a step would have to guess which ranks decide together."""
        decides = self.limit or self.scale != 1 or self.case["skip_spikes"]
        return self.ranks > 1 and self.case["parallel"] is None and not self.averages and decides

    def build(self, seed):
        case = self.case
        self.weights = self.model = Weights(case["dtypes"], seed)
        self.params = list(self.weights.w)
        if case["parallel"] == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.weights)
        keywords = {name: case[name] for name in case.keys() - {"rule", "dtypes", "resume"}}
        keywords |= {
            "max_grad_norm": self.limit,
            "model": case["model"] and self.model,
            "log_path": case["log_path"] and self.folder / "run.jsonl",
            "parallel": {
                "world": halfstep.Parallel(),
                "data": halfstep.Parallel(data=dist.group.WORLD),
                "ddp": None,
            }.get(case["parallel"], case["parallel"]),
        }
        if case["loss_scale"] == "own":
            keywords["loss_scale"] = halfstep.DynamicLossScale(init_scale=64, growth_interval=2)
        groups = [{"params": self.params[:1]}, {"params": self.params[1:], "lr": LR / 2}]
        if self.is_wrapped:
            inner = torchs(self.rule, groups, lr=LR)
            self.opt = halfstep.wrap(inner, **keywords)
        else:
            inner = self.opt = ours(self.rule, groups, lr=LR, **keywords)
        self.update = UPDATES[type(inner).__name__.lower()]

    def draw(self, kind):
        """This rank's two micro-batches, and their sum's mean over the ranks. None of it rounds."""
        unit = UNIT * (16 if kind == "spike" else 1)
        # A sum in 16 bits would lose most of so small a second batch.
        units = (unit, unit / 256 if self.case["accumulate_in_fp32"] else unit)
        ranks = self.ranks if self.averages else 1
        drawn = [
            [
                u * torch.randint(-31, 32, (ranks, *s), generator=self.generator).double()
                for s in SHAPES
            ]
            for u in units
        ]
        if kind == "overflow":
            drawn[0][0][-1, -1] = INF
        own = [[g[self.rank % ranks] for g in batch] for batch in drawn]
        return own, [MULTIPLIER * (a + b).mean(0) for a, b in zip(*drawn, strict=True)]

    def norm(self, gradients):
        return exact_norm(gradients, self.case["norm_type"])

    def observe(self):
        """Flat copies of the masters, and of this rank's part of the moments."""
        self.opt.wait()
        seen = {}
        for i, p in enumerate(self.params):
            seen[i, "weight"], seen[i, "master"] = p, self.opt.master(p)
            state = self.opt.state.get(p, {}) if self.is_wrapped else self.opt.moments(p)
            seen |= {(i, key): state[key] for key in MOMENTS if key in state}
        return {key: value.detach().flatten().clone() for key, value in seen.items()}

    def step(self, kind):
        batches, gradients = self.draw(kind)
        for batch in batches:
            self.opt.backward(self.model(batch))
        gives_up = self.case["max_skipped_steps"] == 2 and not self.is_dynamic
        gives_up &= kind == "overflow" and self.norms[-1] is None
        with pytest.raises(halfstep.NonFiniteError) if gives_up else contextlib.nullcontext():
            self.opt.step(grad_multiplier=MULTIPLIER)
        self.opt.zero_grad()

        report, before, self.seen = self.opt.report, self.seen, self.observe()
        is_spike = kind == "spike" and self.case["skip_spikes"] == GUARD
        reason = "non_finite" if kind == "overflow" else "spike" if is_spike else None
        self.norms.append(None if kind == "overflow" else self.norm(gradients))
        assert (report.step, report.reason) == (len(self.norms), reason)
        assert report.loss_scale == self.scale
        assert not report.mismatches
        if kind != "overflow":
            assert report.grad_norm == self.close_to(self.norms[-1])
        if reason is None:
            self.updates += 1
            self.check_update(before, gradients)
        else:
            assert differences(self.seen, before) == []
        self.follow_scale(reason)
        if self.case["ema"]:
            self.check_average(before, moves=reason is None)

    def check_average(self, before, moves):
        for i, found in enumerate(self.opt.master_state_dict(ema=True).values()):
            exact = self.ema.setdefault(i, wide(before[i, "master"]))
            exact += moves * (wide(self.seen[i, "master"]) - exact) / 2
            assert_within(
                found.flatten(), exact, 4 * torch.finfo(found.dtype).eps * exact.abs().max()
            )

    def close_to(self, norm):
        return close_to(norm, norm_tolerance(self.case["norm_type"]))

    def follow_scale(self, reason):
        if reason == "non_finite" and self.is_dynamic:
            self.scale, self.clean_steps = self.scale / 2, 0
        elif reason is None and self.case["loss_scale"] == "own":
            self.clean_steps += 1
            self.scale *= 2 if self.clean_steps % 2 == 0 else 1
        assert self.opt.loss_scale == self.scale

    def check_update(self, before, gradients):
        kind, given = RULES[self.rule]
        usual = {"betas": (0.9, 0.99), "weight_decay": 0, "momentum": 0, "dampening": 0}
        usual |= {"amsgrad": False, "nesterov": False, "decoupled_weight_decay": kind == "AdamW"}
        for i, p in enumerate(self.params):
            group = gradients[1:] if i else gradients[:1]
            norm = self.norm(group if self.case["clip_per_group"] else gradients)
            clip = min(1, (self.limit or INF) / (norm + 1e-6))
            g = gradients[i].flatten() * (-clip if given.get("maximize") else clip)

            master, weight = self.seen[i, "master"], self.seen[i, "weight"]
            assert_within(
                weight, master, wide(master).abs() * torch.finfo(p.dtype).eps / 2 + 2.0**-25
            )
            own = (
                self.opt.owners(p).get(self.rank)
                if self.ranks > 1 and self.case["zero"]
                else range(p.numel())
            )
            if not own:
                continue
            own = slice(own.start, own.stop)
            state = {key: wide(before[i, key]) for key in MOMENTS if (i, key) in before}
            state["step"] = self.updates - 1
            settings = usual | given | {"lr": LR / 2 if i else LR}
            old = wide(before[i, "master"][own])
            free = self.update(old, wide(g[own]), dict(state), settings | {"weight_decay": 0})
            exact = self.update(old, wide(g[own]), state, settings)
            if self.case["cautious_decay"]:
                exact = torch.where((old - free) * old >= 0, exact, free)

            # A few roundings, and the clip's own error where the norm takes powers.
            error = 16 * torch.finfo(torch.promote_types(p.dtype, FP32)).eps
            error += norm_tolerance(self.case["norm_type"])
            bound = error * exact.abs().max()
            if p.dtype == BF16 and not self.case["master_weights"]:
                bound = bound + exact.abs() * torch.finfo(BF16).eps
            assert_within(master[own], exact, bound)
            del state["step"]
            assert {key for key in MOMENTS if (i, key) in self.seen} == state.keys()
            for key, moment in state.items():
                bound = error * moment.abs().max() + GAP[self.case["moments"]] * moment.abs()
                if self.case["moments"] == "8bit":  # The range of the codes ends there.
                    bound = bound + 2.0**-15 * moment.abs().max()
                assert_within(self.seen[i, key], moment, bound)

    def resume(self):
        if self.case["resume"] == "save":
            halfstep.save(self.folder / "saved", self.opt, self.case["model"] and self.model)
            self.build(seed=10)
            halfstep.load(self.folder / "saved", self.opt, self.case["model"] and self.model)
        else:
            weights, state = through_a_file((self.weights.state_dict(), self.opt.state_dict()))
            self.build(seed=10)
            self.weights.load_state_dict(weights)
            self.opt.load_state_dict(state)
        assert differences(self.observe(), self.seen) == []

    def check_log(self):
        self.opt.flush_log()
        lines = [*map(json.loads, (self.folder / "run.jsonl").read_text().splitlines())]
        steps = [line for line in lines if line["type"] == "step"]
        assert [line["step"] for line in steps] == [*range(1, len(self.norms) + 1)]
        for line, norm in zip(steps, self.norms, strict=True):
            assert line["skipped"] if norm is None else line["grad_norm"] == self.close_to(norm)
        with_tensors = [line["step"] for line in lines if line["type"] == "tensors"]
        every = self.case["log_tensors_every"]
        firsts = [1, len(BEFORE) + 1]  # Of each optimizer.
        assert with_tensors == {0: [], 1: [line["step"] for line in steps], 100: firsts}[every]

    def train(self):
        self.build(seed=0)
        self.seen = self.observe()
        for kind in BEFORE:
            self.step(kind)
        self.resume()
        for kind in AFTER:
            self.step(kind)
        if self.case["log_path"] and self.rank == 0:
            self.check_log()


def sweep(found, options, ranks, folder):
    for number, case in found:
        if device_type() == "cuda" and case["max_skipped_steps"] == 2 and not case["zero"]:
            case["max_skipped_steps"] = 100  # The error would come two steps late.
        (folder / str(number)).mkdir(exist_ok=True)
        run = Run(case, ranks, folder / str(number))
        try:
            if patterns := refusals(case, ranks):
                with pytest.raises(halfstep.Error, match="|".join(patterns)):
                    run.build(seed=0)
            elif run.is_in_doubt():
                run.build(seed=0)
                with pytest.raises(
                    halfstep.StepError, match="neither DDP over all of them nor sharding"
                ):
                    run.step("clean")
                said = case | {"parallel": "world" if case["check_replicas_every"] else False}
                (run.folder / "said").mkdir(exist_ok=True)
                Run(said, ranks, run.folder / "said").train()
            else:
                run.train()
        except (Exception, pytest.fail.Exception) as error:
            unusual = {name: value for name, value in case.items() if value != options[name][0]}
            raise AssertionError(f"Case {number}: {unusual}") from error


def test_the_sweep_has_every_keyword():
    assert Keywords.__annotations__.keys() == OPTIONS.keys() - {"rule", "dtypes", "resume"}


def covering(options, ranks):
    found = cases(options, ranks)
    assert set().union(*map(pairs_in, found)) >= set(all_pairs(options, ranks))
    return list(enumerate(found))


def test_every_pair_on_one_rank(tmp_path):
    sweep(covering(OPTIONS, 1), OPTIONS, 1, tmp_path)


@pytest.mark.parametrize("part", [0, 1])
@on_ranks(2)
def test_every_pair_with_a_parallel_option_on_two_ranks(part, tmp_path):
    logging.getLogger("halfstep").setLevel(logging.ERROR)
    sweep(covering(ON_TWO_RANKS, 2)[part::2], ON_TWO_RANKS, 2, tmp_path)
