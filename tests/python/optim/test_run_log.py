"""What the run log holds, and what it survives."""

import signal
import subprocess
import sys

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    INF,
    NAN,
    adamw,
    close_to,
    differences,
    make_params,
    named,
    params_of,
    set_grads,
    snapshot,
    step,
    train,
    wide,
)
from watched import read_log


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs" / "run.jsonl"


def logged(path, device="cpu", dtype=BF16, **options):
    return adamw(named(make_params(dtype, device)), log_path=path, **options)


def test_each_step_has_its_report_and_the_users_values(device, path):
    opt = logged(path, device, FP16, loss_scale=8.0, max_grad_norm=1.0)
    reports = []
    for seed in range(3):
        train(opt, [seed], overflow_at=[1])
        opt.log({'a "b"\n': [NAN, INF, -INF][seed]}, loss=torch.tensor(seed / 4, device=device))
        reports.append(opt.report)
    opt.flush_log()
    assert read_log(path)[0]["format_version"] == 1
    for line, report in zip(read_log(path, "step"), reports, strict=True):
        for key in ("step", "skipped", "loss_scale", "next_loss_scale"):
            assert line[key] == getattr(report, key)
        assert float(line["grad_norm"]) == report.grad_norm
        assert line["timings"].keys() == report.timings.keys()
    assert read_log(path, "step")[1]["non_finite"][0]["name"] == "layer0.weight"
    assert read_log(path, "values") == [
        {"type": "values", "step": i + 1, 'a "b"\n': word, "loss": i / 4}
        for i, word in enumerate(["NaN", "Infinity", "-Infinity"])
    ]


@pytest.mark.parametrize("options", [{}, {"moments": "8bit"}], ids=["exact", "low-precision"])
def test_the_figures_of_tensors_are_those_of_float64(device, dtype, path, options):
    if options and dtype == torch.float64:
        options = {}
    shapes = ((3,), (300, 301))
    params = make_params(dtype, device, shapes)
    opt = adamw(named(params), log_path=path, log_tensors_every=3, loss_scale=4.0, **options)
    train(opt, range(2))
    set_grads(params, 2, 4.0)
    params[1].grad[:75] = 0
    before = [wide(opt.master(p)) for p in params]
    step(opt)
    opt.flush_log()
    lines = read_log(path, "tensors")
    assert [line["step"] for line in lines] == [1, 3]
    line = lines[1]
    assert line["names"] == ["layer0.weight", "layer1.weight"]
    for i, (p, old) in enumerate(zip(params, before, strict=True)):
        new = wide(opt.master(p))
        assert line["grad_norm"][i] == close_to(wide(p.grad).norm().item() / 4, 1e-6)
        assert line["weight_norm"][i] == close_to(old.norm().item(), 1e-6)
        assert line["update_ratio"][i] == close_to(((new - old).norm() / old.norm()).item(), 1e-6)
        assert line["zero_share"][i] == close_to((p.grad == 0).double().mean().item(), 1e-6)


def test_watching_changes_no_bit(device, dtype, path):
    plain = adamw(make_params(dtype, device))
    watched = logged(path, device, dtype, log_tensors_every=2, skip_spikes=True)
    for opt in (plain, watched):
        train(opt, range(5), overflow_at=[1])
    assert differences(snapshot(plain), snapshot(watched)) == []


def test_as_dict_is_flat_and_numeric():
    params = make_params(BF16, "cpu")
    opt = adamw([{"params": params[:1], "name": "head"}, {"params": params[1:]}])
    train(opt, [0])
    flat = opt.report.as_dict()
    assert all(type(value) in (int, float) for value in flat.values())
    assert flat["group_norm/head"] == opt.report.group_norms["head"]
    assert flat["seconds/update"] == opt.report.timings["update"]


KILLED = """
import os, signal, sys, torch, halfstep
p = torch.nn.Parameter(torch.ones(3))
opt = halfstep.AdamW([("p", p)], log_path=sys.argv[1])
for step in range(1, 8):
    p.grad = torch.ones(3)
    opt.step()
    if step == 4:
        halfstep.save(sys.argv[2], opt)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_it_survives_a_kill_and_a_resume(path, tmp_path):
    command = [sys.executable, "-c", KILLED, path, tmp_path / "saved"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    with path.open("a") as file:
        file.write('{"type":"step","step":8,"ti')
    opt = adamw([("p", torch.nn.Parameter(torch.ones(3)))], log_path=path)
    halfstep.load(tmp_path / "saved", opt)
    train(opt, [0])
    assert [line["step"] for line in read_log(path, "start")] == [0, 4]
    assert [line["step"] for line in read_log(path, "step")] == [1, 2, 3, 4, 5, 6, 7, 5]


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Dear reader")
    with pytest.raises(halfstep.ArgumentError, match="not a halfstep log"):
        logged(path)
    assert path.read_text() == "Dear reader"
    with pytest.raises(halfstep.ArgumentError, match="Is a directory"):
        logged(tmp_path)


def test_a_full_disk_warns_once_and_the_run_goes_on(caplog):
    opt = logged("/dev/full")
    train(opt, range(3))
    assert opt.report.step == 3
    assert ["No space left" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("values", [{"step": 1}, {"a": "text"}, {"a": torch.ones(2)}, {1: 1}])
def test_a_bad_value_is_refused_whole(path, values):
    opt = logged(path)
    train(opt, [0])
    with pytest.raises(halfstep.Error):
        opt.log({"fine": 1.0, **values})
    assert read_log(path, "values") == []


def test_a_value_from_before_a_load_does_not_start_a_new_run(path):
    first, second = logged(path), logged(path)
    train(first, range(2))
    second.log(parameters=3)
    second.load_state_dict(first.state_dict())
    train(second, [2])
    assert [line["step"] for line in read_log(path, "start")] == [0, 2]
    assert read_log(path, "values")[0]["parameters"] == 3


@pytest.mark.parametrize(("scale", "warned"), [(1.0, True), (65536.0, False)])
def test_underflow_in_float16_gets_a_warning(device, path, caplog, scale, warned):
    opt = logged(path, device, FP16, loss_scale=scale)
    for seed in range(4):
        set_grads(params_of(opt), seed, scale * 2.0**-23)
        step(opt)
    opt.flush_log()
    texts = [line["text"] for line in read_log(path, "warning")]
    assert texts == [record.message for record in caplog.records]
    assert ["underflow" in text and "layer2.weight" in text for text in texts] == [True] * warned
