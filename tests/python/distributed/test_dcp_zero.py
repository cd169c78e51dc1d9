"""torch.distributed.checkpoint saves, loads and reshards the optimizer under ZeRO."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import halfstep
from checkpoints import Run, Small
from halfstep import ArgumentError, Parallel, Zero
from halfstep.optim.dcp_parts import boxes_of
from helpers import BF16, FP16, INF, noise, step, through_a_file
from layouts import square_mesh
from low_precision import FORMATS
from ranks import CPU, device_type, from_all, my_group, on_ranks, rank, world_size
from sharded import BUCKET, Weights
from test_checkpoint_dcp import FORMS, both_dicts, restore

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# ZeRO cuts the last two within a row, and the last is not row-major.
SHAPES = ((), (0,), (45,), (67, 131), (24, 13, 7, 5))
MATRICES = ((45,), (67, 131), (130, 70))


def weights(dtype=BF16, shapes=SHAPES, seed=0):
    model = Weights(dtype, shapes, seed)
    if model.w[-1].dim() == 4:
        model.w[-1].data = model.w[-1].data.contiguous(memory_format=torch.channels_last)
    return model


def start(model, stage=0, rule=halfstep.AdamW, group_size=None, **options):
    if stage:
        options["zero"] = Zero(stage, bucket_bytes=BUCKET, group_size=group_size)
    elif not isinstance(model.w[0], DTensor):
        options["parallel"] = False
    scale = halfstep.DynamicLossScale(init_scale=256, growth_interval=2)
    return model, rule(model, **{"lr": 0.01, "loss_scale": scale, **options})


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh(device_type(), (world_size(),)))


def train(run, steps):
    """Step 1 overflows. The gradients have few bits, so that their mean over ranks is exact."""
    model, opt = run
    for number in steps:
        for i, p in enumerate(model.w):
            values = (noise(p.shape, 100 * number + i) * 16).round() / 16
            grad = (values * (INF if number == 1 else opt.loss_scale)).to(p.device, p.dtype)
            is_split = isinstance(p, DTensor)
            p.grad = distribute_tensor(grad, p.device_mesh, p.placements) if is_split else grad
        step(opt)
        opt.zero_grad()
    return run


def bits(tensor):
    whole = tensor.to(device_type()).full_tensor() if isinstance(tensor, DTensor) else tensor
    flat = torch.empty(whole.numel(), dtype=whole.dtype, device="cpu")
    flat.copy_(whole.detach().reshape(-1))
    return tuple(whole.shape), flat.view(torch.uint8).numpy().tobytes()


def everything(run):
    """Collective. The weights, moments, masters, step counts and loss scale."""
    model, opt = run
    saved = opt.consolidated_state_dict()
    state = {(i, key): bits(t) for i, entry in saved["state"].items() for key, t in entry.items()}
    state |= {name: bits(p) for name, p in model.named_parameters()}
    return state | {"run": saved["param_groups"][0]["halfstep"], "lr": opt.get_lr()}


def assert_same(run, other):
    ours, theirs = everything(run), everything(other)
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    assert not differing, differing


def as_dict(run, form):
    if form == "itself":
        return dict(zip(("model", "opt"), run, strict=True))
    return both_dicts(*run, FORMS[form])


def save(run, folder, form="nested"):
    dcp.save(as_dict(run, form), checkpoint_id=folder)


def load(run, folder, form="nested", **options):
    state = as_dict(run, form)
    dcp.load(state, checkpoint_id=folder, **options)
    if form != "itself":
        restore(*run, state, FORMS[form])
    return run


CASES = (
    (BF16, "nested", FORMATS["exact"]),
    (FP16, "itself", {"amsgrad": True}),
    (BF16, "flat", FORMATS["8bit"]),
    (BF16, "itself", FORMATS["bf16_no_master"]),
    (BF16, "nested", {"rule": halfstep.SGD, "momentum": 0.9}),
    (torch.complex64, "nested", {}),
)


@on_ranks(lambda size, **_: size)
def stretch(size, folder, first, last):
    stage = size - 1
    for number, (dtype, form, options) in enumerate(CASES):
        if first:
            run = start(weights(dtype, seed=1), stage, lr=0.5, **options)
            load(run, folder / f"{number}-{first}", form)
        else:
            run = start(weights(dtype), stage, **options)
        unbroken = train(start(weights(dtype), **options), range(last))
        assert_same(train(run, range(first, last)), unbroken)
        save(run, folder / f"{number}-{last}", form)


def test_a_run_goes_on_exactly_at_another_size_and_without_zero(tmp_path):
    stretch(size=3, folder=tmp_path, first=0, last=2)
    stretch(size=2, folder=tmp_path, first=2, last=3)
    stretch(size=1, folder=tmp_path, first=3, last=4)


@on_ranks(2)
def test_a_run_moves_between_zero_fsdp2_and_no_sharding(tmp_path):
    def build(layout, seed):
        model = weights(shapes=MATRICES, seed=seed)
        return start(fsdp(model)) if layout == "fsdp" else start(model, layout)

    run = train(build(2, 0), [0])
    for number, layout in enumerate(("fsdp", 1, 0, "fsdp", 0), 1):
        save(run, tmp_path / str(number))
        run = train(load(build(layout, 1), tmp_path / str(number)), [number])
        assert_same(run, train(build(0, 0), range(number + 1)))


@on_ranks(3)
def test_8bit_moments_move_between_fsdp2_and_zero_where_no_scale_is_cut(tmp_path):
    def build(layout, seed, shapes=((95,), (67, 160), (1, 5), (2, 64))):
        """The last shard of the first weight ends within a scale, and some shards are empty."""
        model = weights(shapes=shapes, seed=seed)
        return start(*((fsdp(model),) if layout == "fsdp" else (model, layout)), moments="8bit")

    source = train(build("fsdp", 0), [0, 2])
    save(source, tmp_path / "fsdp", "flat")
    zero = load(build(2, 1), tmp_path / "fsdp", "flat")
    whole = load(build(0, 1), tmp_path / "fsdp", "flat")
    save(zero, tmp_path / "zero", "itself")
    resumed = load(build("fsdp", 1), tmp_path / "zero", "itself")
    assert_same(zero, whole)
    for p, twin in zip(source[0].w, whole[0].w, strict=True):
        for key, moment in source[1].moments(p).items():
            rows = torch.cat([part.reshape(-1, *p.shape[1:]) for part in from_all(moment)])
            assert bits(rows) == bits(whole[1].moments(twin)[key])
    for run in (source, resumed):
        train(run, [3])
    for p, twin in zip(source[0].w, resumed[0].w, strict=True):
        assert bits(p) == bits(twin)
        for key, value in source[1].state[p].items():
            assert bits(value) == bits(resumed[1].state[twin][key])


def coded_run(layout, seed=0):
    """Only the last weight's shards end where a scale does."""
    model = weights(shapes=((45,), (67, 131), (1,), (4, 64)), seed=seed)
    return start(*((fsdp(model),) if layout == "fsdp" else (model, layout)), moments="8bit")


def own_bits(run):
    model, opt = run
    entries = ({"weight": p, **opt.state[p]} for p in model.w)
    return {(i, key): bits(t) for i, entry in enumerate(entries) for key, t in entry.items()}


def whole_moments(run):
    """Collective. Not for ZeRO."""
    for p in run[0].w:
        for moment in run[1].moments(p).values():
            if isinstance(p, DTensor):
                shape = {"shape": p.shape, "stride": p.stride()}
                moment = DTensor.from_local(moment, p.device_mesh, p.placements, **shape)
                moment = moment.full_tensor()
            yield moment


def assert_regrouped(run, source):
    """Other neighbours move only what is under a code's range: 2^-15 of the largest."""
    for ours, theirs in zip(whole_moments(run), whole_moments(source), strict=True):
        assert ((ours == theirs) | (theirs.abs() < theirs.abs().max() / 2**15)).all()
        assert (ours - theirs).abs().max() <= theirs.abs().max() / 2**15


@on_ranks(2)
def test_8bit_moments_resume_exactly_where_fsdp2_cuts_within_a_scale(tmp_path):
    source, runs = train(coded_run("fsdp"), [0, 2]), []
    for form in ("flat", "itself", "nested"):
        save(source, tmp_path / form, form)
        runs.append(load(coded_run("fsdp", 1), tmp_path / form, form))
    in_place = coded_run("fsdp", 1)
    dcp.load(as_dict(in_place, "nested"), checkpoint_id=tmp_path / "nested")
    assert own_bits(in_place) == own_bits(source)

    whole = load(coded_run(0, 1), tmp_path / "nested")
    assert_regrouped(whole, source)
    assert_same(load(coded_run(2, 1), tmp_path / "flat", "flat"), whole)
    save(whole, tmp_path / "whole")
    assert_regrouped(load(coded_run("fsdp", 1), tmp_path / "whole"), whole)

    full = StateDictOptions(full_state_dict=True)
    state = through_a_file(both_dicts(*source, full))
    for broadcast in (False, True):
        runs.append(resumed := coded_run("fsdp", 1))
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        set_model_state_dict(resumed[0], dict(state["model"]), options=full)
        given = {} if broadcast and rank() else state["opt"]
        set_optimizer_state_dict(*resumed, given, options=options)
    set_optimizer_state_dict(*(plain := coded_run(0, 1)), state["opt"])
    assert_regrouped(plain, source)
    set_optimizer_state_dict(
        *in_place, get_optimizer_state_dict(*whole, options=full), options=full
    )
    assert_regrouped(in_place, whole)

    expected = own_bits(train(source, [3]))
    assert [own_bits(train(run, [3])) == expected for run in runs] == [True] * len(runs)


@on_ranks(4)
def test_zero_over_tensor_parallelism_loads_into_replicated_shard_groups(tmp_path):
    shapes, mesh = ((130, 140), (200, 96)), square_mesh()
    model = weights(shapes=shapes)
    for dim, p in enumerate(model.w):
        model.w[dim] = torch.nn.Parameter(distribute_tensor(p.data, mesh["inner"], [Shard(dim)]))
    run = start(model, 1, parallel=Parallel(data=mesh["outer"].get_group()))
    save(train(run, range(3)), tmp_path / "split")
    grouped = load(start(weights(shapes=shapes, seed=1), 2, group_size=2), tmp_path / "split")
    save(train(grouped, [3]), tmp_path / "grouped")
    train(load(run, tmp_path / "grouped"), [4])
    assert_same(run, train(start(weights(shapes=shapes)), range(5)))

    def coded(stage):
        return start(
            model, stage, moments="8bit", parallel=Parallel(data=mesh["outer"].get_group())
        )

    save(source := train(coded(1), [0]), tmp_path / "columns")
    ours, theirs = own_bits(load(coded(1), tmp_path / "columns")), own_bits(source)
    assert ours == theirs, [(key, ours[key][0]) for key in ours if ours[key] != theirs[key]]
    split = load(start(model, moments="8bit"), tmp_path / "columns")
    whole = load(start(weights(shapes=shapes), moments="8bit"), tmp_path / "columns")
    assert_regrouped(whole, split)
    save(whole, tmp_path / "uncut")
    save(load(coded(1), tmp_path / "uncut"), tmp_path / "again")
    assert_regrouped(load(split, tmp_path / "again"), whole)

    rows = torch.nn.Parameter(distribute_tensor(noise((130, 160), 0), mesh["inner"], [Shard(0)]))
    model.w = torch.nn.ParameterList([rows])
    run = start(model, 1, moments="8bit", parallel=Parallel(data=mesh["outer"].get_group()))
    save(train(run, [0]), tmp_path / "coded")
    whole = load(start(weights(rows.dtype, [rows.shape]), moments="8bit"), tmp_path / "coded")
    own = run[1].owners(rows)[rank()]
    expected = whole[1].moments(whole[0].w[0])["exp_avg"].chunk(2)[mesh["inner"].get_local_rank()]
    assert bits(run[1].moments(rows)["exp_avg"]) == bits(expected.flatten()[own.start : own.stop])


@on_ranks(2)
def test_tied_and_frozen_weights_load_with_a_gradient_left_over(tmp_path):
    source = Run(zero=2).train(range(2))
    save((source.model, source.opt), tmp_path)
    target = Run(Small(seed=1), zero=Zero(2, overlap_gather=True))
    target.opt.backward(target.model.conv.weight.sum())
    load((target.model, target.opt), tmp_path)
    target.opt.zero_grad()
    ours, theirs = (run.train([2]).state() | {"groups": None} for run in (target, source))
    assert ours == theirs


@on_ranks(2)
def test_a_rank_shows_dcp_its_own_memory_and_no_more():
    model, opt = train(start(weights(), 2), [0])
    saved = get_optimizer_state_dict(model, opt)["state"]["w.3"]["exp_avg"]
    assert saved.shape == model.w[3].shape
    assert saved.flat.data_ptr() == opt.state[model.w[3]]["exp_avg"].data_ptr()
    assert sum(from_all(saved.flat.numel())) == saved.numel()
    for use in (torch.sum, through_a_file):
        with pytest.raises(RuntimeError, match="one rank's part"):
            use(saved)


@on_ranks(2, CPU)
def test_a_save_in_the_background_keeps_the_state_of_its_step(tmp_path):
    run = train(start(weights(shapes=MATRICES), 1), [0])
    targets = (
        {"checkpoint_id": tmp_path / "0"},
        {"storage_writer": dcp.FileSystemWriter(tmp_path / "1")},
    )
    # An older DCP does not copy tensors that are on the CPU, so a run must wait for its save.
    probe = torch.ones(1)
    copies = targets[1]["storage_writer"].stage({"probe": probe})["probe"] is not probe
    for number, target in enumerate(targets):
        before = everything(run)
        group = torch.distributed.new_group()
        saving = dcp.async_save(as_dict(run, "itself"), process_group=group, **target)
        train(run, [number + 2] if copies else [])
        saving.result()
        resumed = start(weights(shapes=MATRICES, seed=1), 2)
        assert everything(load(resumed, tmp_path / str(number), "itself")) == before


@on_ranks(2)
def test_a_full_state_dict_is_gathered_and_loads_under_zero():
    for name, broadcast in (("exact", True), ("8bit", False)):
        run = train(start(weights(), 2, **FORMATS[name]), range(3))
        state = both_dicts(*run, StateDictOptions(full_state_dict=True))
        state["opt"] = {} if broadcast and rank() else through_a_file(state["opt"])
        resumed = start(weights(seed=1), 1, **FORMATS[name])
        set_model_state_dict(resumed[0], state["model"])
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        set_optimizer_state_dict(*resumed, state["opt"], options=options)
        assert_same(resumed, run)


@on_ranks(2)
def test_files_with_int16_remainders_load_in_any_layout(tmp_path):
    run = train(start(weights(shapes=MATRICES)), range(3))
    dcp.save({"model": run[0], "opt": run[1].state_dict()}, checkpoint_id=tmp_path)
    models = [weights(shapes=MATRICES, seed=1) for _ in range(3)]
    for resumed in (start(models[0]), start(models[1], 1), start(fsdp(models[2]))):
        assert_same(load(resumed, tmp_path, "itself"), run)


@on_ranks(2)
def test_what_would_lose_a_part_is_refused(tmp_path):
    run = train(start(weights(), 1), [0])
    alone = my_group([0], [1])
    if rank() == 0:
        with pytest.raises(CheckpointException, match="One rank alone is saving"):
            dcp.save({"opt": run[1]}, checkpoint_id=tmp_path / "alone", process_group=alone)

    plain = train(start(weights()), [2])
    before = everything(plain)
    with pytest.raises(ArgumentError, match="another part of 'exp_avg'"):
        set_optimizer_state_dict(*plain, copy.deepcopy(get_optimizer_state_dict(*run)))
    assert everything(plain) == before

    model = weights(shapes=MATRICES)
    halfstep.place(model.w[1], name="tied")
    with pytest.raises(ArgumentError, match=r"cannot tell which part.*Use halfstep\.save"):
        get_optimizer_state_dict(*start(model, 1))

    class WithAHole(dcp.FileSystemReader):
        def read_metadata(self):
            metadata = super().read_metadata()
            metadata.state_dict_metadata["opt.state.w.3.exp_avg"].chunks.pop()
            return metadata

    save(run, tmp_path / "whole")
    with pytest.raises(CheckpointException, match="lacks some of this rank's"):
        dcp.load(as_dict(run, "nested"), storage_reader=WithAHole(tmp_path / "whole"))


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 1, 3), (2, 3, 2, 2)])
def test_boxes_hold_exactly_their_range_in_order(shape):
    numbers = torch.arange(math.prod(shape)).view(shape)
    for begin, end in itertools.combinations_with_replacement(range(numbers.numel() + 1), 2):
        cuts = [
            tuple(slice(at, at + size) for at, size in zip(*box, strict=True))
            for box in boxes_of(shape, begin, end)
        ]
        assert [n for cut in cuts for n in numbers[cut].flatten().tolist()] == [*range(begin, end)]
        assert len(cuts) <= max(1, 2 * len(shape) - 1)


@on_ranks(2)
def test_files_with_a_remainder_of_either_type_load_into_any_dict(tmp_path):
    def build(layout, seed):
        model = weights(shapes=MATRICES, seed=seed)
        return start(fsdp(model)) if layout == "fsdp" else start(model, layout)

    full = StateDictOptions(full_state_dict=True)
    run = train(build("fsdp", 0), range(3))
    dcp.save({"model": run[0], "opt": run[1].state_dict()}, checkpoint_id=tmp_path / "float16")
    save(train(build(1, 0), range(3)), tmp_path / "int16", "itself")
    for folder, layout in itertools.product(("float16", "int16"), (0, "fsdp")):
        other = train(build(layout, 1), [0])
        plain = {"model": other[0], "opt": other[1].state_dict()}
        dcp.load(plain, checkpoint_id=tmp_path / folder)
        other[1].load_state_dict(plain["opt"])
        assert_same(other, run)

    save(train(build(0, 0), range(3)), tmp_path / "named")
    state = both_dicts(*(other := build("fsdp", 1)), full)
    dcp.load(state, checkpoint_id=tmp_path / "named")
    restore(*other, state, full)
    assert_same(other, run)


@on_ranks(2)
def test_state_that_would_pass_for_another_ranks_is_refused(tmp_path):
    alone, dense, expert = my_group([0], [1]), weights(), weights(seed=1 + rank())
    groups = [
        {"params": [*dense.named_parameters("dense")]},
        {"params": [*expert.named_parameters(f"expert{rank()}")], "data_group": alone},
    ]
    with pytest.raises(ArgumentError, match="experts in a data_group"):
        dcp.save({"opt": halfstep.AdamW(groups, zero=1)}, checkpoint_id=tmp_path)


@on_ranks(4)
def test_stages_are_not_matched_by_position(tmp_path):
    named = [*weights(shapes=MATRICES).named_parameters(f"stage{rank() // 2}")]
    opt = halfstep.AdamW(named, zero=1, parallel=Parallel(data=my_group([0, 1], [2, 3])))
    with pytest.raises(ArgumentError, match="by position"):
        dcp.save({"opt": opt}, checkpoint_id=tmp_path)
