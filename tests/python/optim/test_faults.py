"""Real runs of the example's GPT: an injected fault is named, and a clean run raises no alarm."""

import pytest
import torch

import halfstep
from helpers import BF16, FP16, NAN
from watched import Run, read_log


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.slow
def test_a_clean_run_of_2000_steps_raises_no_alarm(dtype, tmp_path, caplog):
    run = Run(dtype, skip_spikes=True, log_path=tmp_path / "log")
    for _ in range(2000):
        assert run.step().reason != "spike"
    assert [record.message for record in caplog.records] == []
    assert {line["type"] for line in read_log(tmp_path / "log")} == {
        "start",
        "step",
        "values",
        "tensors",
    }


def test_a_bad_batch_is_skipped_and_named(tmp_path, caplog):
    run = Run(skip_spikes=True, log_path=tmp_path / "log")
    for step in range(1, 161):
        run.step(torch.full_like(run.batch(), 200) if step == 150 else None)
    (line,) = [line for line in read_log(tmp_path / "log", "step") if line["skipped"]]
    assert (line["step"], line["reason"]) == (150, "spike")
    (warning,) = [record.message for record in caplog.records]
    assert "150" in warning
    assert line["grown"][0]["name"] in warning


def test_a_layer_that_gives_nan_is_named(tmp_path):
    run = Run(FP16, max_skipped_steps=3, log_path=tmp_path / "log")
    for _ in range(10):
        run.step()
    layer = run.model.blocks[1].mlp[2]
    layer.register_forward_hook(lambda _, __, out: (out.register_hook(lambda g: g * NAN), None)[1])
    with pytest.raises(halfstep.NonFiniteError) as caught:
        for _ in range(100):
            run.step()
    history = str(caught.value)
    assert "finite since step 11" in history
    assert "last tensor with one, 'blocks.1.mlp.2.weight'" in history
    assert "The loss scale went from" in history
    assert "are all finite" in history
    assert read_log(tmp_path / "log")[-1]["text"] == history


def test_weights_that_are_bad_already_are_named():
    run = Run(max_skipped_steps=2)
    run.step()
    run.model.norm.weight.data[3] = NAN
    with pytest.raises(halfstep.NonFiniteError, match=r"already bad: 'norm.weight' \(NaN\)"):
        for _ in range(3):
            run.step()
