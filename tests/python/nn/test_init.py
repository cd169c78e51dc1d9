"""Initial values: their distribution, and what they depend on."""

import math

import pytest
import torch

import halfstep
from halfstep.nn import normal_, scaled_normal_
from helpers import FP32, FP64, NAN, same_bits


def drawn(shape=(1000,), dtype=FP32, device="cpu", sigma=1.0, **keywords):
    tensor = torch.empty(shape, dtype=dtype, device=device)
    return normal_(tensor, sigma, **{"name": "w", **keywords})


def mixed(x):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


def test_the_values_are_box_and_mullers_of_splitmix64():
    name = 0xCBF29CE484222325
    name = (name ^ ord("w")) * 0x100000001B3 % 2**64
    key = mixed(mixed(mixed(5) ^ name ^ name >> 32))
    for index, value in enumerate(drawn(seed=5).tolist()):
        high, low = divmod(mixed((key + index * 0x9E3779B97F4A7C15) % 2**64), 2**32)
        angle = math.pi * (low - 2**32 * (low >= 2**31) + 0.5) / 2**32
        radius = math.sqrt(-2 * math.log((high // 2 + 0.5) / 2**31))
        assert value == pytest.approx(radius * math.sin(angle), abs=2e-6)


@pytest.mark.parametrize("seed", [0, 1, -1])
def test_the_distribution_is_normal(device, seed):
    count = 2_000_000
    x = drawn((count,), device=device, sigma=0.02, seed=seed).to("cpu", FP64) / 0.02
    # Kolmogorov and Smirnov's, and Jarque and Bera's, each at a level of 0.1 %.
    gap = torch.special.ndtr(x.sort().values) - (torch.arange(count, dtype=FP64) + 0.5) / count
    assert gap.abs().max() * math.sqrt(count) < 1.95
    z = (x - x.mean()) / x.std()
    assert count / 6 * ((z**3).mean() ** 2 + ((z**4).mean() - 3) ** 2 / 4) < 13.8
    tail = count * math.erfc(4 / math.sqrt(2))
    assert abs((x.abs() > 4).sum() - tail) < 4 * math.sqrt(tail)
    others = [x.roll(1), x.roll(1024), drawn((count,), name="v", seed=seed)]
    for other in [*others, drawn((count,), seed=seed + 1)]:
        assert abs((x * other).mean()) < 4 / math.sqrt(count)


def test_types_strides_and_threads_change_no_value(device, dtype, set_threads):
    set_threads(1)
    expected = drawn((300, 333)).to(device, dtype)
    set_threads(2)
    before = torch.get_rng_state()
    param = torch.nn.Parameter(torch.empty(333, 300, dtype=dtype, device=device).t())
    assert normal_(param, 1.0, name="_orig_mod.w") is param
    assert same_bits(param, expected)
    assert param._version > 0
    assert torch.equal(before, torch.get_rng_state())


def test_a_placed_part_is_that_part_of_the_whole():
    whole = drawn((12, 10))
    for shape, where, expected in [
        ((12, 3), {"offset": (0, 4)}, whole[:, 4:7]),
        ((6, 10), {"offset": (2, 0), "stride": (0, 3)}, whole.view(3, 4, 10)[:, 2:].flatten(0, 1)),
        ((25,), {"flat_range": (7, 32)}, whole.flatten()[7:32]),
    ]:
        part = halfstep.place(torch.empty(shape), name="w", global_shape=(12, 10), **where)
        assert same_bits(normal_(part, 1.0), expected)


@pytest.mark.parametrize(("keywords", "divisor"), [({}, 4), ({"multiplier": 0.5}, 2)])
def test_the_scaled_form_divides_sigma(keywords, divisor):
    assert same_bits(
        scaled_normal_(torch.empty(1000), 1, 8, name="w", **keywords), drawn() / divisor
    )


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda t: normal_(t, 1.0), "name"),
        (lambda t: normal_(t, -1.0, name="w"), "sigma"),
        (lambda t: normal_(t, NAN, name="w"), "sigma"),
        (lambda t: normal_(t, 1.0, name="w", seed=0.5), "seed"),
        (lambda t: normal_(t.int(), 1.0, name="w"), "int32"),
        (lambda t: normal_(t.to("meta"), 1.0, name="w"), "meta"),
        (lambda t: normal_(t.expand(2, 3), 1.0, name="w"), "expanded"),
        (lambda t: scaled_normal_(t, 1.0, 0, name="w"), "layers"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, word):
    tensor = torch.zeros(3)
    with pytest.raises(halfstep.Error, match=word):
        call(tensor)
    assert not tensor.any()
