"""Seeded mixes of all that can happen to a run, against the float64 model.

The ranks form jobs of one, two or three. All draw the same actions, and each job's gradients have
the same exact mean, so one model serves every rank whatever the size of its job.
"""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import halfstep
from helpers import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    INF,
    NAN,
    Reference,
    assert_within,
    close_to,
    make_param,
    rounded,
    same_bits,
    through_a_file,
    wide,
)
from ranks import device_type, my_group, on_ranks, rank

# The parameters of each group. The long ones span the shards of several ranks.
GROUPS = (
    (((9000,), BF16), ((3, 5), FP16), ((), FP32)),
    (((70, 61), FP16),),
    tuple(((7,), dtype) for dtype in DTYPES),
    (((4100,), FP32), ((2, 3), BF16)),
)
JOBS = {1: ([0], [1], [2]), 2: ([0, 1], [2]), 3: ([0, 1, 2],)}
MAX_NORM = 10.0  # About half of the steps are clipped.
SCALE = {"init_scale": 64.0, "growth_interval": 2, "min_scale": 1.0, "max_scale": 1024.0}

DECK = {
    "step": 14,
    "step_with_missing_gradients": 8,
    "overflow": 6,
    "edit_weights": 4,
    "refresh_masters": 1,
    "change_lr": 2,
    "add_group": 4,
    "save": 4,
    "load": 3,
    "change_zero": 6,
}


def weights_of(group, seed):
    return [
        make_param(shape, dtype, device_type(), seed + i) for i, (shape, dtype) in enumerate(group)
    ]


class Model:
    """What the run should be. It has weights of its own, and outlives the optimizers."""

    def __init__(self):
        self.groups = []
        self.reference = Reference(SimpleNamespace(param_groups=self.groups), MAX_NORM)
        self.steps, self.clean_steps, self.scale = 0, 0, SCALE["init_scale"]

    @property
    def params(self):
        return [p for group in self.groups for p in group["params"]]

    def add_group(self, params, settings):
        self.groups.append({"params": copy.deepcopy(params), **settings})

    def count_step(self, overflow):
        self.steps += 1
        if all(p.grad is None for p in self.params):
            return  # Such a step says nothing about the scale.
        self.clean_steps = 0 if overflow else self.clean_steps + 1
        if overflow:
            self.scale = max(self.scale / 2, SCALE["min_scale"])
        elif self.clean_steps % SCALE["growth_interval"] == 0:
            self.scale = min(self.scale * 2, SCALE["max_scale"])


class Machine:
    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.folder = folder
        self.jobs = {size: my_group(*jobs) for size, jobs in JOBS.items()}
        self.history, self.saves = [], []
        self.model = Model()
        self.draw_layout()
        settings = self.draw_settings()
        self.build(groups=1, **settings)
        self.model.add_group(self.params, settings)

    @property
    def params(self):
        return list(self.module.parameters())

    def draw_layout(self):
        self.stage = self.random.choice((0, 1, 2, 2))
        self.size = self.random.choice((1, 2, 3, 3))
        self.job = self.jobs[self.size]

    def draw_settings(self):
        choice = self.random.choice
        return {
            "lr": choice((1e-2, 3e-2)),
            "betas": choice(((0.9, 0.999), (0.5, 0.9))),
            "eps": choice((1e-8, 1e-2)),
            "weight_decay": choice((0.0, 0.1)),
            "maximize": choice((False, True)),
        }

    def draw_integers(self, shape, limit):
        return torch.randint(-limit, limit + 1, shape, generator=self.generator).double()

    def build(self, groups, **settings):
        """A new run, with other weights than any before."""
        seed = self.random.randrange(10**6)
        lists = [nn.ParameterList(weights_of(group, seed)) for group in GROUPS[:groups]]
        self.module = nn.ModuleList(lists)
        alone = (self.stage, self.size) == (0, 1)
        self.opt = halfstep.AdamW(
            [{"params": list(params)} for params in lists],
            model=self.module,
            max_grad_norm=MAX_NORM,
            loss_scale=halfstep.DynamicLossScale(**SCALE),
            parallel=False if alone else halfstep.Parallel(self.job, data=self.job),
            zero=halfstep.Zero(self.stage, bucket_bytes=8192),
            **settings,
        )

    # The actions.

    def step(self, missing=False, poison=None):
        size, place = self.job.size(), self.job.rank()
        # Small whole numbers times a power of two: no dtype rounds them or their mean.
        unit = 2.0 ** self.random.randint(-11, -6)
        poisoned = self.random.choice(self.params)
        terms = [torch.zeros((), requires_grad=True)]
        for p, twin in zip(self.params, self.model.params, strict=True):
            mean, spread = self.draw_integers(p.shape, 64), self.draw_integers(p.shape, 16)
            holders = self.random.choice(("all", "one", "none")) if missing else "all"
            is_chosen = self.random.randrange(6) % size == place
            twin.grad = None if holders == "none" else (mean * unit).to(twin.dtype)
            if holders == "none" or (holders == "one" and not is_chosen):
                continue
            own = mean * size if holders == "one" else mean + spread * (2 * place + 1 - size)
            element = self.random.randrange(p.numel()) if poison else None
            if poison and p is poisoned and is_chosen:
                own.view(-1)[element] = poison
            terms.append((p.double() * own * unit).sum())
        self.opt.backward(sum(terms))
        self.opt.step()
        self.opt.zero_grad()

        report = self.opt.report
        assert (report.skipped, report.loss_scale) == (poison is not None, self.model.scale)
        if poison is None:
            norm = self.model.reference.step()
            assert report.grad_norm == close_to(norm)
            assert report.clip_coef == close_to(min(1, MAX_NORM / (norm + 1e-6)))
        self.model.count_step(overflow=poison is not None)
        assert (report.step, report.next_loss_scale) == (self.model.steps, self.model.scale)

    def step_with_missing_gradients(self):
        self.step(missing=True)

    def overflow(self):
        self.step(poison=self.random.choice((INF, -INF, NAN)))

    def edit_weights(self):
        index = self.random.randrange(len(self.params))
        p, slot = self.params[index], self.model.reference.slot(self.model.params[index])
        edited = self.draw_integers(p.shape, 1) >= 0
        values = self.draw_integers(p.shape, 8) / 64
        with torch.no_grad():
            # Through `data`, the weight's version does not tell of the edit.
            target = self.random.choice((p, p.data))
            target.copy_(torch.where(edited, values.to(p.dtype), p))
        edited, values = edited.cpu(), values.cpu()
        # A master may keep what it had beyond the weight: up to half of its last place.
        kept = values.abs() * torch.finfo(p.dtype).eps / 2 + 2.0**-25
        slot.weight = torch.where(edited, values, slot.weight)
        slot.weight_error = torch.where(edited, kept * (p.itemsize == 2), slot.weight_error)

    def refresh_masters(self):
        self.check()  # The model now takes the weights on trust.
        self.opt.refresh_masters()
        for p, twin in zip(self.params, self.model.params, strict=True):
            slot = self.model.reference.slot(twin)
            slot.weight, slot.weight_error = wide(p), torch.zeros_like(slot.weight)

    def change_lr(self):
        index, lr = self.random.randrange(len(self.module)), self.random.uniform(0.01, 0.05)
        self.opt.param_groups[index]["lr"] = self.model.groups[index]["lr"] = lr

    def add_group(self):
        if len(self.module) < len(GROUPS):
            params, settings = weights_of(GROUPS[len(self.module)], 7), self.draw_settings()
            self.module.append(nn.ParameterList(params))
            self.opt.add_param_group({"params": params, **settings})
            self.model.add_group(params, settings)

    def save(self, ways=("state_dict", "consolidated", "save", "background")):
        way = self.random.choice(ways)
        self.history[-1] += f" ({way})"
        if way in ("save", "background"):
            first = dist.get_global_rank(self.job, 0)
            path = self.folder / f"{len(self.saves)}-{first}"
            started = halfstep.save(path, self.opt, self.module, wait=way == "save", group=self.job)
            if started is not None:
                started.wait()
            dist.barrier()
            saved = self.folder / f"{len(self.saves)}-0"  # All jobs go on from the first one's.
        else:
            take = self.opt.state_dict if way == "state_dict" else self.opt.consolidated_state_dict
            saved = through_a_file((self.module.state_dict(), take()))
        # Under ZeRO a state dict is one rank's shard, and loads only in the same layout.
        layout = (self.stage, self.size) if way == "state_dict" and self.stage else None
        self.saves.append((copy.deepcopy(self.model), saved, layout))

    def load(self):
        if self.saves:
            self.resume(*self.random.choice(self.saves), afresh=self.random.random() < 0.3)

    def change_zero(self):
        self.save(ways=("consolidated", "save"))
        before = (self.stage, self.size)
        while (self.stage, self.size) == before:
            self.draw_layout()
        self.resume(*self.saves[-1], afresh=True)

    def resume(self, model, saved, layout, afresh):
        if layout not in (None, (self.stage, self.size)):
            (self.stage, self.size), self.job, afresh = layout, self.jobs[layout[1]], True
        if afresh or len(model.groups) != len(self.module):
            self.build(len(model.groups))
        self.history[-1] += f" (to stage {self.stage} on {self.size})"
        if isinstance(saved, tuple):
            loads = [(self.module, saved[0]), (self.opt, saved[1])]
            for target, state in self.random.sample(loads, 2):
                target.load_state_dict(state)
        else:
            halfstep.load(saved, self.opt, self.module, group=self.job)
        self.model = copy.deepcopy(model)

    def check(self):
        assert self.opt.loss_scale == self.model.scale
        whole = self.opt.consolidated_state_dict()["state"]
        for index, (p, twin) in enumerate(zip(self.params, self.model.params, strict=True)):
            slot, master = self.model.reference.slot(twin), self.opt.master(p)
            assert_within(master, slot.weight, slot.weight_error)
            assert same_bits(p, rounded(master, p.dtype))
            state = whole.get(index, {})
            assert float(state.get("step", 0)) == slot.step
            if slot.step:
                assert_within(state["exp_avg"], slot.exp_avg, slot.exp_avg_error)
                assert_within(state["exp_avg_sq"], slot.exp_avg_sq, slot.exp_avg_sq_error)

    def run(self):
        actions = [name for name, count in DECK.items() for _ in range(count)]
        for name in self.random.sample(actions, len(actions)):
            self.history.append(name)
            getattr(self, name)()
            # Not always, since looking makes the optimizer catch up with edits.
            if self.random.random() < 0.4:
                self.check()
        self.check()


@pytest.mark.parametrize(
    "seeds",
    [range(2), *(pytest.param(range(2 + i, 40, 4), marks=pytest.mark.slow) for i in range(4))],
    ids=str,
)
@on_ranks(3)
def test_any_mix_of_actions_follows_the_float64_model(seeds, tmp_path):
    for seed in seeds:
        machine = Machine(seed, tmp_path / str(seed))
        try:
            machine.run()
        except Exception as error:
            raise AssertionError(f"Seed {seed}, rank {rank()}: {machine.history}") from error
