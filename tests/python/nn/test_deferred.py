"""Deferred weight gradients, against autograd in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.nn import DeferredLinear, GradientQueue
from helpers import BF16, FP32, FP64, close_to, exact_norm, make_model, model_loss, noise, wide


def deferred(model, queue, **keywords):
    for index in (0, 2):
        model[index] = DeferredLinear.sharing(model[index], queue=queue, **keywords)
    return model


def gradient(param):
    return getattr(param, "main_grad", param.grad)


def assert_same_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(gradient(ours), theirs.grad, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("limit", [0, 1, 3, 16])
@pytest.mark.parametrize("micro_batches", [0, 1, 2, 8])
def test_the_gradients_are_autograds(device, micro_batches, limit):
    queue, reference = GradientQueue(limit), make_model(FP64, device)
    model = deferred(make_model(FP64, device), queue)
    for seed in range(micro_batches):
        for each in (model, reference):
            each(noise((5, 4, 6), seed).to(device, FP64)).square().sum().backward()
    assert len(queue) == min(limit, 2 * micro_batches)
    assert queue.drain(1) + queue.drain() == min(limit, 2 * micro_batches)
    assert model[0].weight.grad is None
    assert_same_gradients(model, reference)


def test_backward_gives_the_inputs_gradient_and_leaves_the_weights():
    layer = DeferredLinear(3, 2, queue=GradientQueue())
    x = torch.ones(3, requires_grad=True)
    layer(x).relu_().add(layer(x)).sum().backward()
    assert x.grad.any()
    assert not layer.weight.main_grad.any()


@pytest.mark.parametrize(("choice", "dtype", "total"), [(FP32, FP32, 300), (None, BF16, 256)])
def test_the_main_gradient_has_the_chosen_type(device, choice, dtype, total):
    layer = DeferredLinear(1, 1, False, device, BF16, queue=GradientQueue(), main_grad_dtype=choice)
    for _ in range(300):
        layer(torch.ones(1, 1, dtype=BF16, device=device)).sum().backward()
    layer.queue.drain()
    assert (layer.weight.main_grad.dtype, layer.weight.main_grad.item()) == (dtype, total)


def tied(defer):
    torch.manual_seed(0)
    table, head = nn.Embedding(7, 4, dtype=FP64), nn.Linear(4, 7, bias=False)
    head.weight = table.weight
    return nn.Sequential(
        table, DeferredLinear.sharing(table, queue=GradientQueue()) if defer else head
    )


@pytest.mark.parametrize("options", [{}, {"accumulate_in_fp32": True}, {"zero": 2}, "wrap"])
def test_a_step_drains_the_queue_and_uses_the_sums_up(options):
    model, reference = tied(True), tied(False)
    if options == "wrap":
        opt = halfstep.wrap(torch.optim.SGD(model.parameters(), lr=0.01))
    else:
        opt = halfstep.SGD(model, lr=0.01, **options)
    plain = torch.optim.SGD(reference.parameters(), lr=0.01)
    for _ in range(3):
        for each in (model, reference):
            each.zero_grad()
            for tokens in torch.tensor([[1, 2], [2, 6]]):
                each(tokens).square().mean().backward()
        opt.step()
        plain.step()
        assert opt.report.grad_norm == close_to(exact_norm([reference[0].weight.grad]))
    torch.testing.assert_close(model[0].weight, reference[0].weight, rtol=1e-12, atol=0)


def test_other_readers_of_the_gradients_drain_it_too():
    model, reference = tied(True), tied(False)
    opt = halfstep.SGD(model)
    for read in (
        lambda: opt.grad_norms()["0.weight"],
        lambda: halfstep.clip_grad_norm_(model, 1e9),
    ):
        for each in (model, reference):
            each(torch.tensor([1])).sum().backward()
        assert float(read()) == close_to(exact_norm([reference[0].weight.grad]))


def test_zero_grad_drops_what_is_queued_and_zeroes_the_callers_buffer():
    model = deferred(make_model(FP32, "cpu"), queue := GradientQueue(1))
    own = model[2].weight.main_grad = torch.zeros(2, 9)
    opt = halfstep.SGD(model)
    model_loss(model).backward()
    assert own.any()
    opt.zero_grad()
    assert (len(queue), own.any(), model[2].weight.main_grad is own) == (0, False, True)
    assert not hasattr(model[0].weight, "main_grad")


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_works_under_activation_checkpointing_and_in_a_copy(reentrant):
    model = copy.deepcopy(deferred(make_model(FP64, "cpu"), GradientQueue()))
    reference = make_model(FP64, "cpu")
    x = noise((4, 6), 0).double().requires_grad_()
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    reference(x).sum().backward()
    halfstep.SGD(model).grad_norms()
    assert_same_gradients(model, reference)


def test_under_autocast_the_weight_stays_wide():
    layer, x = DeferredLinear(6, 2, queue=GradientQueue()), noise((4, 6), 0)
    with torch.autocast("cpu"):
        output = layer(x)
        output.sum().backward()
        layer.queue.drain()
    assert (output.dtype, layer.bias.grad.dtype) == (BF16, FP32)
    assert torch.allclose(wide(layer.weight.main_grad[0]), wide(x.to(BF16)).sum(0), rtol=1e-6)


def test_autograd_grad_queues_nothing():
    layer, x = DeferredLinear(3, 2, queue=GradientQueue()), torch.ones(3, requires_grad=True)
    torch.autograd.grad(layer(x).sum(), x)
    (of_weight,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    assert torch.equal(of_weight, torch.ones(2, 3))
    assert len(layer.queue) == 0


def test_buffers_may_be_used_again_while_their_values_are_queued():
    layer, x, gradient = DeferredLinear(1, 1, queue=GradientQueue()), torch.ones(1), torch.ones(1)
    for value in (1, 10):
        layer(x.fill_(value)).backward(gradient.fill_(value))
    layer.queue.drain()
    assert layer.weight.main_grad.item() == 101


def test_what_would_lose_the_gradient_is_refused():
    layer, x = DeferredLinear(3, 2, queue=GradientQueue()), torch.ones(3, requires_grad=True)
    with pytest.raises(halfstep.StepError, match="second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    layer(x).sum().backward()
    with pytest.raises(halfstep.StepError, match="SGD does not read"):
        torch.optim.SGD(layer.parameters()).step()


def test_bad_arguments_are_named():
    with pytest.raises(halfstep.ArgumentError, match="limit"):
        GradientQueue(-1)
    with pytest.raises(halfstep.ArgumentError, match="count"):
        GradientQueue().drain(-1)
    with pytest.raises(halfstep.ArgumentTypeError, match="queue"):
        DeferredLinear(1, 1, queue=None)
