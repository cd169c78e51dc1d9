"""verl's own engine builds, clips, moves, saves and loads a halfstep optimizer as it is."""

import math

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from verl.utils import fsdp_utils
from verl.utils.device import get_device_id
from verl.workers.config.optimizer import build_optimizer
from verl_engine import CLIP, DEVICE, Engine, write_config

import halfstep
from ranks import HAS_GPU, from_all, on_ranks

# On a GPU, the import of verl starts CUDA, which a forked rank cannot use.
PRELOAD = ["transformers.models.llama.modeling_llama", "peft" if HAS_GPU else "verl_engine"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_config(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(autouse=True)
def on_the_engines_device(monkeypatch):
    monkeypatch.setattr("ranks.DEVICE", DEVICE)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def flat(tensors):
    return torch.cat([local(tensor.detach()).double().flatten().cpu() for tensor in tensors])


def state(engine):
    opt, keys = engine.optimizer, ("exp_avg", "exp_avg_sq")
    if not isinstance(opt, halfstep.Optimizer):
        return flat(engine.params), *(flat(opt.state[p][k] for p in engine.params) for k in keys)
    moments = [opt.moments(param) for param in engine.params]
    return flat(map(opt.master, engine.params)), *(flat(m[k] for m in moments) for k in keys)


def same(a, b):
    return all(map(torch.equal, state(a), state(b)))


def move_away_and_back(engine):
    """What verl does around each phase with `param_offload` and `optimizer_offload`."""
    opt, param = engine.optimizer, engine.params[0]
    before = [value.data_ptr() for value in opt.state[param].values()]
    held = list(opt.state[param].values())  # So that no copy gets the same address.
    fsdp_utils.offload_fsdp_model_to_cpu(engine.module)
    fsdp_utils.offload_fsdp_optimizer(opt)
    assert all(v.is_cpu for entry in opt.state.values() for v in entry.values())
    if fsdp_utils.fsdp_version(engine.module) == 2 or not held[0].is_cpu:
        fsdp_utils.load_fsdp_model_to_gpu(engine.module)
    fsdp_utils.load_fsdp_optimizer(opt, get_device_id())
    assert not {value.data_ptr() for value in opt.state[param].values()} & set(before)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
@on_ranks(2)
def test_it_clips_and_steps_as_torch_while_verl_moves_it(model, strategy, dtype):
    engine = Engine(model, strategy, dtype, "halfstep")
    reference = Engine(model, strategy, "fp32", "torch.optim")
    assert type(engine.optimizer) is halfstep.AdamW
    start = flat(reference.params)
    for seed in range(3):
        engine.backward(seed)
        norm = math.sqrt(sum(from_all(float(flat(p.grad for p in engine.params).square().sum()))))
        eps = max(torch.finfo(engine.params[0].dtype).eps, 1e-5)  # verl clips in this dtype.
        assert engine.optimizer_step() == pytest.approx(norm, rel=2 * eps) and norm > 2 * CLIP
        assert engine.optimizer.report.grad_norm == pytest.approx(CLIP, rel=2 * eps)
        for mine, theirs in zip(engine.params, reference.params, strict=True):
            theirs.grad = mine.grad.float().clone()
        reference.optimizer.step()
        assert engine.lr_scheduler_step() == reference.lr_scheduler_step()
        engine.optimizer_zero_grad()
        move_away_and_back(engine)
    (masters, *moments), (weights, *expected) = state(engine), state(reference)
    assert (masters - weights).norm() < 1e-4 * (weights - start).norm()
    assert all((a - b).norm() < 1e-6 * b.norm() for a, b in zip(moments, expected, strict=True))


@pytest.mark.parametrize(
    ("strategy", "overrides"),
    [
        ("fsdp", {"moments": "bf16"}),
        ("fsdp2", {}),
        ("fsdp2", {"moments": "8bit", "skip_spikes": True}),
        ("fsdp2", {"accumulate_in_fp32": True}),
    ],
    ids=str,
)
@on_ranks(2)
def test_moves_and_checkpoints_change_no_bit(model, strategy, overrides, tmp_path):
    still, moved, resumed = (
        Engine(model, strategy, "bf16", "halfstep", **overrides) for _ in range(3)
    )
    assert moved.train(0) == still.train(0)
    move_away_and_back(moved)
    # verl's Tinker worker also offloads between backward and the step.
    moved.backward(1)
    move_away_and_back(moved)
    assert moved.optimizer_step() == still.train(1)
    moved.lr_scheduler_step()
    # verl saves with the optimizer offloaded.
    fsdp_utils.offload_fsdp_optimizer(moved.optimizer)
    moved.checkpoint_manager.save_checkpoint(str(tmp_path))
    dist.barrier()
    fsdp_utils.load_fsdp_optimizer(moved.optimizer, get_device_id())
    resumed.load_checkpoint(str(tmp_path), del_local_after_load=False)
    for seed in range(2, 4):
        assert resumed.train(seed) == moved.train(seed) == still.train(seed)
    assert same(moved, still) and same(resumed, still)
    assert resumed.optimizer.report.step == 4


@on_ranks(2)
def test_it_goes_on_from_a_checkpoint_of_torchs_adamw(model, tmp_path):
    reference, engine = (Engine(model, "fsdp2", "fp32", m) for m in ("torch.optim", "halfstep"))
    reference.train(0)
    reference.checkpoint_manager.save_checkpoint(str(tmp_path))
    engine.load_checkpoint(str(tmp_path), del_local_after_load=False)
    assert same(engine, reference)
    start = flat(reference.params)
    assert engine.train(1) == reference.train(1)
    weights = flat(reference.params)
    assert (flat(engine.params) - weights).norm() < 1e-4 * (weights - start).norm()


@on_ranks(2)
def test_verls_float16_scaler_skips_and_unscales_as_with_torch(model):
    engines = [
        Engine(model, "fsdp2", "fp32", m, compute="fp16") for m in ("halfstep", "torch.optim")
    ]
    start = flat(engines[0].params)
    for engine in engines:
        assert not math.isfinite(engine.train(0, weight=1e9))
        assert torch.equal(flat(engine.params), start) and engine.scaler.get_scale() == 512
    assert engines[0].train(1) == engines[1].train(1)
    (masters, *moments), (weights, *expected) = map(state, engines)
    assert (masters - weights).norm() < 1e-4 * (weights - start).norm()
    assert all((a - b).norm() < 1e-6 * b.norm() for a, b in zip(moments, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("AdamW", {"moments": "bf16", "eps": 1e-6}),
        ("Adam", {"fused": True}),
        ("SGD", {"momentum": 0.5}),
        ("Lion", {"betas": [0.8, 0.9]}),
        ("AdEMAMix", {"betas": [0.8, 0.9, 0.99]}),
    ],
)
def test_each_rule_is_built_from_hydras_own_containers(name, overrides):
    config = {"optimizer": name, "optimizer_impl": "halfstep", "lr": 0.1, "weight_decay": 0.01}
    config |= {"betas": [0.9, 0.95], "override_optimizer_config": overrides}
    layer = torch.nn.Linear(2, 2)
    opt = build_optimizer(layer.parameters(), OmegaConf.create(config))
    layer(torch.ones(2)).sum().backward()
    opt.step()
    assert type(opt) is getattr(halfstep, name) and opt.report.step == 1
    for key, value in overrides.items():
        got = opt.param_groups[0][key]
        assert (list(got) if key == "betas" else got) == value
