"""Names with characters that a terminal obeys, or that UTF-8 lacks."""

import pytest
import torch
from torch import nn

import halfstep
from helpers import BF16, make_param

COLOURED, SHOWN = "w\x1b[31m\x9b\r", r"w\x1b[31m\x9b\x0d"
BROKEN = "w\ud800"


def test_control_characters_are_spelt_out_in_warnings_and_errors(tmp_path, caplog):
    p = make_param((3,), BF16, "cpu")
    opt = halfstep.AdamW([(COLOURED, p)], max_skipped_steps=2)
    halfstep.save(tmp_path, opt)
    other = halfstep.AdamW([("other", make_param((3,), BF16, "cpu"))])
    with pytest.raises(halfstep.CheckpointError) as unfit:
        halfstep.load(tmp_path, other)
    halfstep.load(tmp_path, other, strict=False)
    p.grad = torch.full_like(p, torch.nan)
    opt.step()
    assert opt.report.non_finite[0].name == COLOURED
    with pytest.raises(halfstep.NonFiniteError) as hopeless:
        opt.step()
    timer = halfstep.Stragglers(every=1)
    with timer.section(COLOURED):
        pass
    assert len(caplog.messages) >= 2
    for text in (*caplog.messages, str(unfit.value), str(hopeless.value), str(timer.step())):
        assert SHOWN in text
        assert text.replace("\n", "").isprintable()


def test_a_lone_surrogate_in_a_name_is_refused_as_such(tmp_path):
    p = make_param((3,), BF16, "cpu")
    model = nn.Module()
    model.register_buffer(BROKEN, torch.ones(1))
    for call in (
        lambda: halfstep.AdamW([(BROKEN, p)]),
        lambda: halfstep.AdamW([{"params": [p], "name": BROKEN}]),
        lambda: halfstep.AdamW([p]).log({BROKEN: 1}),
        lambda: halfstep.Stragglers().section(BROKEN),
        lambda: halfstep.save(tmp_path, None, model),
        lambda: halfstep.nn.normal_(p, 1.0, name=BROKEN),
    ):
        with pytest.raises(halfstep.ArgumentError, match=r"'w\\ud800' has a lone surrogate"):
            call()
    with pytest.raises(halfstep.ArgumentError, match="not a path"):
        halfstep.save(BROKEN, None, extra=1)
