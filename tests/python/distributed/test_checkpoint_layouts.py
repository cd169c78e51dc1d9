"""A checkpoint from any layout loads into any other."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import halfstep
from checkpoints import Run, Small, manifest_of, program, raw, stored_bytes
from helpers import BF16, adamw, close_to, noise, train
from layouts import LAYOUTS, make_share, runnable, wrap_in_fsdp1
from ranks import on_ranks, rank, this_device
from unsplit import ROUNDING, Net, clipping_adamw, local, loss_of

SLOTS = ("weight", "exp_avg", "exp_avg_sq")
# Each inner list is one launch of ranks.
CHAINS = {
    "sharded": [
        ["fsdp2", "fsdp1-flat", "averaged", "fsdp1-original"],
        ["fsdp2_and_tensor", "marked-tensor_model_parallel", "fsdp1_hybrid-flat", "fsdp2_hybrid"],
        ["tensor", "pipeline_chunks", "local_shards-grad", "pipeline_empty_stage", "ddp"],
    ],
    "tied": [["pipeline_tied"]],
    "tied by attributes": [["marked_tie-shared", "marked_tie-ds_pipe_replicated"]],
}


def values_of(opt, p):
    """The state of a local shard with parameter attributes is kept under its parameter."""
    states = {getattr(q, "fully_shard_param_local_shard", q): s for q, s in opt.state.items()}
    state = {"weight": local(p), **states.get(p, {})}
    return [state.get(slot, torch.zeros(local(p).shape)).flatten().clone() for slot in SLOTS]


def trained_whole(tied):
    model = Net(tied)
    opt = clipping_adamw(model, parallel=False)
    train(opt, range(2))
    return opt, model


def flat_values(opt, model):
    each = [values_of(opt, p) for p in model.parameters()]
    return [torch.cat([*slot, torch.zeros(1)]) for slot in zip(*each, strict=True)]


@on_ranks(lambda names, **_: LAYOUTS[names[0]][0])
def pass_on(names, source, folder, tied):
    """Each layout loads what the one before it saved."""
    whole = trained_whole(tied)
    expected = flat_values(*whole)
    for name in names:
        share = make_share(name)
        unsplit, opt = share.unsplit(), share.optimizer(lr=0.5)
        halfstep.load(folder / source, opt, share.model)
        for p in share.held:
            for slot, found, wanted in zip(SLOTS, values_of(opt, p), expected, strict=True):
                assert torch.equal(found, wanted[unsplit.positions(p)]), (source, name, slot)
        assert opt.get_lr() == 0.01
        halfstep.save(folder / name, opt, share.model)
        # An attribute does not say what its weight is a copy of, so that one keeps its own name.
        copy = 3 * whole[1].embed.weight.nbytes * name.startswith("marked_tie")
        assert sum(stored_bytes(folder / name)) == sum(stored_bytes(folder / "whole")) + copy, name
        source = name

        # Forward must see the loaded weights, also where the layout keeps copies of them.
        unsplit.model.load_state_dict(whole[1].state_dict())
        norm = share.backward(2, unsplit)
        opt.step()
        assert opt.report.step == 3
        assert opt.report.grad_norm == close_to(norm, ROUNDING), name


@pytest.mark.parametrize("chain", CHAINS)
def test_a_run_passes_through_layouts_unchanged_and_each_piece_is_stored_once(tmp_path, chain):
    tied = "tied" in chain
    whole, source = trained_whole(tied), "whole"
    halfstep.save(tmp_path / source, *whole)
    for names in map(runnable, CHAINS[chain]):
        pass_on(names=names, source=source, folder=tmp_path, tied=tied)
        source = names[-1]
    model = Net(tied)
    opt = clipping_adamw(model)
    halfstep.load(tmp_path / source, opt, model)
    assert list(map(raw, flat_values(opt, model))) == list(map(raw, flat_values(*whole)))


def state_of(share, opt):
    return [raw(values) for p in share.held for values in values_of(opt, p)]


@pytest.mark.parametrize(
    "names",
    [
        ["placed", "marked-model_parallel", "fsdp1_hybrid-original"],
        ["pipeline_idle_stage-frozen", "pipeline_idle_stage-no_gradients", "main_grad"],
    ],
    ids=["split", "idle"],
)
@on_ranks(lambda names, **_: LAYOUTS[names[0]][0])
def test_a_layout_resumes_bit_for_bit_in_a_model_that_has_run(tmp_path, names):
    for name in names:
        runs = []
        for resumed in (False, True):
            share = make_share(name)
            unsplit, opt = share.unsplit(), share.optimizer(loss_scale="dynamic")
            for step in (0, 1):
                share.backward(step + 5 * (resumed and step == 0), unsplit, opt.scale_loss)
                opt.step()
                opt.zero_grad()
                if step == 0:
                    (halfstep.load if resumed else halfstep.save)(tmp_path / name, opt, share.model)
            runs.append(state_of(share, opt))
        assert runs[0] == runs[1], name


@on_ranks(lambda name, **_: LAYOUTS[name][0])
def experts(name, folder):
    share = make_share(name)
    unsplit, opt = share.unsplit(), share.optimizer()
    share.backward(0, unsplit)
    unsplit.step()
    if (folder / "manifest.json").exists():
        halfstep.load(folder, opt, share.model)
    else:
        opt.step()
        halfstep.save(folder, opt, share.model)
    unsplit.assert_weights_and_moments(opt)


def test_experts_on_four_ranks_load_on_two(tmp_path):
    experts(name="replicated_experts", folder=tmp_path)
    experts(name="own_experts", folder=tmp_path)


def stacked_run(seed):
    model = nn.ParameterDict({"layers": noise((4, 6, 5), seed).to(BF16)})
    return adamw(model), model


@on_ranks(2)
def unstack_and_save_again(folder):
    model = nn.ModuleList(nn.Linear(5, 6, bias=False, dtype=BF16) for _ in range(2))
    for i, layer in enumerate(model):
        halfstep.place(layer.weight, name="layers", stack=(2 * i + rank(), 4))
    opt = adamw(model)
    halfstep.load(folder / "stacked", opt, model)
    whole, stack = stacked_run(0)
    train(whole, range(2))
    for i, layer in enumerate(model):
        assert raw(opt.master(layer.weight)) == raw(whole.master(stack.layers)[2 * i + rank()])
    halfstep.save(folder / "apart", opt, model)


def test_stacked_layers_load_into_pipeline_stages_and_back(tmp_path):
    saved, loaded = stacked_run(0), stacked_run(1)
    train(saved[0], range(2))
    halfstep.save(tmp_path / "stacked", *saved)
    unstack_and_save_again(folder=tmp_path)
    halfstep.load(tmp_path / "apart", *loaded)
    for opt, _ in (saved, loaded):
        train(opt, [2])
    assert raw(loaded[0].master(loaded[1].layers)) == raw(saved[0].master(saved[1].layers))


@on_ranks(2)
def test_a_sharded_model_is_saved_and_loaded_straight_after_an_evaluation(tmp_path):
    keeps_weights = dist.fsdp.ShardingStrategy.SHARD_GRAD_OP
    cases = [
        (wrap_in_fsdp1("flat"), False),
        (wrap_in_fsdp1("original", sharding_strategy=keeps_weights), True),
    ]
    sharded = [(make_share(name), False) for name in runnable(["fsdp2"])]
    for index, (share, with_graph) in enumerate(sharded + cases, start=1 - len(sharded)):
        opt = clipping_adamw(share.model.parameters())

        def evaluate(model=share.model, with_graph=with_graph):
            with torch.set_grad_enabled(with_graph):
                return loss_of(model, 9).item()

        # Without the model, halfstep must find FSDP's modules by itself.
        model = share.model if index else None
        before = evaluate()
        halfstep.save(tmp_path, opt, model)
        share.run(0, opt.scale_loss)
        opt.step()
        opt.zero_grad()
        assert evaluate() != before
        halfstep.load(tmp_path, opt, model)
        assert evaluate() == before, index


@on_ranks(2)
def test_fsdp1_keeps_both_names_of_a_tied_weight(tmp_path):
    for original in (False, True):
        model = dist.fsdp.FullyShardedDataParallel(
            Net(tied=True), device_id=this_device(), use_orig_params=original
        )
        halfstep.save(tmp_path, clipping_adamw(model), model)
        last_stage = Net().keep("head")
        halfstep.load(tmp_path, None, last_stage, strict=False)
        assert torch.equal(last_stage.head.out.weight, Net().embed.weight), original


@on_ranks(2)
def save_under_ddp(folder):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), Small())
    run = Run(nn.parallel.DistributedDataParallel(model), parallel=False)
    train(run.opt, [0])
    model[4].norm.running_mean.fill_(rank())
    run.save(folder)
    model[4].norm.running_mean.fill_(7)
    run.load(folder)
    assert model[4].norm.running_mean.tolist() == 5 * [rank()]


def test_replicas_share_the_writing_and_keep_their_own_buffers(tmp_path):
    save_under_ddp(folder=tmp_path)
    assert min(stored_bytes(tmp_path)) > 0.9 * max(stored_bytes(tmp_path))
    parameters = [t for t in manifest_of(tmp_path)["tensors"] if t["kind"] == "parameter"]
    assert {tensor["pieces"] for tensor in parameters} == {1}
    run = Run(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), Small()))
    run.load(tmp_path)
    assert run.model[4].norm.running_mean.tolist() == 5 * [0]
    program("verify", tmp_path)
