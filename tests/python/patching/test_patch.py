"""What `patch` declines, with no other library installed. tests/slow/peers has the real ones."""

import subprocess
import sys

import pytest
import torch

import halfstep

FP16 = "deepspeed.runtime.fp16.fused_optimizer.FP16_Optimizer"
ZERO = "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer"
MEGATRON = "megatron.core.optimizer.optimizer.Float16OptimizerWithFloat16Params"
CHAINED = "megatron.core.optimizer.optimizer.ChainedOptimizer"


def class_called(name, *bases, **members):
    module, _, name = name.rpartition(".")
    return type(name, bases, {"__module__": module, "step": lambda self: None, **members})


def check_declined(optimizer, reason):
    before = dict(getattr(optimizer, "__dict__", {}))
    with pytest.warns(UserWarning, match=reason) as caught:
        assert halfstep.patch(optimizer) is False
    assert [warning.filename for warning in caught] == [__file__]
    assert getattr(optimizer, "__dict__", {}) == before
    assert halfstep.unpatch(optimizer) is False


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        "adam",
        class_called(FP16),
        class_called("apex.fp16_utils.fp16_optimizer.FP16_Optimizer")(),
        class_called("megatron.core.optimizer.distrib_optimizer.DistributedOptimizer")(),
    ],
    ids=["none", "text", "a class", "apex", "distributed"],
)
def test_unknown_class_is_declined(optimizer):
    check_declined(optimizer, f"{type(optimizer).__name__}: its class is none of FP16_Optimizer")


def test_torch_optimizer_is_pointed_to_wrap():
    check_declined(torch.optim.SGD([torch.ones(1)]), "halfstep.wrap")


def test_subclass_is_declined():
    check_declined(class_called("mine.Mine", class_called(ZERO))(), "subclass of DeepSpeedZero")


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        (FP16, "overflow_checker"),
        (ZERO, "get_grad_norm_direct"),
        (MEGATRON, "grad_scaler"),
        (CHAINED, "chained_optimizers"),
    ],
)
def test_missing_members_are_named(name, missing):
    check_declined(class_called(name)(), f"it lacks .*{missing}")


@pytest.mark.parametrize("name", [FP16, MEGATRON, CHAINED])
def test_step_that_is_already_replaced_stays(name):
    optimizer = class_called(name)()
    optimizer.step = print
    check_declined(optimizer, "something else has replaced its step")


def test_no_other_library_is_imported():
    code = "import sys, halfstep; assert not {'deepspeed', 'megatron'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
