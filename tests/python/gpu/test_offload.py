"""Offload with `gradients`, `overlap` and `path`, and sleep."""

import copy
import gc
import itertools

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import Offload, Zero
from halfstep.distributed.forward_hooks import ForwardHooks
from helpers import BF16, FP16, FP32, differences, same_bits, snapshot
from offloading import MIB, WINDOW, Layers, assert_same, build, every_rule, train
from ranks import GPU, on_ranks, rank

GRADIENTS, BOTH = Offload(gradients=True), Offload(gradients=True, overlap=True)


def pair(device, offload, rule="adamw", dtype=BF16, **options):
    ours, plain = Layers(device, dtype), Layers(device, dtype)
    plain = plain, build(plain, rule, **options)
    return (ours, build(ours, rule, offload=offload, **options)), plain


def is_arriving(tensor):
    return type(tensor).__name__.startswith("Arriving")


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize(
    ("gradients", "overlap", "path"), list(itertools.product((False, True), repeat=3))
)
def test_every_combination_has_the_plain_steps_bits(gpu, gradients, overlap, path, tmp_path):
    offload = Offload(gradients, overlap, tmp_path if path else None)
    scales = [halfstep.DynamicLossScale(init_scale=4.0) for _ in range(2)]
    models = Layers(gpu, FP16), Layers(gpu, FP16)
    ours = models[0], build(models[0], offload=offload, loss_scale=scales[0])
    plain = models[1], build(models[1], loss_scale=scales[1])
    outcomes = train(*ours, range(4), overflow_at=[1])
    assert outcomes == train(*plain, range(4), overflow_at=[1])
    assert [skipped for skipped, _ in outcomes] == [False, True, False, False]
    assert ours[1].report.clip_coef < 0.1
    assert_same(ours[1], plain[1])


@every_rule
def test_every_rule_works_with_all_of_it(gpu, rule, tmp_path):
    logs = {"log_path": tmp_path / "log.jsonl", "log_tensors_every": 2, "norm_type": 3.0}
    ours, plain = pair(gpu, Offload(True, True, tmp_path), rule, **logs)
    assert train(*ours, range(3), overflow_at=[1]) == train(*plain, range(3), overflow_at=[1])
    assert_same(ours[1], plain[1])


@pytest.mark.parametrize("asks_for_sums", [False, True])
def test_micro_batches_add_up_in_float32(gpu, asks_for_sums):
    ours, _ = pair(gpu, BOTH, accumulate_in_fp32=asks_for_sums)
    _, plain = pair(gpu, False, accumulate_in_fp32=True)
    for passes in (3, 1, 2):
        assert train(*ours, [passes], passes=passes) == train(*plain, [passes], passes=passes)
    assert_same(ours[1], plain[1])


def test_a_learning_rate_on_the_gpu_is_read(gpu):
    ours, plain = pair(gpu, BOTH, lr=torch.tensor(0.25, device=gpu))
    for seed in range(2):
        assert train(*ours, [seed]) == train(*plain, [seed])
        ours[1].set_lr(0.125)
    assert_same(ours[1], plain[1])


def first(model):
    return model.layers[0].weight


def divide_one(model):
    first(model).grad.data.div_(4)


def assign(model):
    first(model).grad = first(model).grad * 2


def add_a_pass_after_dividing(model):
    divide_one(model)
    model(77).backward()


def add_by_hand(model):
    first(model).grad += torch.autograd.grad(model(77), first(model))[0]


EDITS = {
    "clip": lambda model: clip_grad_norm_(model.parameters(), 0.5),
    "halfstep's clip": lambda model: halfstep.clip_grad_norm_(model, 0.5),
    "clamp": lambda model: clip_grad_value_(model.parameters(), 0.125),
    "mask": lambda model: first(model).grad[::2].zero_(),
    "zero": lambda model: first(model).grad.zero_(),
    "drop": lambda model: setattr(first(model), "grad", None),
    "divide one": divide_one,
    "assign": assign,
    "add a pass": add_a_pass_after_dividing,
    "add by hand": add_by_hand,
}


@pytest.mark.parametrize("edit", EDITS)
def test_p_grad_tells_the_truth(gpu, edit):
    model, twin = Layers(gpu, FP32), Layers(gpu, FP32)
    opt = halfstep.SGD(model, lr=0.01, momentum=0.9, offload=BOTH)
    plain = torch.optim.SGD(twin.parameters(), lr=0.01, momentum=0.9)
    for seed in range(2):
        for net, optimizer in ((model, opt), (twin, plain)):
            net(seed).backward()
            EDITS[edit](net)
            if net is model:
                seen = [None if p.grad is None else p.grad.clone() for p in net.parameters()]
            else:
                torch.testing.assert_close(seen, [p.grad for p in net.parameters()])
            optimizer.step()
            optimizer.zero_grad(set_to_none=edit != "zero")
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_gradient_outlasts_the_step_and_a_reference_outlasts_zero_grad(gpu):
    seen = []
    for model, opt in pair(gpu, BOTH, dtype=FP32):
        model(0).backward()
        opt.step()
        model(1).backward()  # As in torch, it adds to the last step's.
        kept = first(model).grad
        norms = opt.grad_norms()
        opt.add_param_group({"params": [torch.nn.Parameter(torch.ones(2, device=gpu))]})
        opt.step()
        opt.zero_grad()
        train(model, opt, [2])
        seen.append((kept.clone(), norms, snapshot(opt)))
    assert same_bits(seen[0][0], seen[1][0])
    assert seen[0][1] == seen[1][1]
    assert differences(seen[0][2], seen[1][2]) == []


def keep_positive(param):
    param.grad.clamp_(0)


def test_later_hooks_and_a_second_use_in_one_pass_count(gpu):
    ours, plain = pair(gpu, GRADIENTS, dtype=FP32)
    for model, opt in (ours, plain):
        model.layers[4].weight.register_post_accumulate_grad_hook(keep_positive)
        one = torch.ones((), device=gpu, requires_grad=True)
        again = checkpoint(lambda x, net=model: x * net.layers[0](9), one, use_reentrant=True)
        (model(0) + again).backward()
        opt.step()
    assert_same(ours[1], plain[1])


def test_a_grad_scaler_finds_an_overflow(gpu):
    ours, plain = pair(gpu, BOTH, dtype=FP32)
    for model, opt in (ours, plain):
        scaler = torch.amp.GradScaler(init_scale=4.0)
        for factor in (1, torch.inf, 1):
            scaler.scale(model(0) * factor).backward()
            scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
        assert scaler.get_scale() == 2
    assert_same(ours[1], plain[1])


class Sums(Layers):
    """It has no activations, so the GPU holds only weights and gradients."""

    def forward(self, seed):
        return sum(layer.weight.sum() for layer in self.layers)


def test_the_gpu_holds_only_the_weights_and_the_host_twelve_bytes(gpu):
    layers, size = 16, MIB
    before = allocated()
    model = Sums(gpu, shapes=[(size,)] * layers)
    opt = build(model, offload=Offload(True, True, window_bytes=WINDOW))
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        model(0).backward()
        used = opt.memory()
        opt.step()
        opt.zero_grad()
    opt.wait()
    assert torch.cuda.max_memory_allocated() - before <= 2.1 * layers * size + 2 * size + WINDOW
    assert allocated() - before <= 2.01 * layers * size
    assert used["gradients"] + used["masters"] + used["moments"] == 12 * layers * size
    assert used["buffers"] < WINDOW


READS = {
    "state_dict": lambda model, opt, _: model.state_dict()["layers.4.weight"],
    "old reference": lambda model, opt, held: held["weight"],
    "old reference to state": lambda model, opt, held: held["exp_avg"],
    "state": lambda model, opt, held: opt.state[held["weight"]]["exp_avg_sq"],
    "optimizer's dict": lambda model, opt, _: opt.state_dict()["state"][4]["exp_avg"],
    "moments": lambda model, opt, held: opt.moments(held["weight"])["exp_avg"],
    "master": lambda model, opt, held: opt.master(held["weight"]),
    "copy": lambda model, opt, _: copy.deepcopy(model).layers[4].weight,
    "attribute": lambda model, opt, _: model.layers[4].weight.amax(),
}


def read_right_after_a_step(gpu, read, keeps_views=False):
    """The large first layer keeps the CPU busy, so a read that does not wait is early."""
    found = []
    for offload in (BOTH, False):
        model = Sums(gpu if offload else "cpu", shapes=[(2 * MIB,), (5,), (0,), (7,), (9, 33)])
        opt = build(model, offload=offload)
        train(model, opt, [0])
        opt.wait()
        weight = model.layers[4].weight
        held = {"weight": weight, "exp_avg": opt.state[weight]["exp_avg"]}
        held = {key: tensor.detach() for key, tensor in held.items()} if keeps_views else held
        model(1).backward()
        opt.step()
        found.append(read(model, opt, held).detach().to("cpu", copy=True))
    return same_bits(*found)


@pytest.mark.parametrize("read", READS)
def test_whatever_reads_a_weight_or_the_state_waits(gpu, read):
    assert read_right_after_a_step(gpu, READS[read])


@pytest.mark.parametrize("read", ["old reference", "old reference to state"])
def test_what_has_a_view_has_arrived_when_the_step_returns(gpu, read):
    assert read_right_after_a_step(gpu, READS[read], keeps_views=True)


def test_a_model_that_moves_to_the_gpu_later_waits_too(gpu):
    model = Sums("cpu", shapes=[(MIB,)])
    model.layers[0].weight.data.fill_(1)
    opt = halfstep.SGD(model, lr=0.25, offload=BOTH)
    model.to(gpu)(0).backward()
    opt.step()
    assert is_arriving(next(iter(opt.state)))
    assert model.layers[0].weight[-1] == 0.75


@pytest.mark.parametrize("first_steps", [0, 1])
def test_a_graph_of_the_forward_sees_the_new_weights(gpu, first_steps):
    gc.collect()
    model = Sums(gpu, FP32, shapes=[(MIB,), (4,)])
    model.layers[1].weight.data.fill_(1)
    opt = halfstep.SGD(model, lr=0.25, offload=BOTH)
    train(model, opt, range(first_steps))
    opt.wait()
    graph = torch.cuda.CUDAGraph()
    model.forward = lambda _: model.layers[1].weight.sum()
    with torch.no_grad(), torch.cuda.graph(graph):
        total = model(0)
    del model.forward
    train(model, opt, [0])
    assert not is_arriving(opt.param_groups[0]["params"][1])
    graph.replay()
    assert total == 3 - first_steps


def test_a_pass_that_failed_late_does_not_pass_for_a_zero_grad(gpu):
    (model, opt), _ = pair(gpu, GRADIENTS)
    model(0).backward()
    loss = model(1)
    opt._gradients._end_pass, end = lambda *_, **__: None, opt._gradients._end_pass
    loss.backward()  # Its end is not reported, as when autograd's thread is late with a failure.
    opt._gradients._end_pass = end
    opt.backward(model(2))
    with pytest.raises(halfstep.StepError, match="zero_grad"):
        opt.step()


@pytest.mark.parametrize("edit", ["clamp", "all_reduce"])
@on_ranks(1, GPU)
def test_an_edit_of_all_gradients_has_one_on_the_gpu_at_a_time(edit):
    size = MIB
    model = Sums("cuda", shapes=[(size,)] * 9)
    opt = build(model, offload=Offload(gradients=True, window_bytes=WINDOW), parallel=False)
    model(0).backward()
    assert first(model).grad.norm() == size**0.5
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    if edit == "clamp":
        clip_grad_value_(model.parameters(), 0.5, foreach=True)
    for p in model.parameters() if edit == "all_reduce" else ():
        torch.distributed.all_reduce(p.grad)
    opt.step()
    assert opt.report.grad_norm == (1536 if edit == "clamp" else 3072)
    assert torch.cuda.max_memory_allocated() - before <= WINDOW + 8 * size
    assert allocated() - before < 2 * size


def watch_waits(monkeypatch):
    waits, receive = [], ForwardHooks._receive
    monkeypatch.setattr(ForwardHooks, "_receive", lambda s, i: (waits.append(i), receive(s, i)))
    return waits


def test_a_usual_loop_waits_only_in_forward_and_for_one_layer_at_a_time(gpu, monkeypatch):
    (model, opt), _ = pair(gpu, BOTH)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1)
    train(model, opt, [0])
    model(1).backward()
    opt.step()
    waits = watch_waits(monkeypatch)
    scheduler.step()
    opt.set_lr(0.1)
    opt.zero_grad()
    model.zero_grad()
    assert opt.report.step == 2
    assert waits == []
    assert is_arriving(opt.state[next(iter(opt.state))]["exp_avg"])
    model.layers[1](0)
    assert waits == [1]


@pytest.mark.parametrize("to_file", [False, True])
@pytest.mark.parametrize("rule", ["amsgrad and ema", "8bit", "muon", "schedule-free"])
def test_sleep_gives_back_the_states_memory_and_a_step_wakes(gpu, rule, to_file, tmp_path):
    shapes = ((70, 61), (70_000,))
    model, twin = Layers(gpu, shapes=shapes), Layers(gpu, shapes=shapes)
    plain = build(twin, rule)
    train(twin, plain, range(2))
    before = allocated()
    opt = build(model, rule)
    train(model, opt, [0])
    state = sum(opt.memory().get(key, 0) for key in ("masters", "moments", "ema"))
    assert allocated() - before > state > 2**17
    opt.sleep(tmp_path if to_file else None)
    assert allocated() - before < 2**16  # The step's tables stay.
    assert all(t.is_cpu for entry in opt.state.values() for t in dict(entry).values())
    train(model, opt, [1])
    assert allocated() - before > state
    assert_same(opt, plain)


def test_it_saves_and_loads_while_asleep(gpu, tmp_path):
    (model, opt), plain = pair(gpu, False, "amsgrad and ema")
    train(model, opt, [0])
    train(*plain, range(2))
    opt.sleep()
    halfstep.save(tmp_path, opt, model)
    for load in ("checkpoint", "dict"):
        resumed = Layers(gpu)
        fresh = build(resumed, "amsgrad and ema")
        fresh.sleep()
        if load == "dict":
            resumed.load_state_dict(model.state_dict())
            fresh.load_state_dict(opt.state_dict())
        else:
            halfstep.load(tmp_path, fresh, resumed)
        assert fresh.state[first(resumed)]["ema_weight"].is_cpu
        assert same_bits(fresh.master(first(resumed)), opt.master(first(model)))
        fresh.wake()
        assert fresh.state[first(resumed)]["ema_weight"].is_cuda
        train(resumed, fresh, [1])
        assert_same(fresh, plain[1])


def clip_and_divide(model):
    clip_grad_norm_(model.parameters(), 0.5)
    divide_one(model)
    assert first(model).grad.abs().max().is_cuda


@pytest.mark.parametrize("zero", [1, 2, Zero(2, overlap_gather=True)], ids=str)
@on_ranks(2, GPU)
def test_under_zero(zero, tmp_path):
    ours, plain = pair("cuda", Offload(True, True, tmp_path), zero=zero)
    seeds = [seed + 5 * rank() for seed in range(4)]
    for between, passes in ((lambda _: None, 2), (clip_and_divide, 1)):
        how = {"overflow_at": [6], "passes": passes, "between": between}
        assert train(*ours, seeds, **how) == train(*plain, seeds, **how)
        awake = allocated()
        for _, opt in (ours, plain):
            opt.sleep()
        assert allocated() < awake
        assert plain[1].memory()["gradients"] == 0
    assert_same(ours[1], plain[1])


@on_ranks(2, GPU)
def test_under_ddp_the_gradients_leave_at_the_step():
    runs = []
    for offload in (BOTH, False):
        model = Layers("cuda", shapes=((70, 61), (5,)))
        opt = build(model, offload=offload)
        runs.append((train(DistributedDataParallel(model), opt, [rank(), 2 + rank()]), opt))
    assert runs[0][0] == runs[1][0]
    assert_same(runs[0][1], runs[1][1])


@on_ranks(2, GPU)
def test_under_fsdp2_gradients_leave_in_backward_and_the_update_overlaps(tmp_path):
    def sharded(offload):
        model = Layers("cuda", shapes=((70, 61), (5,), (9, 33)))
        for module in (*model.layers[:2], model):
            fully_shard(module)
        return model, build(model, offload=offload, accumulate_in_fp32=not offload)

    def local(model, opt):
        return {key: getattr(t, "_local_tensor", t) for key, t in snapshot(opt).items()}

    def check_offloaded(model):
        assert all(p.grad._local_tensor.gradient.on_host for p in model.parameters())

    ours, plain = sharded(Offload(True, True, tmp_path)), sharded(False)
    params, seeds = list(ours[0].parameters()), [seed + 5 * rank() for seed in range(3)]
    how = {"overflow_at": [6], "passes": 2}
    assert train(*ours, seeds, between=check_offloaded, **how) == train(*plain, seeds, **how)
    assert all(map(is_arriving, params))
    assert same_bits(params[2].full_tensor(), plain[0].layers[2].weight.full_tensor())
    assert not is_arriving(params[2])
    resumed = sharded(BOTH)
    weights, state = get_state_dict(*ours)
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state)
    assert train(*resumed, [9], passes=2) == train(*plain, [9], passes=2)
    assert differences(local(*resumed), local(*plain)) == []
