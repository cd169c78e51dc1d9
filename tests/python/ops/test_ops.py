"""halfstep.ops gives what torch or float64 would, on any list of tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import halfstep
from halfstep import ArgumentError, ArgumentTypeError, ops
from helpers import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    FP64,
    INF,
    NAN,
    close_to,
    exact_norm,
    noise,
    norm_tolerance,
    same_bits,
)
from rules import complex_noise


def assorted(dtype, device, seed=0):
    """A scalar, nothing, blocks with a tail, and three that are not dense or not row-major."""
    a, b, c, d, e, f = (
        noise(shape, seed + i).to(device, dtype)
        for i, shape in enumerate([(), (0, 3), (9001,), (71, 67), (40, 300), (2, 3, 4, 5)])
    )
    return [a, b, c[1:], d.t(), e[::3, 5::2], f.to(memory_format=torch.channels_last)]


def mixed(device):
    return [tensor for dtype in DTYPES for tensor in assorted(dtype, device)]


def scaled(tensor, factor, dtype):
    return (tensor.to(FP64 if FP64 in (tensor.dtype, dtype) else FP32) * factor).to(dtype)


# Norms and the overflow check


@pytest.mark.parametrize("p", [1, 2, 3.5, INF])
def test_norms_are_those_of_float64(device, p):
    tensors = [*mixed(device), torch.ones(3, device=device).expand(5, 3)]
    total, each = ops.total_norm(iter(tensors), p), ops.total_norm(tensors, p, per_tensor=True)
    assert (total.shape, total.dtype, total.device) == ((), FP64, tensors[0].device)
    assert total.item() == close_to(exact_norm(tensors, p), norm_tolerance(p))
    assert each.tolist() == close_to([exact_norm([t], p) for t in tensors], norm_tolerance(p))


@pytest.mark.parametrize("p", [1, 2, 3, "inf"])
def test_a_norm_may_be_built_up_over_several_calls(device, p):
    tensors, norm = [t * 2**i for i, t in enumerate(assorted(BF16, device))], ops.RunningNorm(p)
    assert norm.value == 0
    for tensor in reversed(tensors):
        norm.add(tensor).add([])
    assert float(norm) == close_to(ops.total_norm(tensors, p).item(), 1e-6 if p == 3 else 0)


def test_no_tensors_have_a_norm_of_zero_and_are_finite():
    for tensors in ([], [torch.empty(0)]):
        assert ops.total_norm(tensors).item() == 0
        assert ops.total_norm(tensors, per_tensor=True).tolist() == [0] * len(tensors)
        assert not ops.has_non_finite(tensors)
        ops.scale_(tensors, 2.0)
        ops.copy_(tensors, tensors)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_one_non_finite_element_is_found_wherever_it_is(device, value):
    tensors = mixed(device)
    assert not ops.has_non_finite(tensors)
    for index, tensor in enumerate(tensors):
        if tensor.numel() > 0:
            tensor[(-1,) * tensor.dim()] = value
            assert ops.has_non_finite(tensors)
            assert ops.total_norm(tensors).item() == pytest.approx(abs(value), nan_ok=True)
            each = ops.total_norm(tensors, per_tensor=True)
            assert (~each.isfinite()).nonzero().tolist() == [[index]]
            tensor[(-1,) * tensor.dim()] = 0


def test_huge_values_and_gaps_between_elements_are_not_taken_for_an_overflow(device):
    largest = [torch.full((99,), torch.finfo(t).max, dtype=t, device=device) for t in DTYPES]
    assert not ops.has_non_finite([*largest, torch.tensor([1, NAN, 2], device=device)[::2]])
    assert ops.total_norm(largest[:3]).item() == close_to(exact_norm(largest[:3]))


def test_complex_tensors_count_both_parts(device):
    z = complex_noise((5, 7), 0).to(device)
    tensors = [z, z.t().conj(), z.conj().imag, z[0, 0].to(torch.complex128)]
    expected = [exact_norm([t.to(torch.complex128).abs()]) for t in tensors]
    assert ops.total_norm(tensors, per_tensor=True).tolist() == close_to(expected)
    z[1, 1] = complex(0, INF)
    assert ops.has_non_finite(z)
    for per_tensor in (False, True):
        with pytest.raises(ArgumentError, match="complex"):
            ops.total_norm(z, 1, per_tensor=per_tensor)


def test_bits_depend_on_neither_instruction_set_nor_threads(monkeypatch, set_threads):
    def run():
        tensors = [*mixed("cpu"), noise((150_001,), 0)]
        ops.scale_(tensors, 1 / 3)
        return ops.total_norm(tensors).item(), ops.flatten(tensors, BF16)

    norm, flat = run()
    set_threads(3)
    for isa in halfstep.backends()["cpu_available"]:
        monkeypatch.setenv("HALFSTEP_ISA", isa)
        with ThreadPoolExecutor(1) as pool:  # A thread reads the variable on its first call.
            other_norm, other_flat = pool.submit(run).result()
        assert other_norm == norm
        assert same_bits(other_flat, flat)


# Scaling and copying


@pytest.mark.parametrize("factor", [0.3, -2.0, 0.0, 2.0**15, torch.tensor([0.5])], ids=str)
def test_scaling_rounds_once_to_nearest(device, factor):
    tensors = mixed(device)
    expected = [scaled(t, float(factor), t.dtype) for t in tensors]
    ops.scale_(tensors, factor)
    assert all(map(same_bits, tensors, expected))


def test_scaling_touches_each_element_once_and_nothing_between(device):
    base = torch.ones(4, 6, device=device)
    ops.scale_([base[:, 0], base[:, 2], base[:, 0], base[0, :0], base[:, 0]], 2.0)
    assert base.tolist() == [[2, 1, 2, 1, 1, 1]] * 4


@pytest.mark.parametrize("source_dtype", DTYPES, ids=str)
def test_a_copy_converts_between_any_types_and_strides(device, dtype, source_dtype):
    sources = assorted(source_dtype, device)
    dense = [torch.empty(t.shape, dtype=dtype, device=device) for t in sources]
    ops.copy_(dense, sources, 0.3)
    assert all(same_bits(t, scaled(s, 0.3, dtype)) for t, s in zip(dense, sources, strict=True))
    strided = assorted(source_dtype, device, seed=9)
    ops.copy_(strided, dense)
    assert all(same_bits(t, s.to(source_dtype)) for t, s in zip(strided, dense, strict=True))


def test_complex_tensors_and_lazy_views_are_scaled_and_copied_by_their_values(device):
    z = complex_noise((5, 7), 0).to(device)
    targets = [z.new_empty(7, 5, dtype=torch.complex128), z.real.clone(), z.real.clone()]
    sources = [z.t().conj(), z.conj().imag, z.real[0].expand(5, 7)]
    ops.copy_(targets, sources, 2.0)
    assert all(torch.equal(t, 2 * s.to(t.dtype)) for t, s in zip(targets, sources, strict=True))
    expected = z * 0.5  # An older torch rounds a complex quotient, even by two.
    ops.scale_(z.conj(), 0.5)
    assert torch.equal(z, expected)


@pytest.mark.parametrize("write", [lambda p: ops.scale_(p, 2.0), lambda p: ops.copy_(p, p + 1)])
def test_autograd_hears_of_a_write(write):
    p = torch.ones(3, requires_grad=True)
    loss = p.square().sum()
    write(p)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with torch.inference_mode():
        write(made := torch.ones(3))
    assert made.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: ops.scale_([a, b[:4], b[3:]], 2.0), "share memory"),
        (lambda a, b: ops.scale_([a, b[:1].expand(3)], 2.0), "expanded"),
        (lambda a, b: ops.copy_([a, b[1:]], [a + 1, b[:-1]]), "share memory"),
        (lambda a, b: ops.copy_([a, b], [b, a]), "share memory"),
        (lambda a, b: ops.copy_([a, a], [b, b]), "share memory"),
        (lambda a, b: ops.copy_([a, b], [b + 1]), "2 targets and 1 sources"),
        (lambda a, b: ops.copy_([a, b], [a + 1, torch.ones(2, 3)]), r"Target 1 has the shape"),
        (lambda a, b: ops.copy_(a.view(3, 2), torch.ones(3) * 1j), "complex, or neither"),
        (lambda a, b: ops.copy_(a[:2].view(torch.complex64).conj(), b[:1] * 1j), "conjugated"),
        (lambda a, b: ops.scale_(a, torch.ones(2)), "factor must be 1-element"),
        (lambda a, b: ops.scale_(a, "2"), "factor must be a number"),
        (lambda a, b: ops.total_norm(a, 0.5), "norm_type"),
        (lambda a, b: ops.RunningNorm("fro"), "norm_type"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    a, b = torch.arange(6.0), torch.arange(6.0, 12)
    with pytest.raises(halfstep.Error, match=message):
        call(a, b)
    assert [*a.tolist(), *b.tolist()] == list(range(12))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "1 is NoneType"),
        (torch.ones(3, dtype=torch.int64), "1 is torch.int64"),
        (torch.ones(3, dtype=torch.int16), "1 .*int16"),
        (torch.ones(3, dtype=torch.uint8), "1 .*uint8"),
        (torch.ones(3).to_sparse(), "1 has the layout torch.sparse_coo"),
        (torch.ones(3, device="meta"), "1 is on the meta device"),
    ],
    ids=["none", "int64", "int16", "uint8", "sparse", "meta"],
)
def test_a_tensor_that_the_kernels_cannot_read_is_refused_by_its_place(bad, message):
    good = torch.ones(3)
    for call in (
        ops.total_norm,
        ops.has_non_finite,
        ops.RunningNorm().add,
        lambda tensors: ops.scale_(tensors, 2.0),
        lambda tensors: ops.copy_(tensors, [good + 1, good + 1]),
        lambda tensors: ops.copy_([good + 1, good + 1], tensors),
    ):
        with pytest.raises(halfstep.Error, match=message):
            call([good, bad])
    assert good.tolist() == [1, 1, 1]


# Flat buffers


@pytest.mark.parametrize("dtype", [BF16, FP64, torch.complex64, torch.int64], ids=str)
def test_flatten_reads_row_major_and_unflatten_gives_views(device, dtype):
    tensors = assorted(dtype, device)
    flat = ops.flatten(tensors)
    assert same_bits(flat, torch.cat([t.reshape(-1) for t in tensors]))
    views = ops.unflatten(torch.cat([flat, flat[:3]]), tensors)
    assert all(map(torch.equal, views, tensors))
    assert len({view.untyped_storage().data_ptr() for view in views}) == 1
    assert flat.untyped_storage().data_ptr() != tensors[2].untyped_storage().data_ptr()


def test_mixed_types_flatten_into_one_or_by_group(device):
    tensors = mixed(device)
    assert same_bits(ops.flatten(tensors, FP32), torch.cat([t.float().flatten() for t in tensors]))
    groups = ops.group_by_dtype(reversed(tensors))
    assert list(groups) == list(reversed(DTYPES))
    assert [*map(id, groups[FP16])] == [*map(id, reversed(tensors[:6]))]
    assert (ops.flatten([]).shape, ops.unflatten(tensors[2], [])) == ((0,), [])


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_repointed_parameters_share_the_buffer_and_go_on_training(device):
    models = [torch.nn.ParameterList(t.clone() for t in assorted(BF16, device)) for _ in range(2)]
    opts = [halfstep.SGD(model, lr=0.01, momentum=0.9) for model in models]
    for index in range(2):
        if index == 1:
            flat = ops.flatten(models[0].parameters(), repoint=True)
        for model, opt in zip(models, opts, strict=True):
            sum(p.float().square().sum() for p in model).backward()
            opt.step()
    assert not flat.requires_grad
    assert same_bits(flat, ops.flatten(models[1].parameters()))
    other = torch.zeros_like(flat)
    ops.unflatten(other, models[0].parameters(), repoint=True)
    other += 2
    assert all((p == 2).all() for p in models[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: ops.flatten([a, a.half()]), "Give a dtype"),
        (lambda a: ops.flatten([a], "fp16"), "torch.dtype"),
        (lambda a: ops.flatten([a * 1j], FP32), "imaginary"),
        (lambda a: ops.flatten([a, a.to("meta")]), "several devices"),
        (lambda a: ops.flatten([a.to_sparse()]), "dense"),
        (lambda a: ops.flatten([a, a.half()], FP32, repoint=True), "Tensor 1 is torch.float16"),
        (lambda a: ops.flatten([a, a], repoint=True), "0 and 1 are the same"),
        (lambda a: ops.unflatten(torch.zeros(2), [a], repoint=True), "at least 3 elements"),
        (lambda a: ops.unflatten(torch.zeros(3, 1), [a]), "one dimension"),
        (lambda a: ops.unflatten([a], [a]), "must be a tensor"),
        (lambda a: ops.group_by_dtype(torch.nn.ReLU()), "Expected tensors"),
    ],
)
def test_a_bad_buffer_or_list_is_refused_and_nothing_is_repointed(call, message):
    a = torch.ones(3)
    address = a.data_ptr()
    with pytest.raises(halfstep.Error, match=message):
        call(a)
    assert a.data_ptr() == address


def test_alone_an_average_is_the_tensor_itself(device):
    tensor = torch.tensor([1.0, 3.0], device=device)
    ops.average(tensor, to=0, check=True).wait()
    assert tensor.tolist() == [1, 3]
    with pytest.raises(ArgumentError, match="no rank 1 among 1"):
        ops.average(tensor, to=1)
    with pytest.raises(ArgumentError, match=r"Tensor 1 is torch\.int64"):
        ops.average([tensor, tensor.long()])


# The stand-ins for apex


def flag_on(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


@pytest.mark.parametrize("per_tensor", [None, False, True])
def test_l2norm_returns_a_total_and_each_tensors_norm(device, per_tensor):
    tensors, flag = mixed(device), flag_on(device)
    total, each = ops.multi_tensor_applier(ops.multi_tensor_l2norm, flag, [tensors], per_tensor)
    assert (total.shape, total.dtype, each.dtype, flag.item()) == ((1,), FP32, FP32, 0)
    assert total.item() == close_to(exact_norm(tensors), 2**-23)
    expected = [exact_norm([t]) for t in tensors] if per_tensor else []
    assert each.tolist() == close_to(expected, 2**-23)
    assert ops.multi_tensor_l2norm(0, flag, [[]], per_tensor)[0].tolist() == [0]


def test_scale_reads_the_first_list_and_writes_the_second(device):
    source, flag = torch.arange(6, dtype=FP16, device=device), flag_on(device)
    target = torch.empty(2, 3, device=device)
    ops.multi_tensor_applier(ops.multi_tensor_scale, flag, [[source], [target]], 0.5)
    assert target.tolist() == [[0, 0.5, 1], [1.5, 2, 2.5]]
    ops.multi_tensor_applier(ops.multi_tensor_scale, flag, [[source], [source]], 2.0**14)
    assert (source.tolist(), flag.item()) == ([0, 2**14, 2**15, 3 * 2**14, INF, INF], 0)


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_non_finite_input_sets_the_flag_and_nothing_clears_it(device, value):
    for call in (
        lambda flag, t: ops.multi_tensor_l2norm(0, flag, [[t]]),
        lambda flag, t: ops.multi_tensor_scale(0, flag, [[t], [t]], 0.5),
    ):
        flag = flag_on(device)
        for last in (value, 1.0):
            call(flag, torch.tensor([1.0, last], device=device))
            assert flag.item() == 1


def test_the_stand_ins_refuse_a_wrong_flag_or_count_of_lists():
    tensor = torch.ones(2)
    with pytest.raises(ArgumentTypeError, match="noop_flag"):
        ops.multi_tensor_scale(0, None, [[tensor], [tensor]], 2.0)
    with pytest.raises(ArgumentError, match="length 2, not 1"):
        ops.multi_tensor_scale(0, flag_on("cpu"), [[tensor]], 2.0)
    assert tensor.tolist() == [1, 1]
