"""The same gradients give the same bits on the CPU, however the work is done."""

import functools
import platform

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    HAS_GRAD_DTYPE,
    INF,
    adamw,
    differences,
    make_param,
    mixed_params,
    noise,
    snapshot,
    step,
)

NORM_TYPES = [1.0, 2.0, INF]
AVAILABLE = halfstep.backends()["cpu_available"]


@functools.cache
def inputs():
    """Weights and gradients over all magnitudes, made once in the default floating-point mode."""
    shapes = [(1,), (15,), (17,), (63,), (4099,), (150_001,)]
    cases = [(p.detach(), p.dtype) for p in mixed_params("cpu", shapes)]
    if HAS_GRAD_DTYPE:
        cases += [(make_param((211,), a, "cpu").detach(), b) for a in DTYPES for b in DTYPES]

    def spread(shape, dtype, seed):
        lowest = -27 if dtype == FP16 else -150
        generator = torch.Generator().manual_seed(seed)
        exponents = torch.randint(lowest, 4, shape, generator=generator).double()
        return (noise(shape, seed).double() * exponents.exp2()).to(dtype)

    return [
        (
            torch.where(weight > 0, weight, spread(weight.shape, weight.dtype, i)),
            [spread(weight.shape, grad_dtype, 100 * k + i) for k in (1, 2, 3)],
        )
        for i, (weight, grad_dtype) in enumerate(cases)
    ]


def run(norm_type):
    params = [torch.nn.Parameter(weight.clone()) for weight, _ in inputs()]
    opt = adamw(params, weight_decay=0.1, max_grad_norm=2.0, norm_type=norm_type, loss_scale=3.0)
    norms = []
    for k in range(3):
        for p, (_, grads) in zip(params, inputs(), strict=True):
            if HAS_GRAD_DTYPE:
                p.grad_dtype = grads[k].dtype
            p.grad = grads[k]
        report = step(opt)
        assert report.clip_coef < 1
        assert not report.skipped
        norms.append(report.grad_norm)
    return norms, snapshot(opt)


@pytest.fixture(scope="module", params=NORM_TYPES)
def check_run(request):
    """Repeats a run and asserts that it gives the bits it gave under the default conditions."""
    expected_norms, expected = run(request.param)

    def check():
        norms, state = run(request.param)
        assert norms == expected_norms
        assert not differences(state, expected)

    return check


@pytest.fixture
def flush_denormals():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    yield
    torch.set_flush_denormal(False)


def flushing():
    return (torch.tensor(2.0**-126) / 4).view(torch.int32).item() == 0


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_bits_do_not_depend_on_the_thread_count(check_run, set_threads, threads):
    set_threads(threads)
    check_run()


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon", "baseline"])
def test_bits_do_not_depend_on_the_instruction_set(check_run, monkeypatch, isa):
    if isa not in AVAILABLE:
        pytest.skip(f"this processor lacks {isa}")
    monkeypatch.setenv("HALFSTEP_ISA", isa)
    assert halfstep.backends()["cpu"] == isa
    check_run()


@pytest.mark.parametrize("threads", [1, 2])
def test_bits_do_not_depend_on_flushing_denormals(check_run, flush_denormals, set_threads, threads):
    set_threads(threads)
    check_run()


def test_norm_of_subnormal_gradients_survives_flushing_denormals(flush_denormals):
    p = make_param((64,), FP32, "cpu")
    p.grad = torch.ones(64, dtype=torch.int32).view(FP32)
    assert step(adamw([p])).grad_norm == 8 * 2.0**-149


def test_step_leaves_the_callers_flushing_on(flush_denormals):
    run(2.0)
    assert flushing()


def test_step_leaves_the_callers_flushing_off():
    run(2.0)
    assert not flushing()


def test_step_leaves_torchs_thread_count_alone(set_threads):
    set_threads(3)
    run(2.0)
    assert torch.get_num_threads() == 3


def test_backends_lists_what_was_built_and_picks_the_widest_instruction_set(monkeypatch):
    monkeypatch.delenv("HALFSTEP_ISA", raising=False)
    backends = halfstep.backends()
    assert {"cpu", "cpu_available", "cuda", "mpi", "nccl"} <= backends.keys()
    assert "baseline" in backends["cpu_available"]
    widest_first = ["avx512", "avx2", "neon", "baseline"]
    assert backends["cpu"] == min(backends["cpu_available"], key=widest_first.index)


@pytest.mark.parametrize("isa", ["sse9", "avx2" if platform.machine() == "aarch64" else "neon"])
def test_forcing_an_instruction_set_that_cannot_run_is_refused(monkeypatch, isa):
    monkeypatch.setenv("HALFSTEP_ISA", isa)
    with pytest.raises(halfstep.Error, match=isa):
        adamw([make_param((3,), BF16, "cpu")])
