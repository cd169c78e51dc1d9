"""halfstep's rules in timm's factory, under its schedulers, scaler and clipping."""

import inspect
from types import SimpleNamespace

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from timm.scheduler import create_scheduler_v2
from timm.utils import NativeScaler, dispatch_clip_grad

import halfstep
from halfstep.integrations._timm import register

RULES = [
    rule
    for rule in map(vars(halfstep).get, halfstep.__all__)
    if isinstance(rule, type) and issubclass(rule, halfstep.Optimizer)
    if rule not in (halfstep.Optimizer, halfstep.Wrapped)
]


@pytest.fixture(autouse=True)
def registered():
    register()


def vit(dtype=torch.float32):
    torch.manual_seed(0)
    model = VisionTransformer(8, 4, num_classes=4, embed_dim=16, depth=2, num_heads=2)
    return model.bfloat16().to(dtype)  # So that all dtypes start from the same values.


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


class Run:
    """The loop of timm's train.py."""

    def __init__(self, name, dtype=torch.float32, scaled=False, **options):
        self.model, self.dtype, self.updates = vit(dtype), dtype, 0
        self.start = flat(self.model.parameters())
        self.opt = timm.optim.create_optimizer_v2(
            self.model, name, lr=0.01, weight_decay=0.05, layer_decay=0.75, **options
        )
        self.scheduler, _ = create_scheduler_v2(
            self.opt, num_epochs=4, warmup_epochs=1, step_on_epochs=False, updates_per_epoch=2
        )
        self.scaler = NativeScaler("cpu") if scaled else None

    def loss(self):
        generator = torch.Generator().manual_seed(self.updates)
        images = torch.randn(4, 3, 8, 8, generator=generator).to(self.dtype)
        with torch.autocast("cpu", torch.float16, enabled=self.scaler is not None):
            return F.cross_entropy(self.model(images).float(), torch.arange(4))

    def train(self, steps, clip=0.05, mode="norm", weight=1.0):
        for _ in range(steps):
            self.opt.zero_grad()
            loss, params = self.loss() * weight, list(self.model.parameters())
            if self.scaler is not None:
                self.scaler(loss, self.opt, clip_grad=clip, clip_mode=mode, parameters=params)
            else:
                loss.backward()
                dispatch_clip_grad(params, clip, mode)
                self.opt.step()
            self.advance()

    def advance(self):
        self.updates += 1
        self.scheduler.step_update(self.updates)

    def follow(self, other, scale=1.0):
        """Steps on the gradients of `other`, so that only the optimizers can differ."""
        for mine, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            mine.grad = theirs.grad.float() / scale
        self.opt.step()
        self.advance()

    def masters(self):
        master = getattr(self.opt, "master", lambda param: param)
        return flat(map(master, self.model.parameters()))

    def moment(self, key):
        opt = getattr(self.opt, "_base_optimizer", self.opt)
        return flat(opt.state[param][key] for param in self.model.parameters())


def assert_alike(run, reference, moments):
    moved = (reference.masters() - reference.start).norm()
    assert (run.masters() - reference.masters()).norm() < 1e-4 * moved
    for key in moments:
        assert (run.moment(key) - reference.moment(key)).norm() < 1e-6 * reference.moment(
            key
        ).norm()


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_is_found_under_both_names_with_all_of_timms_arguments(rule):
    name = f"halfstep_{rule.__name__.lower()}"
    assert name in timm.optim.list_optimizers("halfstep*")
    assert inspect.unwrap(timm.optim.get_optimizer_class(name, bind_defaults=False)) is rule
    betas = (0.5, 0.6, 0.7)[: timm.optim.get_optimizer_info(name).num_betas]
    for spelling in (name, name.replace("_", ""), name.upper()):
        config = SimpleNamespace(opt=spelling, lr=0.1, weight_decay=0.01, momentum=0.8)
        vars(config).update(opt_eps=1e-6, opt_betas=list(betas), opt_foreach=True)
        opt = timm.optim.create_optimizer_v2(vit(), **timm.optim.optimizer_kwargs(config))
        assert type(opt) is rule
        for key, value in {"eps": 1e-6, "betas": betas, "momentum": 0.8}.items():
            assert torch.equal(torch.tensor(opt.defaults.get(key, value)), torch.tensor(value))


def test_muon_gets_the_hidden_matrices_and_keeps_timms_decay():
    opt = timm.optim.create_optimizer_v2(model := vit(), "halfstep_muon", lr=0.1, weight_decay=0.2)
    kinds = {p: (g.get("rule"), g["weight_decay"]) for g in opt.param_groups for p in g["params"]}
    assert kinds[model.blocks[0].attn.qkv.weight] == (None, 0.2)
    assert (kinds[model.head.weight], kinds[model.head.bias]) == (("adamw", 0.2), ("adamw", 0))


def test_muon_takes_timms_settings_for_its_adamw():
    settings = {"betas": (0.8, 0.9), "eps": 1e-5, "fallback_list": ["blocks.0.*"]}
    model = vit()
    opt = timm.optim.create_optimizer_v2(model, "halfstep_muon", weight_decay=0.2, **settings)
    groups = {p: group for group in opt.param_groups for p in group["params"]}
    first, second = (groups[block.attn.qkv.weight] for block in model.blocks[:2])
    assert (first["rule"], first["betas"], first["eps"]) == ("adamw", (0.8, 0.9), 1e-5)
    assert second.get("rule", "muon") == "muon"


def test_other_names_stay_timms_and_a_second_call_changes_nothing(caplog):
    names = timm.optim.list_optimizers()
    register()
    assert timm.optim.list_optimizers() == names and not caplog.records
    assert type(timm.optim.create_optimizer_v2(vit(), "adamw")) is torch.optim.AdamW
    with pytest.raises(ValueError, match="halfstep_lamb not found"):
        timm.optim.create_optimizer_v2(vit(), "halfstep_lamb")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "moments"),
    [
        ("adamw", ["exp_avg", "exp_avg_sq"]),
        ("adam", ["exp_avg", "exp_avg_sq"]),
        ("sgd", ["momentum_buffer"]),
        ("lion", ["exp_avg"]),
    ],
)
def test_the_prefix_keeps_the_update_under_layer_decay_and_a_schedule(name, moments, dtype):
    run, reference = Run(f"halfstep_{name}", dtype), Run(name)
    for _ in range(5):
        run.train(1, clip=1.0)
        reference.follow(run)
    rates = [group["lr"] for group in run.opt.param_groups]
    assert rates == [group["lr"] for group in reference.opt.param_groups] and len(set(rates)) > 2
    assert_alike(run, reference, moments)


def test_lookahead_wraps_it():
    run, reference = Run("lookahead_halfstep_adamw"), Run("lookahead_adamw")
    assert isinstance(run.opt._base_optimizer, halfstep.AdamW)
    for _ in range(13):  # The slow weights first act at step 12.
        run.train(1)
        reference.follow(run)
    assert_alike(run, reference, ["exp_avg", "lookahead_slow_buff"])


@pytest.mark.parametrize(("clip", "mode"), [(0.05, "norm"), (0.001, "value"), (0.01, "agc")])
@pytest.mark.parametrize("options", [{}, {"skip_spikes": True}], ids=["plain", "placeholders"])
def test_timms_scaler_and_clipping_act_as_on_torchs_optimizer(clip, mode, options):
    run, reference = Run("halfstep_sgd", scaled=True, **options), Run("sgd", scaled=True)
    for one in (run, reference):
        one.train(1, clip, mode, weight=1e9)  # That overflows float16.
        assert torch.equal(one.masters(), one.start)
        one.train(1, clip, mode, weight=0.1)
    assert run.scaler.state_dict() == reference.scaler.state_dict()
    assert_alike(run, reference, ["momentum_buffer"])


def test_the_step_unscales_and_names_an_overflow_if_timm_does_not_clip():
    run, reference = Run("halfstep_adamw", scaled=True), Run("adamw")
    run.train(1, clip=None, weight=1e9)
    reference.advance()
    assert run.opt.report.skipped and "head.weight" in str(run.opt.report.non_finite)
    for _ in range(3):
        run.train(1, clip=None, weight=0.1)
        reference.follow(run, scale=2**15)
    norm = flat(param.grad for param in reference.model.parameters()).norm()
    assert run.opt.report.grad_norm == pytest.approx(float(norm), rel=1e-12)
    assert_alike(run, reference, ["exp_avg", "exp_avg_sq"])


def test_float16_weights_whose_loss_timm_does_not_scale_are_refused():
    run = Run("halfstep_adamw", torch.float16)
    with pytest.raises(halfstep.StepError, match="loss_scale=None"):
        run.train(1)
    assert torch.equal(run.masters(), run.start)


def test_keywords_pass_and_timms_checkpoint_resumes_exactly(tmp_path):
    run, fresh = (Run("halfstep_adamw", torch.bfloat16, moments="8bit") for _ in range(2))
    run.train(2)
    assert "exp_avg_codes" in run.opt.state[run.model.head.weight]
    timm.utils.CheckpointSaver(run.model, run.opt, checkpoint_dir=tmp_path).save_checkpoint(0, 1.0)
    timm.models.resume_checkpoint(fresh.model, tmp_path / "last.pth.tar", fresh.opt)
    fresh.updates = run.updates
    run.train(2)
    fresh.train(2)
    assert torch.equal(fresh.masters(), run.masters())
