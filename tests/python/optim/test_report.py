"""What the optimizer tells its user: the report, the log, and its memory."""

import logging

import pytest
import torch

import halfstep
from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    NAN,
    adamw,
    drain_reports,
    fixed_buffers,
    make_model,
    make_param,
    make_params,
    named,
    set_grads,
    step,
    train,
)


@pytest.fixture
def log(caplog):
    """Gives the (level, message) pairs that an optimizer has logged so far."""
    caplog.set_level(logging.INFO, logger="halfstep")

    def read(opt):
        drain_reports(opt)
        return [(r.levelname, r.getMessage()) for r in caplog.records if r.name == "halfstep"]

    return read


def test_there_is_no_report_before_the_first_step(device):
    assert adamw(make_params(BF16, device)).report is None


def test_report_of_a_clean_step(device):
    p = make_param((2,), FP16, device)
    opt = adamw([p], max_grad_norm=1.0, loss_scale=8.0)
    p.grad = torch.tensor([24.0, -32.0], dtype=FP16, device=device)
    report = step(opt)
    assert (report.step, report.skipped, report.reason) == (1, False, None)
    assert (report.grad_norm, report.group_norms) == (5.0, {0: 5.0})
    assert report.clip_coef == 1 / (5 + 1e-6)
    assert (report.loss_scale, report.next_loss_scale) == (8.0, 8.0)
    assert report.non_finite == []
    assert "grad_norm" in repr(report)


def test_report_counts_skipped_steps_too(device):
    opt = adamw(make_params(BF16, device))
    train(opt, range(5), overflow_at={1, 4})
    assert opt.report.step == 5


def test_a_report_that_was_kept_still_describes_its_own_step(device):
    opt = adamw(named(make_params(BF16, device)))
    reports = []
    for seed in range(3):
        train(opt, [seed], overflow_at={1})
        reports.append(opt.report)
    assert [(r.step, r.skipped) for r in reports] == [(1, False), (2, True), (3, False)]
    assert [len(r.non_finite) for r in reports] == [0, 1, 0]


def test_report_has_a_time_for_each_phase(device):
    opt = adamw(make_params(BF16, device))
    for seed in range(2):
        train(opt, [seed], overflow_at={1})
        timings = opt.report.timings
        assert list(timings) == ["prepare", "measure", "combine", "decide", "update"]
        assert all(isinstance(seconds, float) for seconds in timings.values())


def test_groups_are_reported_by_a_unique_name_or_else_by_index(device):
    names = [{"name": "body"}, {}, {"name": "twin"}, {"name": "twin"}]
    params = make_params(FP32, device, [(1,)] * 4)
    opt = adamw([{"params": [p], **name} for p, name in zip(params, names, strict=True)])
    for i, p in enumerate(params):
        p.grad = torch.full_like(p, i + 1.0)
    report = step(opt)
    assert report.group_norms == {"body": 1.0, 1: 2.0, 2: 3.0, 3: 4.0}
    assert report.group_clip_coefs == dict.fromkeys(report.group_norms, 1.0)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda model: adamw(model), "2.bias"),
        (lambda model: adamw(model.named_parameters()), "2.bias"),
        (lambda model: adamw([{"params": model[2].parameters()}], model=model), "2.bias"),
        (lambda model: adamw(model.parameters()), "param_groups[0][3]"),
        (lambda model: adamw(model.parameters(), model=model[0]), "param_groups[0][3]"),
    ],
    ids=["module", "named", "model_keyword", "unnamed", "outside_the_model"],
)
@pytest.mark.parametrize("reloaded", [False, True])
def test_names_come_from_whatever_the_user_gave(device, build, name, reloaded):
    model = make_model(BF16, device)
    opt = build(model)
    if reloaded:
        opt.load_state_dict(opt.state_dict())
    set_grads(model.parameters(), 0)
    model[2].bias.grad[0] = NAN
    assert [entry.name for entry in step(opt).non_finite] == [name]


def test_parameters_of_several_modules_get_distinct_names(device):
    opt = adamw([make_model(BF16, device), make_model(BF16, device)])
    set_grads(opt.param_groups[0]["params"], 0, scale=NAN)
    assert len({entry.name for entry in step(opt).non_finite}) == 8


def test_clean_steps_log_and_print_nothing(device, log, capfd):
    opt = adamw(make_params(FP16, device), loss_scale=8.0, max_grad_norm=0.1)
    train(opt, range(3))
    assert log(opt) == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "make_scale",
    [lambda: None, lambda: 8.0, lambda: halfstep.DynamicLossScale(init_scale=4.0, min_scale=4.0)],
    ids=["none", "static", "at_the_floor"],
)
def test_a_skip_that_no_scale_explains_is_a_warning_with_the_name(device, log, make_scale):
    opt = adamw(named(make_params(FP16, device)), loss_scale=make_scale())
    train(opt, range(3), overflow_at={1})
    ((level, message),) = log(opt)
    assert level == "WARNING"
    assert "layer0.weight" in message


def test_a_skip_under_a_dynamic_scale_is_info_with_the_new_scale(device, log):
    opt = adamw(make_params(FP16, device), loss_scale=halfstep.DynamicLossScale(init_scale=512.0))
    train(opt, range(3), overflow_at={1})
    lines = log(opt)
    assert {level for level, _ in lines} == {"INFO"}
    assert any("256" in message for _, message in lines)


def test_growth_of_the_scale_is_info(device, log):
    scale = halfstep.DynamicLossScale(init_scale=128.0, growth_interval=2)
    opt = adamw(make_params(FP16, device), loss_scale=scale)
    train(opt, range(3))
    ((level, message),) = log(opt)
    assert level == "INFO"
    assert "256" in message


def test_memory_counts_bytes_by_kind(device, dtype):
    size = 100_000
    opt = adamw(make_params(dtype, device, [(size - 7,), (7,)]))
    kinds = ("weights", "gradients", "masters", "moments")
    assert [opt.memory()[kind] for kind in kinds] == [dtype.itemsize * size, 0, 0, 0]

    train(opt, [0])
    per_element = {FP16: (2, 2, 4, 8), BF16: (2, 2, 2, 8), FP32: (4, 4, 0, 8), FP64: (8, 8, 0, 16)}
    memory = opt.memory()
    assert [memory[kind] for kind in kinds] == [n * size for n in per_element[dtype]]
    assert 0 <= memory["buffers"] < size + fixed_buffers(device)


def test_state_takes_ten_bytes_for_each_bf16_parameter(device):
    size = 100_000
    opt = adamw(make_params(BF16, device, [(size,)]))
    train(opt, [0])
    storages = [tensor.untyped_storage() for s in opt.state.values() for tensor in s.values()]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert 10 * size <= held < 10.05 * size
