"""`make gpu-check` keeps its evidence and tells the truth. Its programs here are fakes."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ranks import on_ranks

ROOT = Path(__file__).resolve().parents[2]
MODULES = "__main__ build commands cpp_tests nvidia_tools parts plan pytest_worker python_tests"

# It stands for a GoogleTest program, whose tests do what their names say.
GOOGLETEST = """
import os, sys, time
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
if "--gtest_list_tests" in options:
    print("Instruction sets under test: avx2", "In/Suite.", sep="\\n")
    for name in NAMES:
        print(f"  {name}/cuda  # GetParam() = cuda")
    sys.exit()
broken = False
for name in options["--gtest_filter"].split(":"):
    print("[ RUN      ]", name, flush=True)
    if "Crashes" in name:
        os._exit(3)
    if "Hangs" in name:
        time.sleep(60)
    result = "  SKIPPED " if broken or "Skips" in name else "       OK "
    if "Fails" in name:
        print("an illegal memory access")
        result, broken = "  FAILED  ", True
    print(f"[{result}] {name}{', where GetParam() = cuda' * broken} (0 ms)", flush=True)
sys.exit(broken)
"""
# A torch whose CUDA context a test can break.
TORCH = """
class cuda:
    broken = False
    def is_initialized():
        return True
    def synchronize():
        if cuda.broken:
            raise RuntimeError("an illegal memory access")
"""
# As ncu prints its raw page.
NCU_CSV = """==PROF== Connected to process 7
"ID","Kernel Name","Block Size","dram__bytes_read.sum","gpu__time_duration.sum","smsp__inst_executed.sum"
"","","","byte","ns","inst"
"0","void halfstep::cuda::<unnamed>::update_kernel<math::Adam<0, 0>>(StepArgs, int)","(256, 1, 1)","1,740,000,000","1250000","n/a"
"1","decide_kernel(StepArgs)","(256, 1, 1)","300000","4100","2000000"
"""  # noqa: E501


@pytest.fixture
def driver(monkeypatch):
    """The names of all the driver's modules."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("CUDACXX", raising=False)
    modules = [importlib.import_module(f"gpu_check.{name}") for name in MODULES.split()]
    # A shell's background job ignores SIGINT, and so would its children.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield SimpleNamespace(**{k: v for module in modules for k, v in vars(module).items()})
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def check(driver, tmp_path):
    """Runs parts. Returns the exit status, the archive's files and the summary among them."""

    def run(*parts, deadline=None):
        archive = tmp_path / "check.tgz"
        deadline = deadline or driver.Deadline(time.monotonic() + 60)
        status = driver.check(parts, tmp_path / "logs", archive, deadline)
        with tarfile.open(archive) as tar:
            files = {
                member.name.removeprefix("logs/"): tar.extractfile(member).read().decode()
                for member in tar
                if member.isfile()
            }
        return SimpleNamespace(status=status, files=files, parts=json.loads(files["summary.json"]))

    return run


@pytest.fixture
def executable(tmp_path, monkeypatch):
    """Makes a program from Python source. Only these programs are on PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def make(name, source):
        (folder / name).write_text(f"#!{sys.executable} -S\n{source}")
        (folder / name).chmod(0o755)
        return folder / name

    return make


def python(source):
    return lambda job: job.run([sys.executable, "-S", "-c", source])


def statuses(run):
    return {name: part["status"] for name, part in run.parts.items()}


def results(run, part):
    """The last entry of each test, by the test's own name."""
    entries = map(json.loads, run.files[f"{part}.jsonl"].splitlines())
    return {re.search(r"(?:::test_|Suite\.)(\w+)", entry["test"])[1]: entry for entry in entries}


def deadline_at(driver, signal_file):
    """A deadline that passes once the file exists, however slow this machine is."""

    class AtFile(driver.Deadline):
        def passed(self):
            return signal_file.exists() or super().passed()

    return AtFile(time.monotonic() + 60, grace=1)


def python_suite(driver, tmp_path, source, **options):
    folder = tmp_path / "suite"
    folder.mkdir()
    (folder / "torch.py").write_text(TORCH)
    (folder / "test_it.py").write_text(f"import os, time, pytest, torch\n{source}")
    return driver.Part("python", driver.PythonTests([str(folder)], **{"workers": 1} | options))


def cpp_suite(driver, executable, names, **options):
    program = executable("tests", f"NAMES = {names.split()}\n{GOOGLETEST}")
    return driver.Part("cpp", driver.CppTests({program: "*"}, workers=1, **options))


def test_a_timeout_keeps_the_traceback_and_the_other_parts_results(driver, check, tmp_path):
    stuck = f"import time\ndef stuck():\n open('{tmp_path}/late', 'w'); time.sleep(60)\nstuck()"
    run = check(
        driver.Part("first", python("print(6 * 7)")),
        driver.Part("slow", python(stuck), after=("first",)),
        driver.Part("last", python(""), after=("slow",)),
        deadline=deadline_at(driver, tmp_path / "late"),
    )
    assert statuses(run) == {"first": "passed", "slow": "failed", "last": "skipped"}
    assert (run.status, run.parts["slow"]["detail"]) == (1, "out of time")
    assert "42" in run.files["first.log"]
    assert "in stuck" in run.files["slow.log"]
    assert "KeyboardInterrupt" in run.files["summary.txt"]


def test_a_command_that_ignores_its_time_limit_is_killed_with_its_children(driver, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    command = ["sh", "-c", f"trap '' INT; exec >{pipe}; sleep 60 & sleep 60"]
    start = time.monotonic()
    assert driver.run(command, tmp_path / "log", driver.Deadline(start + 0.3, grace=0.1)) is None
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""  # The pipe closes when the last of them has ended.
    os.close(reader)
    assert time.monotonic() - start < 30


def test_a_terminated_check_still_leaves_its_archive(driver, tmp_path):
    (tmp_path / "torch.py").write_text("import time; print('importing'); time.sleep(60)")
    paths = os.pathsep.join([str(tmp_path), str(ROOT / "scripts")])
    env = {**os.environ, "BUILD": str(tmp_path), "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([sys.executable, "-S", "-m", "gpu_check", "step"], env=env) as process:
        while "importing" not in driver.read_log(tmp_path / "logs" / "card.log"):
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 1
    with tarfile.open(tmp_path / "gpu-check.tgz") as tar:
        summary = json.load(tar.extractfile("logs/summary.json"))
    found = {name: part["status"] for name, part in summary.items()}
    assert found == {"card": "failed", "build": "skipped", "step": "skipped"}


def test_a_failure_skips_only_the_parts_that_need_it(driver, check):
    run = check(
        driver.Part("build", python("raise SystemExit(2)")),
        driver.Part("faulty", lambda job: 1 / 0),
        driver.Part("needs", python(""), needs=("build",)),
        driver.Part("uses", python(""), uses=("build",), after=("faulty",)),
    )
    assert list(statuses(run).values()) == ["failed", "failed", "skipped", "passed"]
    assert run.parts["needs"]["detail"] == "build did not pass"


def test_the_archive_has_this_runs_logs_and_figures_and_no_older_ones(driver, check, tmp_path):
    check(driver.Part("older", python("")))
    figures = f"open('{tmp_path}/logs/benchmark.json', 'w').write('[1.5]')"
    run = check(driver.Part("benchmark", python(figures)))
    assert set(run.files) == {"benchmark.log", "benchmark.json", "summary.json", "summary.txt"}
    assert (run.status, run.files["benchmark.json"]) == (0, "[1.5]")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("benchmark", "card build benchmark"),
        ("ranks", "card build build-cli ranks"),
        ("memcheck", "card build build-cpp memcheck"),
    ],
)
def test_a_part_alone_brings_only_what_it_needs(driver, tmp_path, name, expected):
    parts = driver.Plan(driver.Build(tmp_path, 16)).parts()
    assert [part.name for part in driver.select(parts, [name])] == expected.split()


def test_timings_come_first_and_have_the_card_to_themselves(driver, check, tmp_path):
    events = []

    def pretend(job):
        events.append(job.name)
        time.sleep(0.02)
        events.append(job.name)
        return driver.Outcome(driver.Status.PASSED)

    parts = driver.Plan(driver.Build(tmp_path, 16)).parts()
    run = check(*(driver.replace(part, action=pretend) for part in parts))
    assert set(statuses(run).values()) == {"passed"}
    on_card = [name for name in events if not name.startswith("build")]
    assert on_card[:8] == [name for name in ("card", "step", "benchmark", "ncu") for _ in range(2)]


def test_a_rehearsal_shows_no_part_on_the_card_as_passed(driver, check, tmp_path, monkeypatch):
    passed = driver.Outcome(driver.Status.PASSED)
    for name in ("step", "benchmark", "ncu", "python", "ranks", "trainers", "cpp", "nccl"):
        monkeypatch.setattr(driver.Plan, name, lambda *_: passed)
    monkeypatch.setattr(driver.Job, "run", lambda *_: passed)
    monkeypatch.setattr(driver.Build, "has_nccl", lambda _: True)
    run = check(*driver.Plan(driver.Build(tmp_path, 2), rehearsal=True).parts())
    shown = {name for name, status in statuses(run).items() if status == "passed"}
    assert (run.status, shown) == (0, {"build", "build-cli", "build-cpp"})


def test_a_sticky_error_a_crash_or_a_hang_costs_one_python_test(driver, check, tmp_path):
    source = """
def test_sticky(): torch.cuda.broken = True
def test_after(): torch.cuda.synchronize()
def test_wrong(): assert 6 * 7 == 41
def test_crash(): os.write(2, b"last words"); os._exit(3)
def test_hang(): time.sleep(60)
def test_last(): pass
"""
    run = check(python_suite(driver, tmp_path, source, hang_seconds=1.5))
    found = results(run, "python")
    assert [name for name in found if found[name]["result"] == "passed"] == ["after", "last"]
    assert (run.status, run.parts["python"]["tests"]["failed"]) == (1, 4)
    assert "illegal memory access" in found["sticky"]["text"]
    assert "== 41" in found["wrong"]["text"]
    assert "last words" in found["crash"]["text"]
    assert "in test_hang" in found["hang"]["text"]


def test_workers_run_side_by_side_and_each_test_once(driver, check, tmp_path):
    source = f"""
@pytest.mark.parametrize("case", range(6))
def test_meet(case):
    open(f"{tmp_path}/{{case}}.began", "x").close()
    while not os.path.exists("{tmp_path}/1.began"): time.sleep(0.01)
"""
    part = python_suite(driver, tmp_path, source, late_workers={"other": 1})
    summary = check(part, driver.Part("other", python(""))).parts["python"]
    assert (summary["status"], summary["tests"]["passed"]) == ("passed", 6)


def test_python_tests_that_run_out_of_time_are_counted_and_not_passed(driver, check, tmp_path):
    source = f"""
def test_first(): pass
def test_slow(): open("{tmp_path}/late", "w"); time.sleep(60)
def test_last(): pass
"""
    part = python_suite(driver, tmp_path, source)
    run = check(part, deadline=deadline_at(driver, tmp_path / "late"))
    found = [entry["result"] for entry in results(run, "python").values()]
    assert found == ["passed", "interrupted", "not reached"]
    assert statuses(run) == {"python": "incomplete"}
    assert "in test_slow" in run.files["python-1.log"]


@pytest.mark.parametrize(
    ("source", "status"),
    [("def test_it(): pytest.skip()", "skipped"), ("", "failed"), ("import absent", "failed")],
)
def test_a_suite_in_which_no_test_ran_has_not_passed(driver, check, tmp_path, source, status):
    assert statuses(check(python_suite(driver, tmp_path, source))) == {"python": status}


def test_the_gpu_folder_and_then_zero_on_two_ranks_come_first(driver):
    def item(nodeid, size, **params):
        callspec = SimpleNamespace(params={"rank_device": "cuda", **params})
        function = on_ranks(size)(lambda count=None: None)
        return SimpleNamespace(nodeid=nodeid, function=function, callspec=callspec)

    items = [
        item("test_zero.py::four", 4),
        item("test_ddp.py::a[0]", 2),
        item("test_ddp.py::a[1]", 2),
        item("test_ddp.py::b[0]", 2),
        item("test_zero.py::two", lambda count: count, count=2),
        item("tests/python/gpu/test_it.py::three", 3),
    ]
    order = [item.nodeid.partition("::")[2] for item in driver.by_priority(items)]
    assert order == ["three", "two", "a[0]", "b[0]", "a[1]", "four"]


def test_a_failure_a_crash_or_a_hang_costs_one_cpp_test(driver, check, executable):
    run = check(cpp_suite(driver, executable, "A Fails B Crashes Skips Hangs C", batch_seconds=1))
    found = results(run, "cpp")
    assert {name: entry["result"] for name, entry in found.items()} == {
        **dict.fromkeys(["A", "B", "C"], "passed"),
        **dict.fromkeys(["Fails", "Crashes", "Hangs"], "failed"),
        "Skips": "skipped",
    }
    assert "illegal memory access" in found["Fails"]["text"]


@pytest.mark.parametrize(
    ("source", "status"), [("raise SystemExit(77)", "incomplete"), ("", "failed"), (None, "failed")]
)
def test_a_cpp_program_that_runs_no_test_is_not_hidden(driver, check, executable, source, status):
    good = cpp_suite(driver, executable, "A").action.programs
    other = Path("absent") if source is None else executable("other", source)
    part = driver.Part("cpp", driver.CppTests({**good, other: "*"}, workers=1))
    summary = check(part).parts["cpp"]
    assert (summary["status"], summary["tests"]["passed"]) == (status, 1)
    assert other.name in summary["detail"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", "passed"),
        ("sys.exit('========= Invalid __global__ write')", "failed"),
        ("sys.exit('========= Error: Device not supported.')", "skipped"),
        (None, "skipped"),
    ],
)
def test_the_sanitizer_passes_only_if_it_ran_and_found_nothing(
    driver, check, executable, ending, status
):
    (program,) = cpp_suite(driver, executable, "A").action.programs
    if ending is not None:
        source = f"import subprocess, sys\nsubprocess.run(sys.argv[5:])\n{ending}"
        executable("compute-sanitizer", source)
    run = check(driver.Part("memcheck", lambda job: driver.sanitize(job, "memcheck", program)))
    assert statuses(run) == {"memcheck": status}


def test_ncus_table_is_summarized(driver, check, executable):
    writes = f"import sys\nif '--import' in sys.argv: open(sys.argv[-1], 'w').write({NCU_CSV!r})"
    executable("ncu", writes)
    run = check(driver.Part("ncu", lambda job: driver.profile(job, ["program"])))
    assert statuses(run) == {"ncu": "passed"}
    assert "--clock-control none" in run.files["ncu.log"]
    _, update, decide = (line.split() for line in run.files["ncu.txt"].splitlines())
    assert update == ["1250.0", "1740.0", *"-" * 8, "update_kernel<Adam<0,", "0>>"]
    assert decide == ["4.1", "0.3", *"-" * 5, "2.0", "-", "-", "decide_kernel"]
    assert json.loads(run.files["ncu.json"])[0]["dram__bytes_read.sum"] == 1.74e9


@pytest.mark.parametrize(
    ("source", "status", "cause"),
    [
        (None, "skipped", "ncu is missing"),
        ("raise SystemExit('==ERROR== ERR_NVGPUCTRPERM - No permission')", "skipped", "permission"),
        ("raise SystemExit('==ERROR== LaunchFailed')", "failed", "exit status 1"),
        ("print('==WARNING== No kernels were profiled.')", "failed", "no kernel"),
    ],
)
def test_an_ncu_that_gives_no_figures_says_why(driver, check, executable, source, status, cause):
    if source is not None:
        executable("ncu", source)
    summary = check(driver.Part("ncu", lambda job: driver.profile(job, ["program"]))).parts["ncu"]
    assert summary["status"] == status
    assert cause in summary["detail"]


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.gpu")


@pytest.mark.parametrize(
    ("step", "small", "verdicts"),
    [
        (1.0, 0.55, "met met met"),
        (1.0, 0.6, "met met MISSED"),
        (1.04, 0.55, "MISSED met met"),
        (1.6, 0.55, "MISSED MISSED met"),
    ],
)
def test_the_targets_are_judged_within_each_round(benchmark_module, step, small, verdicts):
    # The card is slow in a round and a half, so the ratios of the medians would mislead.
    seconds = {
        "halfstep": [step, 2 * step, step],
        "copy": [1, 2, 2],
        "PyTorch, usual recipe": [3, 6, 6],
        "8-bit moments, no master": [small, 2 * small, 2 * small],
    }
    moved = dict.fromkeys(seconds) | {"halfstep": 95, "copy": 100}
    text = benchmark_module.describe(
        benchmark_module.judge(benchmark_module.figures_of(seconds, moved))
    )
    assert re.findall(r"met|MISSED", text) == verdicts.split()


def test_the_benchmark_saves_its_figures_before_a_later_fault(
    benchmark_module, device, offload, monkeypatch, tmp_path
):
    if offload:
        pytest.skip("the benchmark does not offload")
    monkeypatch.setattr(benchmark_module, "fp16", lambda _: 1 / 0)
    workload, path = benchmark_module.Workload("One tensor", [(300,)]), tmp_path / "figures.json"
    with pytest.raises(ZeroDivisionError):
        benchmark_module.run(workload, device.type, 2, path)
    figures = json.loads(path.read_text())
    assert list(figures["comparisons"]) == ["recipes", "formats"]
    exact = figures["comparisons"]["recipes"]["halfstep"]
    assert len(exact["rounds_ms"]) == 2
    assert exact["gb_per_s"] * exact["ms"] * 1e6 == pytest.approx(28 * 300, rel=0.05)
    assert len(figures["targets"]) == (3 if device.type == "cuda" else 0)
