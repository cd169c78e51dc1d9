"""The `halfstep` program, as the wheel installs it."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, load_model

import halfstep
from checkpoints import DAMAGES, PROGRAM, Run, Small, damage, files_of, program, raw
from helpers import BF16, FP16, FP32, rounded

COMMANDS = ("inspect", "verify", "export", "report", "info", "plan", "bench")


def as_json(*words, **options):
    return json.loads(program(*words, "--json", **options).stdout)


@pytest.fixture
def saved(tmp_path):
    run = Run(Small(FP16), loss_scale=halfstep.DynamicLossScale(init_scale=256)).train(range(2))
    run.save(tmp_path / "saved", extra=[torch.arange(4)])
    return run, tmp_path / "saved"


def test_help_and_version():
    overview = program("--help").stdout
    for command in COMMANDS:
        assert f"  {command} " in overview
        for flag in ("--help", "-h"):
            assert program(command, flag).stdout.startswith(f"Usage: halfstep {command} ")
    assert program("--version").stdout == f"halfstep {halfstep.__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a command"),
        ("repair", "no command 'repair'"),
        ("verify", "takes CHECKPOINT"),
        ("verify a b", "takes CHECKPOINT"),
        ("inspect a --fast", "no option --fast"),
        ("export a --dtype", "--dtype needs a value"),
        ("export a --dtype int4", "int4"),
        ("bench --parameters many", "many"),
        ("bench --steps 0", "steps"),
    ],
)
def test_a_wrong_command_line_exits_with_2(line, message):
    done = program(*line.split(), code=2)
    assert (done.stdout, message in done.stderr) == ("", True)
    assert message in as_json(*line.split(), code=2)["error"]


@pytest.mark.parametrize("command", COMMANDS[:3])
def test_a_missing_checkpoint_exits_with_1(tmp_path, command):
    assert "typo" in program(command, "typo", code=1, cwd=tmp_path).stderr
    assert as_json(command, "typo", code=1, cwd=tmp_path)["ok"] is False
    assert not list(tmp_path.iterdir())


def test_inspect_lists_the_run(saved):
    run, folder = saved
    found = as_json("inspect", folder)
    assert [found[key] for key in ("format_version", "ranks", "steps")] == [2, 1, 2]
    assert (found["loss_scale"], found["groups"][0]["lr"]) == (256, 0.01)
    assert found["parameters"] == sum(p.numel() for p in run.model.parameters())
    assert found["bytes"] == files_of(folder)[0].stat().st_size
    shapes = {t["name"]: t["shape"] for t in found["tensors"] if t["kind"] != "extra"}
    tensors = [*run.model.named_parameters(), *run.model.named_buffers()]
    assert shapes == {name: list(tensor.shape) for name, tensor in tensors}
    text = program("inspect", folder).stdout
    assert all(part in text for part in (*shapes, "2 steps, loss scale 256"))


@pytest.mark.parametrize("how", DAMAGES)
def test_verify_names_the_damage(tmp_path, saved, how):
    run, folder = saved
    assert as_json("verify", folder)["ok"] is True
    run.train([2]).save(tmp_path / "later", extra=[torch.arange(4)])
    name = damage(how, folder, tmp_path / "later")
    assert name in program("verify", folder, code=1).stderr


def test_export_gives_the_models_weights(tmp_path, dtype):
    run, model = Run(Small(dtype)).train(range(2)), Small(dtype, seed=1)
    run.save(tmp_path / "saved", extra=[torch.arange(4)])
    assert "model.safetensors" in program("export", "saved", cwd=tmp_path).stdout
    model.to(memory_format=torch.contiguous_format)  # safetensors takes no other.
    load_model(model, tmp_path / "model.safetensors")
    for name, tensor in run.model.state_dict().items():
        assert raw(model.state_dict()[name]) == raw(tensor), name


@pytest.mark.parametrize(("name", "chosen"), [("fp32", FP32), ("bf16", BF16)])
def test_export_to_another_dtype_starts_from_the_masters(tmp_path, saved, name, chosen):
    run, folder = saved
    file = tmp_path / "chosen.safetensors"
    assert as_json("export", folder, file, "--dtype", name)["bytes"] == file.stat().st_size
    exported, master = load_file(file), run.opt.master(run.model.conv.weight)
    assert raw(exported["conv.weight"]) == raw(rounded(master, chosen))
    assert exported["norm.running_var"].dtype == chosen
    assert exported["norm.num_batches_tracked"].dtype == torch.int64


def test_a_failed_export_leaves_the_earlier_file(tmp_path):
    halfstep.save(tmp_path / "saved", None, Small())
    name = damage("last bit of data", tmp_path / "saved", None)
    file = tmp_path / "model.safetensors"
    file.write_bytes(b"earlier")
    assert name in program("export", tmp_path / "saved", file, code=1).stderr
    assert file.read_bytes() == b"earlier"
    assert sorted(tmp_path.iterdir()) == [file, tmp_path / "saved"]


# A child's peak starts at its parent's size, so the parent must be small.
PEAK_OF_CHILD = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(status, 1024 * usage.ru_maxrss)
"""


def test_export_and_verify_need_far_less_memory_than_one_tensor(tmp_path):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.ones(5000, 5000))
    halfstep.save(tmp_path, None, model)
    for words in (["export", tmp_path, tmp_path, "--dtype", "bf16"], ["verify", tmp_path]):
        command = [sys.executable, "-S", "-c", PEAK_OF_CHILD, PROGRAM, *words]
        status, peak = map(int, subprocess.check_output(command).split()[-2:])
        assert status == 0
        assert peak < model.weight.nbytes / 3
    for file in tmp_path.iterdir():
        file.unlink()


def test_info_agrees_with_the_library():
    found, backends = as_json("info"), halfstep.backends()
    assert (found["cpu"], found["cpu_available"]) == (backends["cpu"], backends["cpu_available"])
    assert found["processor"] in program("info").stdout


def test_bench_does_what_it_is_asked():
    words = ["bench", "--parameters", "0.1M", "--dtype", "fp16", "--threads", 1, "--steps", 2]
    found = as_json(*words)
    assert (found["parameters"], found["threads"], found["steps"]) == (100_000, 1, 2)
    assert "ms" in program(*words).stdout


@pytest.mark.parametrize("text", ["4.1b", "4100m", "0.0041T", "4,100,000,000", "4_100_000K"])
def test_a_count_and_a_choice_may_be_spelt_in_the_usual_ways(text):
    planned = as_json("plan", "--parameters", text, "--dtype", "BF16", "--rule", "AdamW")
    assert (planned["parameters"], planned["weights"]) == (4_100_000_000, 8_200_000_000)


@pytest.mark.parametrize("text", ["1,5B", ",100", "7,0000", "7_", "7bb"])
def test_a_count_that_may_mean_something_else_is_refused(text):
    assert text in program("plan", "--parameters", text, code=2).stderr


def test_plan_shows_where_the_bytes_are_with_each_offload():
    window = 256 * 2**20
    found = as_json("plan", "--parameters", "7B")["choices"]
    assert [(c["gpu"], c["host"], c["disk"]) for c in found] == [
        (98e9, 0, 0),
        (28e9, 70e9, 0),
        (14e9 + window, 84e9, 0),
        (28e9, window, 70e9),
        (14e9 + window, 14e9 + window, 70e9),
    ]


@pytest.mark.parametrize(
    ("line", "offload", "moments"),
    [
        ("--fit 100GB --activations 2GB", "False", "fp32"),
        ("--fit 100GB", "True", "fp32"),
        ("--fit 80GB", "True", "fp32"),
        ("--fit 24GB", "Offload(gradients=True)", "fp32"),
        ("--fit 24GB --host 64GB", "Offload(gradients=True, path=...)", "fp32"),
        ("--fit 24GB --host 64GB --disk 0", "Offload(gradients=True)", "bf16"),
        ("--fit 24GB --host 90GB --accumulate yes", "Offload(gradients=True, path=...)", "fp32"),
        ("--fit 24GB --host 90GB --disk 0 --ema yes", "Offload(gradients=True)", "bf16"),
        ("--fit 96GB --host 0 --disk 0", "False", "bf16"),
        ("--fit 80GB --moments 8bit", "False", "8bit"),
        ("--fit 40GB --zero 2 --ranks 8", "False", "fp32"),
    ],
)
def test_plan_names_the_most_exact_set_up_that_fits(line, offload, moments):
    words = ["plan", "--parameters", "7B", *line.split()]
    fit = as_json(*words)["fit"]
    assert (fit["offload"], fit["moments"], fit["master_weights"]) == (offload, moments, True)
    assert f"fits is offload={offload}" in program(*words).stdout


def test_plan_counts_float32_sums_and_an_average_as_the_optimizer_holds_them():
    param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    opt = halfstep.AdamW([param], accumulate_in_fp32=True, ema=0.9)
    for is_last in (False, True):
        opt.backward(param.float().sum())
        if not is_last:
            opt.step()
    planned = as_json("plan", "--parameters", 4096, "--accumulate", "yes", "--ema", "yes")
    held = opt.memory()
    del held["buffers"]
    assert {key: planned[key] for key in held} == held
    assert planned["total"] == sum(held.values())


def test_plan_says_what_is_too_small():
    words = ["plan", "--parameters", "7B", "--fit"]
    assert as_json(*words, "12GB")["fit"] is None
    assert as_json(*words, "24GB", "--ranks", 8)["fit"] is None  # DDP keeps its gradients.
    assert "at least 14.27 GB" in program(*words, "12GB").stdout
    assert "the host or the disk" in program(*words, "24GB", "--host", "1GB").stdout


@pytest.mark.parametrize("text", ["98GB", "98 gb", "98G", "98,000MB", "0.098TB", "91.27GiB"])
def test_a_size_may_be_spelt_in_the_usual_ways(text):
    words = ["plan", "--parameters", "7B", "--fit", text, "--activations"]
    assert [as_json(*words, room)["fit"]["offload"] for room in ("0", "1GB")] == ["False", "True"]


@pytest.mark.parametrize("text", ["24", "24B", "1,5GB", "GB", "-1GB", "nanGB", "24GBs"])
def test_a_size_that_may_mean_something_else_is_refused(text):
    assert text in program("plan", f"--fit={text}", code=2).stderr
