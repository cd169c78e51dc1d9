"""TitanOptimizers under torchtitan's own clipping, schedulers and checkpoint manager."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from titan import MAX_NORM, PIPELINE, Run, adamw, ours, stock
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch_checkpointing.metadata_manager import DefaultMetadataManager
from torchtitan.components.checkpointer import torch_checkpointing as backend
from torchtitan.components.optim import Adam, AdamW, DistMuon

import halfstep
from halfstep.integrations._torchtitan import TitanOptimizers
from ranks import CPU, from_all, on_ranks

PRELOAD = ["titan", "torchtitan.distributed.fsdp", "torchtitan.distributed.pipeline_parallel"]
slow = pytest.mark.slow
Group = TitanOptimizers.Group


def differences(a, b):
    assert a.keys() == b.keys()
    return [key for key in a if not torch.equal(a[key], b[key])]


def joined(state, kind):
    return torch.cat([state[key].double().flatten() for key in sorted(state) if key[1] == kind])


def distance(got, want, kind, start=None):
    """As a share of the reference's size, or of how far it has moved from `start`."""
    got, want = joined(got, kind), joined(want, kind)
    return float(
        (got - want).norm() / (want - (0 if start is None else joined(start, kind))).norm()
    )


def assert_same_steps(run, reference, start):
    """Equal gradients leave only float32's rounding between the two."""
    got, want = run.state(), reference.state()
    assert distance(got, want, "master", start) < 1e-4
    assert distance(got, want, "exp_avg") < 1e-6
    assert distance(got, want, "exp_avg_sq") < 1e-6
    assert not [key for key in differences(got, want) if key[1] in ("step", "lr")]


def step_both(run, reference, steps):
    """`reference` is torchtitan's AdamW on float32 shards, and gets the gradients of `run`."""
    for _ in range(steps):
        run.optim.zero_grad()
        norm = run.update(run.backward())
        assert norm > 2 * MAX_NORM
        for name, param in reference.params.items():
            param.grad = run.params[name].grad.float().clone()
        squares = sum(
            p.grad.full_tensor().double().square().sum() for p in reference.params.values()
        )
        stages = from_all(squares) if run.context.pp_enabled else [squares]
        clipped = float(sum(stages).sqrt())
        # torchtitan clips in the gradients' dtype.
        eps = max(torch.finfo(next(iter(run.params.values())).dtype).eps, 1e-5)
        assert clipped == pytest.approx(MAX_NORM, rel=2 * eps)
        assert run.container.report.grad_norm == pytest.approx(clipped, rel=1e-12)
        reference.container.step()
        reference.optim.lr_schedulers.step()


def assert_resumes(run, fresh, folder, **options):
    run.save(folder, **options)
    fresh.load(folder)
    assert not differences(fresh.state(), run.state())
    assert fresh.train(2) == run.train(2)
    assert not differences(fresh.state(), run.state())
    assert fresh.container.report.step == run.container.report.step


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@on_ranks(2, CPU)
def test_llama_goes_on_from_torchs_checkpoint_and_resumes_exactly(dtype, tmp_path):
    reference = Run(stock())
    reference.train(2)
    reference.save(tmp_path / "torch")
    start = reference.state()
    run = Run(ours(), dtype).load(tmp_path / "torch")
    assert run.step == 2 and not differences(run.state(), start)
    step_both(run, reference, 2)
    assert_same_steps(run, reference, start)
    assert_resumes(run, Run(ours(), dtype), tmp_path / "halfstep")


@on_ranks(2, CPU)
def test_a_pipeline_with_two_stages_on_each_rank(tmp_path):
    # torchtitan's container needs every pattern to match in every stage.
    entries = [AdamW.Config(pattern=".*")]
    split = [AdamW.Config(pattern="tok_embeddings"), *entries]
    reference = Run(stock(entries), **PIPELINE)
    reference.train(1)
    reference.save(tmp_path / "torch")
    start = reference.state()
    run = Run(ours(split), "bfloat16", **PIPELINE).load(tmp_path / "torch")
    assert len(run.parts) == 2 and not differences(run.state(), start)
    step_both(run, reference, 2)
    assert_same_steps(run, reference, start)
    assert_resumes(run, Run(ours(split), "bfloat16", **PIPELINE), tmp_path / "halfstep")

    # The files also load with no pipeline.
    run.save(tmp_path / "stages")
    sharded = Run(ours(split), "bfloat16").load(tmp_path / "stages")
    opt, other = run.container.optimizer, sharded.container.optimizer
    masters = {name: other.master(p).full_tensor() for name, p in sharded.params.items()}
    assert all(
        torch.equal(masters[name], opt.master(p).full_tensor()) for name, p in run.params.items()
    )
    sharded.train(1)
    assert sharded.container.report.step == run.container.report.step + 1


@slow
@on_ranks(2, CPU)
def test_bfloat16_shards_follow_a_run_with_torchs_float32_shards(tmp_path):
    reference = Run(stock(), compute="bfloat16")
    reference.train(1)
    reference.save(tmp_path)
    start = reference.state()
    run = Run(ours(), "bfloat16").load(tmp_path)
    run.train(6)
    reference.train(6)
    share = distance(run.state(), reference.state(), "master", start)
    print(f"The bfloat16 shards' update is {share:.2%} from the float32 shards'.", flush=True)
    assert share < 0.02


@slow
@pytest.mark.parametrize(
    "layout", [{"tensor_parallel_degree": 2}, {"data_parallel_replicate_degree": 2}], ids=str
)
@on_ranks(2, CPU)
def test_other_layouts(layout, tmp_path):
    reference = Run(stock(), **layout)
    reference.train(1)
    reference.save(tmp_path / "torch")
    start = reference.state()
    run = Run(ours(), "bfloat16", **layout).load(tmp_path / "torch")
    assert not differences(run.state(), start)
    step_both(run, reference, 2)
    assert_same_steps(run, reference, start)
    assert_resumes(run, Run(ours(), "bfloat16", **layout), tmp_path / "halfstep")


@slow
@pytest.mark.parametrize(
    ("keywords", "mode"),
    [
        ({"moments": "8bit", "accumulate_in_fp32": True}, "async"),
        ({"moments": "bf16", "master_weights": False}, "disabled"),
    ],
    ids=["8bit", "no masters"],
)
@on_ranks(2, CPU)
def test_low_precision_state_resumes_exactly(keywords, mode, tmp_path):
    run = Run(ours(seed=3, **keywords), "bfloat16")
    run.train(1)
    assert_resumes(run, Run(ours(**keywords), "bfloat16"), tmp_path, async_mode=mode)


@slow
@pytest.mark.parametrize("moments", ["fp32", "8bit"])
@on_ranks(2, CPU)
def test_the_stager_of_the_pinned_memory_mode_keeps_the_state(moments, tmp_path):
    # That mode itself needs a GPU. Its stager reuses buffers, so this saves twice.
    options = StagingOptions(False, True, use_async_staging=False, use_non_blocking_copy=False)
    run, stager = Run(ours(moments=moments), "bfloat16"), DefaultStager(options)
    for _ in range(2):
        run.train(1)
        states = run.manager(tmp_path)._flattened_model_states_sd()
        folder = tmp_path / "checkpoint" / f"step-{run.step}"
        dcp.async_save(states, checkpoint_id=folder, async_stager=stager).result()
    resumed = Run(ours(moments=moments), "bfloat16").load(tmp_path)
    assert not differences(resumed.state(), run.state())


@slow
@pytest.mark.parametrize("moments", ["fp32", "8bit"])
@on_ranks(2, CPU)
def test_the_torch_checkpointing_manager_resumes_or_refuses(moments, tmp_path):
    # Its own saver needs pinned memory and a child process, and its gather a GPU.
    backend._async_save_config = backend._sync_save_config
    DefaultMetadataManager._all_gather_pickled_data = lambda _, data, *__, **___: dict(
        enumerate(from_all(data))
    )
    storage = backend.LocalFileSystemStorageConfig(use_direct_io=False)  # Not all disks have it.
    run, fresh = (Run(ours(moments=moments), "bfloat16") for _ in range(2))
    for one in (run, fresh):
        one.manager_class = backend.TorchCheckpointingManager
        one.manager_arguments = {"storage_config": storage}
    run.train(1)
    if moments == "fp32":
        assert_resumes(run, fresh, tmp_path)
        return
    with pytest.raises(RuntimeError, match=r"only torch\.distributed\.checkpoint can store"):
        run.save(tmp_path)


@slow
@on_ranks(2, CPU)
def test_torchtitans_own_container_goes_on_from_halfsteps_files(tmp_path):
    run = Run(ours())
    run.train(2)
    run.save(tmp_path)
    back, start = Run(stock()).load(tmp_path), run.state()
    assert not differences(back.state(), start)
    step_both(run, back, 1)
    assert_same_steps(run, back, start)


@slow
@on_ranks(2, CPU)
def test_a_spike_is_seen_through_torchtitans_clip_and_logged(tmp_path):
    guard, log = halfstep.SpikeGuard(armed_after=2), tmp_path / "log.jsonl"
    run = Run(ours(skip_spikes=guard, log_path=log))
    norms = run.train(3)
    assert run.container.report.grad_norm == pytest.approx(norms[-1], rel=1e-5)
    run.save(tmp_path)
    resumed = Run(ours(skip_spikes=guard)).load(tmp_path)
    for one in (run, resumed):
        before = one.state()
        one.optim.zero_grad()
        one.update(one.backward(weight=1000.0))
        assert one.container.report.reason == "spike"
        assert {kind for _, kind in differences(one.state(), before)} == {"lr"}
    run.container.optimizer.flush_log()
    dist.barrier()
    assert any(json.loads(line).get("reason") == "spike" for line in log.read_text().splitlines())


@on_ranks(2, CPU)
def test_one_ranks_bad_config_raises_on_all():
    part = nn.ModuleDict({f"stage{dist.get_rank()}": nn.Linear(2, 2)})
    with pytest.raises(halfstep.ArgumentError, match=r"matches 'stage1\.weight'"):
        ours([AdamW.Config(pattern="stage0")]).build(model_parts=[part])


# In one process.


def parts():
    torch.manual_seed(0)
    first = nn.ModuleDict({"table": nn.Embedding(8, 32), "norm": nn.LayerNorm(32)})
    return [first, nn.ModuleDict({"last_norm": nn.LayerNorm(32), "head": nn.Linear(32, 8)})]


def params_of(modules):
    return [param for module in modules for param in module.parameters()]


def step(container, modules, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in params_of(modules):
        param.grad = torch.randn(param.shape, generator=generator)
    container.step()
    container.zero_grad()


def test_adam_and_adamw_entries_step_as_torchtitans_after_its_state_dict():
    entries = [Adam.Config(pattern="norm", weight_decay=0.5), AdamW.Config(pattern=".*", lr=0.1)]
    mine, theirs = parts(), parts()
    container, reference = (
        ours(entries).build(model_parts=mine),
        stock(entries).build(model_parts=theirs),
    )
    container.state_dict()  # That must take no step, though coupled decay would move the moments.
    for seed in range(4):
        if seed == 2:
            container.load_state_dict(copy.deepcopy(reference.state_dict()))
        step(container, mine, seed)
        step(reference, theirs, seed)
        got = container.state_dict()
        for key, value in reference.state_dict().items():
            if key.startswith("state."):
                torch.testing.assert_close(got[key], value, check_dtype=False)
            else:
                assert got[key] == value
        torch.testing.assert_close(params_of(mine), params_of(theirs))


def test_a_group_takes_halfsteps_rules_and_formats():
    entries = [
        Group(pattern="head", settings={"rule": "sgd", "lr": 0.1, "momentum": 0.9}),
        AdamW.Config(pattern="last_norm", moment_dtype="bfloat16"),
        Group(pattern=".*"),
    ]
    mine, theirs = parts(), parts()
    container = ours(entries, moments="8bit").build(model_parts=mine)
    step(container, mine, 0)
    state = container.optimizer.state
    assert state[mine[0].table.weight]["exp_avg"].dtype == torch.float32
    assert state[mine[1].last_norm.weight]["exp_avg"].dtype == torch.bfloat16
    assert "exp_avg_codes" in state[mine[0].norm.weight]
    step(torch.optim.SGD(theirs[1].head.parameters(), lr=0.1, momentum=0.9), theirs, 0)
    torch.testing.assert_close(mine[1].head.weight, theirs[1].head.weight)


def test_hooks_on_the_container_run_and_frozen_parameters_stay_out():
    modules, calls = parts(), []
    modules[0].table.requires_grad_(False)
    container = ours().build(model_parts=modules)
    container.register_step_pre_hook(lambda *_: calls.append(container.report))
    step(container, modules, 0)
    assert calls == [None] and container.report.step == 1
    assert not [key for key in container.state_dict() if "table" in key]


def test_a_state_dict_that_does_not_fit_changes_nothing():
    modules = parts()
    container = ours().build(model_parts=modules)
    step(container, modules, 0)
    earlier = copy.deepcopy(container.state_dict())
    step(container, modules, 1)
    before = copy.deepcopy(container.state_dict())
    with pytest.raises(halfstep.ArgumentError, match=r"lacks the parameter 'head\.bias'"):
        container.load_state_dict({k: v for k, v in earlier.items() if "state.head.bias" not in k})
    with pytest.raises(halfstep.ArgumentError, match="saved with the rule lion"):
        container.load_state_dict(earlier | {k: "lion" for k in earlier if k.endswith(".rule")})
    after = container.state_dict()
    assert all(torch.equal(after[k], v) for k, v in before.items() if k.startswith("state."))


MUON = DistMuon.Config(pattern=".*", compute_sharding_by_fqn={}, bucket_configs=[])


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (ours(zero=1), "data_parallel_shard_degree"),
        (ours(loss_scale="dynamic"), "does not scale its loss"),
        (ours(momnets="8bit"), "momnets"),
        (ours(lr=1e-5), "in the entries of `optimizers`"),
        (ours(max_grad_norm=5.0), "optim.max_norm"),
        (ours([MUON]), "not DistMuon.Config"),
        (ours([AdamW.Config(pattern="(")]), "no regular expression"),
        (ours([AdamW.Config(pattern="norm")]), "matches 'table.weight'"),
        (ours([*adamw(), AdamW.Config(pattern="head")]), "'head' is the first match of no"),
        (ours([Group(pattern=".*", settings={"rule": "lion", "eps": 1})]), "setting 'eps'"),
        (TitanOptimizers.Config(), "No pattern"),
    ],
)
def test_a_bad_config_is_refused(config, text):
    with pytest.raises(halfstep.Error, match=text):
        config.build(model_parts=parts())


def test_parts_that_share_a_name_are_refused():
    with pytest.raises(halfstep.ArgumentError, match="Two model parts have a parameter 'weight'"):
        ours().build(model_parts=[nn.Linear(2, 2), nn.Linear(2, 2)])


def test_cuda_graphs_that_would_bypass_the_optimizer_are_refused(monkeypatch):
    with pytest.raises(halfstep.ArgumentError, match="enable_cuda_graph=False"):
        ours().build(model_parts=parts(), enable_cuda_graph=True)
    plain, watched, entries = nn.Linear(2, 2), nn.Linear(2, 2), [AdamW.Config(pattern=".*")]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    ours(entries).build(model_parts=[plain])
    ours(entries, skip_spikes=True).build(model_parts=[watched])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    plain(torch.ones(2))
    with pytest.raises(halfstep.StepError, match="disable_cuda_graphs=True"):
        watched(torch.ones(2))
