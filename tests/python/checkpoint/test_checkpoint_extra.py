"""`extra`: plain values and tensors come back as they were, and nothing else goes in."""

import random
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

import halfstep
from checkpoints import Run, contents_of, program, raw
from halfstep.optim.contents import STORED_AS
from helpers import DTYPES, INF, NAN


@pytest.fixture
def round_trip(tmp_path):
    def run(extra):
        halfstep.save(tmp_path, None, extra=extra)
        return halfstep.load(tmp_path, None)

    return run


@pytest.mark.parametrize(
    "value",
    [
        0,
        False,
        {},
        [None, True, 1, 1.0, -0.0, 0.1 + 0.2, 2**200, INF, NAN, "ü\0\ud800", b"\xff\0"],
        {1: "a", "1": "b", (1, 2): {None: ()}, 0.5: {3}, b"": frozenset([4])},
        [Counter({30: 1, 80: 2}), OrderedDict(b=1, a=2), torch.bfloat16],
        ["tensor", ["dict", "per_rank"], {"json": "list"}],
    ],
    ids=range(7),
)
def test_plain_values_keep_their_types(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


def test_tensors_of_every_type_and_form_come_back_on_the_host(round_trip, device):
    values = torch.arange(12.0, device=device).view(3, 4)
    tensors = [values.to(dtype) for dtype in (*DTYPES, *STORED_AS)]
    tensors += [values.t(), values[1, 2], values[:0], values[0].expand(2, 4), values[:1, 1]]
    tensors += [(values * 1j).conj(), values.clone().requires_grad_(), (values * 1j)[:1, 1]]
    back = round_trip(tensors)
    assert list(map(raw, back)) == list(map(raw, tensors))
    assert not any(tensor.is_cuda or tensor.requires_grad for tensor in back)


def test_tensors_under_long_keys_that_begin_alike_stay_apart(round_trip):
    extra = {5000 * "é" + str(i): torch.tensor(i) for i in range(3)}
    assert round_trip(extra) == extra


def test_random_states_go_on_where_they_were(round_trip):
    plain, legacy, generator = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    tensors = torch.Generator().manual_seed(4)

    def draw():
        drawn = torch.rand((), generator=tensors).item()
        return plain.random(), legacy.rand(), generator.random(), drawn

    states = [plain.getstate(), legacy.get_state(), generator.bit_generator.state]
    back = round_trip([*states, halfstep.PerRank(tensors.get_state())])
    expected = draw()
    plain.setstate(back[0])
    legacy.set_state(back[1])
    generator.bit_generator.state = back[2]
    tensors.set_state(back[3])
    assert draw() == expected


def test_numpy_values_come_back_in_any_byte_order(round_trip):
    values = np.arange(6).reshape(2, 3)
    arrays = [values[::-1], values.astype(">f4"), np.array(2.5)]
    *back, scalar = round_trip([*arrays, np.float32(0.5)])
    assert [array.tolist() for array in back] == [array.tolist() for array in arrays]
    assert scalar == 0.5


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (print, r"extra\['a'\]\[0\] is a .*state_dict\(\)"),
        (torch.eye(2).to_sparse(), r"extra\['a'\]\[0\] must be a plain dense tensor"),
        (torch.zeros(2, dtype=torch.complex128), r"extra\['a'\]\[0\].*complex128"),
        (torch.zeros(2, device="meta"), r"extra\['a'\]\[0\].*meta"),
        (circular(), "contains itself"),
    ],
    ids=["object", "sparse", "complex128", "meta", "circular"],
)
def test_what_cannot_be_kept_is_named_and_the_old_checkpoint_stays(tmp_path, value, message):
    run = Run()
    run.save(tmp_path)
    before = contents_of(tmp_path)
    with pytest.raises(halfstep.Error, match=message):
        run.save(tmp_path, extra={"a": [value]})
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize(
    "name", [n for n in ("e4m3fnuz", "e5m2fnuz", "e8m0fnu") if hasattr(torch, f"float8_{n}")]
)
def test_rarer_float8_types_are_stored_as_the_safetensors_package_reads_them(name, tmp_path):
    model, other = (torch.nn.Module() for _ in range(2))
    values = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{name}"))
    model.register_buffer("scales", values)
    other.register_buffer("scales", torch.empty_like(values))
    halfstep.save(tmp_path / "run", None, model)
    halfstep.load(tmp_path / "run", None, other)
    program("export", tmp_path / "run", tmp_path / "model.safetensors")
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")["scales"]
    assert raw(other.scales) == raw(exported) == raw(values)
