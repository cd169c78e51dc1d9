"""Each demand on the kernels' machine code can fail. The listings are as nvdisasm prints them."""

import importlib
from pathlib import Path

import pytest

LOAD = "LDG.E.128 R8, [R2.64]"
SECOND_LOAD = "LDG.E.128 R12, [R4.64]"
USE = "FMUL R16, R11, R0"
STORE = "STG.E.128 [R2.64], R16"
GOOD = (LOAD, SECOND_LOAD, USE, STORE)
NARROW_LOADS = tuple(f"LDG.E.U16 R{20 + k}, [R2.64+{2 * k:#x}]" for k in range(8))
EIGHT_BIT = "low_precision_kernel<Adam<false, false>, 0>"


@pytest.fixture
def inspector(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "nvcc")
    return importlib.import_module("inspect_kernels")


@pytest.fixture
def complaints(inspector):
    def about(name, *bodies, registers=64, spilled=0):
        lines = []
        for n, body in enumerate(bodies):
            lines += [f".L_x_{n}:", *body, f"@P6 BRA `(.L_x_{n})"]
        listing = "\n".join(
            line if line.endswith(":") else f"    /*0000*/ {line} ;" for line in [*lines, "EXIT"]
        )
        loops = list(inspector.wide_loops(listing))
        return "; ".join(
            inspector.complaints(inspector.Kernel(name, 90, registers, spilled, loops))
        )

    return about


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ((LOAD, USE, SECOND_LOAD, STORE), "1 loads of an iteration after the first use"),
        ((LOAD, "@P0 BRA `(.L_a)", USE, ".L_a:", SECOND_LOAD, STORE), "after the first use"),
        (("LDG.E.64 R8, [R2.64]", STORE), "0 loops with 16-byte loads"),
        ((LOAD, "STG.E.64 [R2.64], R8"), "0 loops with 16-byte stores"),
        ((NARROW_LOADS[0], *GOOD), "1 accesses under 16 bytes"),
        ((*NARROW_LOADS, *GOOD), "0 loops with 16-byte loads"),
        ((*GOOD, "STL [R1], R0"), "local memory"),
    ],
)
def test_a_slow_loop_is_refused(complaints, body, expected):
    assert complaints("move_kernel", GOOD) == ""
    assert expected in complaints("move_kernel", body)


def test_a_way_round_for_unaligned_tensors_is_allowed(complaints):
    branched = ("@P0 BRA `(.L_a)", *NARROW_LOADS, "BRA `(.L_b)", ".L_a:", LOAD, ".L_b:", STORE)
    predicated = (*(f"@!P0 {load}" for load in NARROW_LOADS), f"@P0 {LOAD}", STORE)
    assert complaints("move_kernel", branched, predicated) == ""


def test_the_8_bit_update_is_held_to_its_registers_and_instructions(complaints):
    full = (*GOOD, *[USE] * (90 * 8 - len(GOOD) - 1))
    assert complaints(EIGHT_BIT, *[full] * 4) == ""
    assert "90.1 instructions" in complaints(EIGHT_BIT, *[GOOD] * 3, (*full, USE))
    assert "65 registers" in complaints(EIGHT_BIT, *[GOOD] * 4, registers=65)
    assert "spills 4 bytes" in complaints(EIGHT_BIT, *[GOOD] * 4, spilled=4)


def test_measure_is_held_to_one_float64_operation_an_element(complaints):
    halves = (LOAD, *["DFMA R20, R8, R10, R20"] * 8)
    singles = halves[:5]
    convert = "F2F.F64.F32 R22, R8"
    name = "measure_kernel<1, true>"
    assert complaints(name, halves, singles, halves) == ""
    assert "1.125 float64" in complaints(name, halves, singles, (*halves, convert))
    assert "1.25 float64" in complaints(name, halves, (*singles, convert), halves)


def test_kernels_that_are_unknown_or_missing_are_refused(inspector, complaints):
    assert "is unknown" in complaints("new_kernel", GOOD)
    assert "no kernel matches copy_kernel" in inspector.errors_of([], 90)
