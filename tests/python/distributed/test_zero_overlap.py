"""With overlap_gather, every reader gets the new weights, though they arrive only when awaited."""

import copy
import io

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from helpers import differences, same_bits
from ranks import device_type, on_ranks, rank
from sharded import STAGES, Pair, Wire, alone, sharded, whole_run

OVERLAP = {"overlap_gather": True, "bucket_bytes": 1024}
WIDTH = 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2)  # It never calls its out_proj.

    def forward(self, x):
        return x + self.attention(x, x, x)[0]


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(400, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 400, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return F.linear(x, self.head.weight).square().mean()  # As fused losses do.


def tokens(seed):
    return torch.randint(400, (3, 2), generator=torch.Generator().manual_seed(seed))


def only_queues():
    """On a GPU the host queues the whole gather, and a stream of its own makes that late."""
    return device_type() == "cuda"


def step(pair, wire, seed=0, run=None):
    """Leaves weights on their way."""
    ours, theirs = (run or pair.model)(tokens(seed)), pair.twin(tokens(seed))
    assert same_bits(ours, theirs)
    ours.backward()
    theirs.backward()
    pair.step()
    assert wire.in_flight > 0 or only_queues()


def same_weights(ours, twin):
    return differences(dict(ours), twin.state_dict()) == []


@on_ranks(2)
def test_forward_gets_the_new_weights_and_each_block_waits_for_its_own_alone():
    wire = Wire(late=True)
    for stage in STAGES:
        for tied in (False, True):
            pair = Pair(stage, Model(tied), zero=OVERLAP)
            waiting = []
            for module in (pair.model.embed, *pair.model.blocks):
                module.register_forward_hook(lambda *_, w=waiting: w.append(wire.in_flight))
            for seed in range(3):
                waiting.clear()
                step(pair, wire, seed)
            assert waiting[0] > waiting[1] > waiting[2] or only_queues()
            pair.assert_same()


@on_ranks(2)
def test_every_way_of_reading_the_weights_waits(tmp_path):
    wire = Wire(late=True)
    pair = Pair(2, Model(), zero=OVERLAP)
    model, opt = pair.model, pair.opt
    held = dict(model.named_parameters())

    def pickled():
        file = io.BytesIO()
        torch.save(model, file)
        file.seek(0)
        return torch.load(file, weights_only=False).state_dict()

    def as_safetensors():
        path = tmp_path / f"{rank()}.safetensors"
        safetensors.torch.save_model(model, path)
        return safetensors.torch.load_file(path)

    def after(call):
        return lambda: (call(), held)[1]

    for read in (
        lambda: held,
        lambda: copy.deepcopy(held),
        lambda: {name: param.data for name, param in held.items()},
        lambda: dict(zip(held, torch._foreach_mul([*held.values()], 1), strict=True)),
        after(opt.wait),
        after(opt.state_dict),
        after(opt.step),
        model.state_dict,
        model.named_parameters,
        lambda: {name: model.get_parameter(name).clone() for name in held},
        lambda: copy.deepcopy(model).state_dict(),
        pickled,
        as_safetensors,
    ):
        step(pair, wire)
        assert same_weights(read(), pair.twin)

    step(pair, wire)
    assert same_bits(opt.master(held["head.weight"]), pair.single.master(pair.twin.head.weight))

    step(pair, wire)
    for module in (model, pair.twin):  # What arrives late must not overwrite an edit.
        module.load_state_dict(Model().state_dict())
    step(pair, wire)
    if rank() == 0:
        assert same_weights(model.state_dict(), pair.twin)
        opt.state_dict()
    dist.barrier()

    step(pair, wire)
    del pair.opt, opt, read
    assert same_weights(held, pair.twin)


@on_ranks(2)
def test_views_edits_and_compiled_functions_from_before_the_step_meet_the_new_weights():
    wire = Wire(late=True)
    pair = Pair(2, Model(), zero=OVERLAP)
    table, head = pair.model.embed.weight, pair.model.head.weight
    view, doubled = table.detach()[1:], torch.compile(lambda: head * 2, backend="eager")
    for seed in range(2):
        step(pair, wire, seed)
        assert same_bits(view, pair.twin.embed.weight[1:])
        assert same_bits(doubled(), pair.twin.head.weight * 2)
    step(pair, wire)
    with torch.no_grad():
        for weight in (head, pair.twin.head.weight):
            weight.clamp_(-0.01, 0.01)
    pair.assert_same()
    assert {type(param) for param in pair.opt.param_groups[0]["params"]} == {nn.Parameter}


@on_ranks(2)
def test_the_last_weights_arrive_after_the_process_group_is_destroyed():
    pair = Pair(2, Model(), zero=OVERLAP)
    step(pair, Wire(late=True))
    dist.destroy_process_group()
    assert same_weights(pair.model.state_dict(), pair.twin)


@on_ranks(2)
def test_compiled_code_waits_and_compiled_layers_keep_the_overlap():
    wire, graphs, waiting = Wire(late=True), [], []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    for part in ("model", "forward", "layers"):
        torch.compiler.reset()
        graphs.clear()
        pair = Pair(2, Model(), zero=OVERLAP)
        model = run = pair.model
        if part == "layers":
            model.blocks[1].register_forward_pre_hook(
                torch.compiler.disable(lambda *_: waiting.append(wire.in_flight))
            )
            for block in model.blocks:
                block.compile(**options)
        else:
            run = torch.compile(model if part == "model" else model.forward, **options)
        counts = []
        for seed in range(3):
            step(pair, wire, seed, run)
            counts.append(len(graphs))
        assert counts[0] == counts[2] > 0
        pair.assert_same()
    assert waiting[-1] > 0 or only_queues()


@on_ranks(2)
def test_two_optimizers_on_one_model_and_a_weight_outside_it():
    wire = Wire(late=True)
    runs = []
    for make in (lambda *a, **k: sharded(*a, 1, zero=OVERLAP, **k), alone):
        model, loose = Model(), nn.Parameter(torch.ones(9000))
        parts = ([loose, *model.blocks.parameters()], [model.embed.weight, model.head.weight])
        opts = [make(part, model=model) for part in parts]
        for seed in range(2):
            (model(tokens(seed)) * loose.mean()).backward()
            for opt in opts:
                opt.step()
                opt.zero_grad()
        assert (wire.in_flight > 0) == (not runs) or only_queues()
        weights = {"loose": loose.clone(), **copy.deepcopy(model.state_dict())}
        runs.append((weights, whole_run(model, opts[0])))
    for ours, theirs in zip(*runs, strict=True):
        assert differences(ours, theirs) == []
