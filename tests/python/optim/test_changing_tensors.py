"""A step sees each change to a tensor, whether it reads torch's objects itself or asks torch."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import halfstep
from halfstep import _native
from halfstep._torch import tensor_internals
from halfstep.optim import engine


def internals_with(**changed):
    return SimpleNamespace(**vars(tensor_internals) | changed)


@pytest.fixture(params=["direct", "asking"])
def route(request, monkeypatch):
    if request.param == "asking":
        unknown = _native.TensorMemory(internals_with(address_of=id))
        monkeypatch.setattr(engine._Host, "memory", unknown)


def test_this_torchs_layout_is_known():
    """Otherwise all is right, but steps over many small tensors take three times as long."""
    assert engine._Host.memory.is_known()


@pytest.mark.parametrize(
    "changed",
    [
        {"address_of": id},
        {"address_of": lambda _: "no number"},
        {"lazy_clone": torch.clone},
        {"lazy_clone": None},
        {"version_of": lambda tensor: tensor._version + 1},
    ],
    ids=lambda changed: next(iter(changed)),
)
def test_a_layout_that_torch_does_not_confirm_is_not_used(changed):
    assert not _native.TensorMemory(internals_with(**changed)).is_known()


def values(like, start=1):
    return torch.arange(start, start + like.numel(), dtype=like.dtype).cos().view(like.shape)


def swap_data(tensor):
    tensor.data = values(tensor).abs()


def set_storage(tensor):
    tensor.set_(values(tensor).abs())


def move_in_storage(tensor):
    tensor.as_strided_(tensor.shape, tensor.stride(), tensor.storage_offset() + 1)


def transpose(tensor):
    tensor.transpose_(-1, -2)


def move_storage(tensor):
    tensor.share_memory_().mul_(2)


def swap_contents(tensor):
    other = values(tensor).abs()
    other = nn.Parameter(other) if tensor.requires_grad else other
    other.grad = tensor.grad
    torch.utils.swap_tensors(tensor, other)


def negate_lazily(param):
    param.grad = torch._neg_view(param.grad)


def replace_gradient(param):
    param.grad = values(param, 7)


def gradient_from_backward(param):
    param.grad = None
    with torch.enable_grad():
        param.square().sum().backward()


def drop_gradient(param):
    param.grad = None


def on(part, change):
    def apply(param, opt):
        change(opt.state[param][part] if part == "exp_avg" else getattr(param, part, param))

    return pytest.param(apply, id=f"{part}-{change.__name__}")


IN_PLACE = [swap_data, set_storage, transpose, move_storage]
OF_GRAD = [negate_lazily, replace_gradient, gradient_from_backward, drop_gradient]
CHANGES = [
    *(on(part, change) for part in ("weight", "grad", "exp_avg") for change in IN_PLACE),
    *(on(part, move_in_storage) for part in ("weight", "grad")),
    *(on("weight", change) for change in (swap_contents, *OF_GRAD)),
]


def with_room(shape, start):
    """A tensor whose storage has some more elements."""
    count = torch.Size(shape).numel()
    return values(torch.empty(count + 2, dtype=torch.float64), start)[:count].view(shape).detach()


def changed_twice(kind, change, shape):
    params = [nn.Parameter(with_room(shape, index)) for index in range(3)]
    for index, param in enumerate(params):
        param.grad = with_room(shape, 10 + index)
    opt = kind(params, lr=0.1)
    for step in range(7):
        if step in (3, 5):
            with torch.no_grad():
                change(params[1], opt)
        opt.step()
    return params, [opt.state[param]["exp_avg"] for param in params]


# torch keeps the sizes of more than five dimensions elsewhere.
@pytest.mark.parametrize("shape", [(3, 3), (2, 1, 1, 1, 3, 3)], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_acts_as_in_torch(route, change, shape):
    ours, torchs = (changed_twice(k, change, shape) for k in (halfstep.AdamW, torch.optim.AdamW))
    torch.testing.assert_close(ours, torchs, rtol=1e-12, atol=1e-14)


def stepped(count=1):
    params = [nn.Parameter(torch.zeros(4)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(4)
    opt = halfstep.SGD(params, lr=1.0, momentum=0.5)
    for _ in range(3):
        opt.step()
    return params, opt


def test_a_clone_that_is_copied_on_write_keeps_its_values(route):
    (param,), opt = stepped()
    clone, before = param.detach()._lazy_clone(), param.detach().clone()
    opt.step()
    assert torch.equal(clone, before)
    assert torch.equal(param, before - 1.875)


@pytest.mark.parametrize("index", [0, 1234, 2999])
def test_one_changed_moment_is_found_among_many(route, set_threads, index):
    set_threads(2)
    params, opt = stepped(3000)
    opt.state[params[index]]["momentum_buffer"].data = torch.zeros(4)
    opt.step()
    expected = torch.full((3000, 4), -6.125)
    expected[index] = -5.25
    assert torch.equal(torch.stack(params), expected)


def test_a_step_increments_the_version_of_what_it_writes(route):
    class Subclass(nn.Parameter):
        pass

    params = [kind(torch.zeros(4)) for kind in (nn.Parameter, Subclass, nn.Parameter)]
    opt = halfstep.SGD(params, lr=1.0)
    for param in params[:2]:
        param.grad = torch.ones(4)
    for step in range(1, 4):
        opt.step()
        assert [param._version for param in params] == [step, step, 0]


def test_a_function_mode_decides_what_grad_is(route):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function == torch.Tensor.grad.__get__ else result

    (param,), opt = stepped()
    with Doubling():
        opt.step()
    assert param.tolist() == [-7.125] * 4


def test_a_patched_property_decides_what_grad_is(route, monkeypatch):
    (param,), opt = stepped()
    monkeypatch.setattr(nn.Parameter, "grad", property(lambda _: torch.full((4,), 2.0)))
    opt.step()
    assert param.tolist() == [-7.125] * 4
