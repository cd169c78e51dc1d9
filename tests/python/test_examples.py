"""The example learns, reads the user's text sensibly, and the benchmark compares like with like."""

import codecs
import importlib
import json
import multiprocessing.dummy
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
PROSE = "Café society, in short: the naïve reader\nwill not notice.\n" * 40


def run_python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.fixture
def load(monkeypatch):
    """Import a module of the examples or the benchmarks, which are not installed."""
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.mark.parametrize("dtype", [pytest.param("bf16", marks=pytest.mark.slow), "fp16"])
def test_the_example_learns(device, offload, dtype, tmp_path):
    if offload:
        pytest.skip("the example does not offload")
    options = ("--device", device.type, "--dtype", dtype, "--steps", "40", "--no-timing")
    result = run_python("examples/train_gpt.py", *options, "--log", tmp_path / "run.jsonl")
    assert result.returncode == 0, result.stderr
    assert "run.html" in result.stdout.splitlines()[-1]
    assert "<svg" in (tmp_path / "run.html").read_text()

    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", result.stdout).groups())
    assert last < 0.6 * first
    assert "A sample:" in result.stdout
    if dtype == "fp16":
        assert 0 < int(re.search(r"with (\d+) steps skipped", result.stdout)[1]) < 20
        assert "halfstep: " in result.stderr
    else:
        assert "Loss scale" not in result.stdout


def test_the_example_explains_a_missing_file_in_one_line(load, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--text", str(tmp_path / "absent.txt")])
    with pytest.raises(SystemExit, match=r"^error: cannot read .*absent\.txt: .*$"):
        load("train_gpt").main()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_byte_order_marks_and_line_ends_give_the_same_text(load, tmp_path, encoding, line_end):
    path = tmp_path / "text.txt"
    path.write_bytes(PROSE.replace("\n", line_end).encode(encoding))
    assert load("corpus").read_text(path, min_bytes=100) == PROSE


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(codecs.BOM_UTF8 + b" \r\n", "is empty", id="blank"),
        pytest.param(b"Too little.", "too short: 11 bytes", id="short"),
        pytest.param(bytes(1000), "not UTF-8", id="zeros"),
        pytest.param(PROSE.encode("cp1252"), "not UTF-8.*0xe9 in position 3", id="cp1252"),
        pytest.param(PROSE.encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param("Plain words.".encode("utf-16-le") * 40, "not UTF-8", id="unmarked utf-16"),
    ],
)
def test_unusable_text_is_refused(load, tmp_path, data, complaint):
    corpus = load("corpus")
    path = tmp_path / "text.txt"
    path.write_bytes(data)
    with pytest.raises(corpus.TextError, match=complaint):
        corpus.read_text(path, min_bytes=100)


def test_the_benchmark_has_the_shapes_of_gpt2(load):
    workload = load("benchmarks.workloads").WORKLOADS["gpt2"]
    assert (len(workload.shapes), workload.size) == (148, 124_439_808)


def test_the_gpu_benchmark_has_a_billion_parameters_and_fits_in_80_gb(load):
    workload = load("benchmarks.workloads").WORKLOADS["1b"]
    assert 1e9 <= workload.size < 1.05e9
    assert load("benchmarks.compare").peak_bytes(workload, "cuda", brief=False) < 64e9


def test_the_benchmark_notices_a_skipped_step_among_good_ones(load):
    parameters = load("benchmarks.workloads").random_parameters([(5,)], torch.bfloat16, "cpu")
    ours = load("benchmarks.contenders").Halfstep(parameters)
    for value in (1.0, torch.nan, 1.0):
        parameters[0].grad.fill_(value)
        ours.step()
    with pytest.raises(RuntimeError, match="skipped"):
        ours.checked_report()


@pytest.mark.parametrize("program", [["examples/train_gpt.py"], ["-m", "benchmarks"]], ids=str)
@pytest.mark.slow
def test_asking_for_an_absent_gpu_is_explained(program, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run_python(*program, "--device", "cuda")
    assert result.returncode == 2
    assert "needs a GPU" in result.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("recipe", ["usual_step", "best_step"])
def test_the_benchmarks_recipes_take_the_same_step_as_halfstep(load, recipe, dtype):
    workloads, contenders = load("benchmarks.workloads"), load("benchmarks.contenders")
    parameters = workloads.random_parameters(workloads.WORKLOADS["tiny"].shapes, dtype, "cpu")
    pytorch = contenders.TorchWithMasters(workloads.copy_parameters(parameters))
    ours = contenders.Halfstep(parameters)
    for _ in range(3):
        ours.step()
        getattr(pytorch, recipe)()

    assert ours.optimizer.report.clip_coef < 1
    for parameter, master, weight in zip(
        parameters, pytorch.masters, pytorch.parameters, strict=True
    ):
        torch.testing.assert_close(ours.optimizer.master(parameter), master, rtol=0, atol=1e-7)
        assert torch.equal(weight, master.to(dtype))
        # Adam's update hides a wrong multiplier, and its first moment does not.
        moment = ours.optimizer.state[parameter]["exp_avg"]
        expected = pytorch.optimizer.state[master]["exp_avg"]
        torch.testing.assert_close(moment, expected, rtol=1e-4, atol=0)


def test_the_iterations_model_has_the_workloads_tensors(load):
    workload = load("benchmarks.workloads").WORKLOADS["tiny"]
    model = load("benchmarks.gpt").make_gpt(workload.gpt, torch.bfloat16, "cpu")
    assert sorted(sorted(p.shape) for p in model.parameters()) == sorted(
        map(sorted, workload.shapes)
    )


def test_the_iterations_contenders_train_alike(load):
    iteration = load("benchmarks.iteration")
    size = load("benchmarks.workloads").WORKLOADS["tiny"].gpt
    torch.manual_seed(0)
    tokens, curves = iteration.random_batch(size, "cpu"), {}
    for name, build in iteration.CONTENDERS.items():
        iterate = build(size, "cpu")
        curves[name] = torch.stack([iterate(tokens) for _ in range(30)])
        if name != iteration.AUTOCAST:
            assert iterate.optimizer.report.clip_coef < 1
    reference = curves[iteration.AUTOCAST]
    fall = float(reference[0] - reference[-1])
    assert fall > 0.3
    for curve in curves.values():
        torch.testing.assert_close(curve, reference, rtol=0, atol=0.03 * fall)


@pytest.mark.parametrize(("options", "rows"), [([], 18), (["--brief", "--dtype", "fp16"], 3)])
@pytest.mark.slow
def test_the_benchmark_runs(options, rows):
    result = run_python("-m", "benchmarks", "--workload", "tiny", "--rounds", "2", *options)
    assert result.returncode == 0, result.stderr
    # Without the rows of libraries that may be installed.
    ours = re.sub(r".*bare AdamW8bit.*", "", result.stdout)
    assert len(re.findall(r" to [\d.]+ +[\d.]+x", ours)) == rows
    if not options:
        assert result.stdout.count("100% of moments end at zero") == 2
        assert re.search(r"8-bit, no master( +[\d.,]+x?){4}", result.stdout)
        assert re.search(r"adds [\d.]+ s to", result.stdout)


def test_products_in_float32_round_once_and_only_inside_their_block(load, monkeypatch):
    products, calls = load("benchmarks.float32_products"), []
    product = products._product
    monkeypatch.setattr(products, "_product", lambda *a, **k: calls.append(1) or product(*a, **k))
    torch.manual_seed(0)
    # Sums of whole numbers are exact in float32, and these are too large for bf16.
    a, b, c = torch.randint(100, (3, 64, 64)).double()
    x, y, z = a.bfloat16().requires_grad_(), b.bfloat16(), c.bfloat16()
    with products.float32_products():
        found = torch.addmm(z, x, y, beta=3, alpha=2)
        found.backward(z)
        assert torch.equal(a @ b, (a.long() @ b.long()).double())
    assert torch.equal(found, (3 * c + 2 * a @ b).bfloat16())
    assert torch.equal(x.grad, (2 * c @ b.T).bfloat16())
    assert len(calls) == 4


def test_the_chart_has_a_bar_in_proportion_for_each_contender(load):
    # The host is slow in one round and a half, so the ratio of the medians would be 8.
    seconds = {"halfstep": [1.0, 2.0, 1.0], "x & y": [4.0, 8.0, 8.0]}
    drawn = load("benchmarks.chart").chart("<a>", "b", seconds)
    _, *bars = ElementTree.fromstring(drawn).findall("{*}rect")
    assert [float(bar.get("width")) for bar in bars] == [97.5, 390]


@pytest.mark.slow
def test_the_benchmark_of_sizes_runs(load, capsys):
    load("benchmarks.scale").time_sizes(2, 1, [load("benchmarks.workloads").WORKLOADS["tiny"]])
    assert re.search(r"A tiny GPT( +[\d.]+){7}", capsys.readouterr().out)


@pytest.mark.slow
def test_the_benchmark_of_the_formats_runs(load, monkeypatch, capsys):
    low_precision = load("benchmarks.low_precision")
    # The real ones compile for minutes.
    monkeypatch.setattr(low_precision, "OTHER_LIBRARIES", {"no_such_library": {}})
    low_precision.compare_formats(load("benchmarks.workloads").WORKLOADS["tiny"], "cpu", rounds=2)
    printed = capsys.readouterr().out
    assert len(re.findall(r" to [\d.]+ +[\d.]+x", printed)) == len(low_precision.FORMATS)
    assert "no_such_library is left out" in printed


@pytest.mark.slow
def test_the_comparison_of_formats_runs(load, monkeypatch, set_threads, tmp_path, capsys):
    script, file = load("compare_formats"), tmp_path / "curves.json"
    threads = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    monkeypatch.setattr(script, "multiprocessing", threads)
    for name in ("BATCH_ROWS", "HELD_OUT_ROWS", "POINTS"):
        monkeypatch.setattr(script, name, 2)
    monkeypatch.setattr(sys, "argv", ["", "--steps=2", "--seeds=1", "--jobs=1", f"--json={file}"])
    assert script.main() == 0
    curves = json.loads(file.read_text())
    assert list(curves) == [*script.FORMATS, script.PLAIN]
    assert all(last < first for ((first, last),) in curves.values())
    assert "8-bit moments, no master" in capsys.readouterr().out
    curves["no master"][0][-1] *= 1.02
    assert not script.judge(curves)
