"""A tiny run that each peer starts and halfstep continues. It needs no peer.

Gradients are small multiples of 1/16 that depend on the step alone, so they and their mean over
ranks are exact in every dtype. What differs is then only the rounding of the float32 update.
"""

import torch
from torch import nn

import halfstep
from halfstep import convert

# "o" is a step that overflows, where there is a loss scale.
BEFORE = "..o."
# The first shows whether the count of clean steps came along, and the second the hysteresis.
AFTER = {"growth": ".......oooo......", "cuts": "o..oo......oooo"}
# State is compared this far. On a step that grows the scale, DeepSpeed unscales by the new one.
COMPARED = 3

SCALE, INTERVAL, HYSTERESIS, FLOOR = 1024.0, 5, 3, 256.0
MAX_GRAD_NORM = 1.0
GROUPS = [
    {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1},
    {"lr": 3e-3, "betas": (0.7, 0.9), "eps": 1e-7, "weight_decay": 0.0},
]
ZERO_RUNS = ["zero2_bf16", "zero2_fp16_aligned", "zero1_bf16_elastic"]
RUNS = [
    *ZERO_RUNS,
    "deepspeed_fp16",
    "deepspeed_bf16",
    "megatron_fp16",
    "megatron_bf16",
    "internevo_fp16",
]


class Model(nn.Module):
    def __init__(self, run, seed):
        super().__init__()
        self.first, self.second = nn.Linear(3, 5), nn.Linear(5, 5)
        self.norm = nn.LayerNorm(5)
        self.last, self.tied = nn.Linear(5, 3), nn.Linear(5, 3, bias=False)
        self.tied.weight = self.last.weight
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("seen", torch.tensor([seed, 7]))
        generator = torch.Generator().manual_seed(seed)
        for param in self.parameters():
            param.data.normal_(generator=generator)
        self.to(torch.bfloat16 if "bf16" in run else torch.float16)
        if run.startswith("megatron"):
            self.norm.float()
        if not run.startswith("internevo"):
            self.second.bias.requires_grad_(False)

    def groups(self, settings=({}, {})):
        return [
            {"params": [p for p in self.parameters() if (p.dim() == 2) == matrix], **own}
            for matrix, own in zip((True, False), settings, strict=True)
        ]

    def trained(self):
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def forward(self, step, event, rank=0, ranks=1):
        generator = torch.Generator().manual_seed(step)
        loss = 0
        for param in self.trained().values():
            mean, spread = torch.randint(-8, 9, (2, *param.shape), generator=generator) / 16
            loss = loss + (param.float() * (mean + spread * (2 * rank + 1 - ranks))).sum()
        overflows = event == "o" and self.gain.dtype == torch.float16
        return loss + self.gain.float() * torch.inf if overflows else loss


def build(run, folder=None, **keywords):
    """A model and an optimizer that know only what the peer does not save."""
    model = Model(run, seed=2)
    if folder is not None and run.startswith("megatron"):
        model.norm.load_state_dict(torch.load(folder / run / "norm.pt"))
    unsaved = {"hysteresis": HYSTERESIS, "min_scale": FLOOR}
    if run == "deepspeed_fp16":
        keywords.setdefault("loss_scale", halfstep.DynamicLossScale("deepspeed_fp16", **unsaved))
    elif run in ("megatron_fp16", "internevo_fp16"):
        policy = "megatron" if run == "megatron_fp16" else "internlm"
        scale = halfstep.DynamicLossScale(policy, growth_interval=INTERVAL, **unsaved)
        keywords.setdefault("loss_scale", scale)
    keywords.setdefault("max_grad_norm", MAX_GRAD_NORM)
    groups = model.groups(GROUPS if "elastic" in run else ({}, {}))
    opt = halfstep.AdamW(groups, model=model, clip_per_group="internevo" in run, **keywords)
    return model, opt


def load(run, folder, model, opt):
    if run in ZERO_RUNS:
        convert.deepspeed_zero(folder / run, opt, model)
    else:
        peer = "deepspeed_fp16" if run.startswith("deepspeed") else run.partition("_")[0]
        getattr(convert, peer)(folder / run / "optimizer.pt", opt)


def state_of(model, opt):
    """Collective. For each parameter, its master and its two moments, stacked."""
    saved = opt.consolidated_state_dict()["state"]
    params = [param for group in opt.param_groups for param in group["params"]]
    entries = {param: saved.get(index) for index, param in enumerate(params)}
    return {
        name: torch.stack([opt.master(p), entries[p]["exp_avg"], entries[p]["exp_avg_sq"]])
        for name, p in model.trained().items()
    }


def check_continuation(run, after, folder, rank=0, ranks=1, **keywords):
    """halfstep holds exactly what the peer saved, and then goes on as the peer did."""
    peer = torch.load(folder / run / "record.pt")[after]
    model, opt = build(run, folder, **keywords)
    load(run, folder, model, opt)
    torch.testing.assert_close(state_of(model, opt), unpacked(model, peer["saved"]), rtol=0, atol=0)
    for group, settings in zip(opt.param_groups, GROUPS, strict=True):
        assert {key: group[key] for key in settings} == settings

    scales = [opt.loss_scale]
    for done, event in enumerate(AFTER[after], start=1):
        opt.backward(model(len(BEFORE) + done, event, rank, ranks))
        opt.step()
        opt.zero_grad()
        scales.append(opt.loss_scale)
        if done == COMPARED:
            ours, theirs = state_of(model, opt), unpacked(model, peer["continued"])
    assert scales == peer["scales"], (scales, peer["scales"])
    # Some 8 float32 roundings of the largest value: near 1, 0.1 and 0.01 in turn.
    for part, atol in enumerate((1e-6, 1e-7, 1e-8)):
        for name in theirs:
            torch.testing.assert_close(ours[name][part], theirs[name][part], rtol=0, atol=atol)


def packed(state):
    return torch.cat([stacked.flatten() for stacked in state])


def unpacked(model, flat):
    trained = model.trained()
    parts = flat.split([3 * param.numel() for param in trained.values()])
    return {n: part.view(3, *p.shape) for (n, p), part in zip(trained.items(), parts, strict=True)}
