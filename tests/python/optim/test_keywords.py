"""What an optimizer shows of its keywords, and what it says to a wrong one."""

import inspect
import pydoc

import pytest
import torch

import halfstep
from halfstep.optim.keywords import Keywords
from ranks import on_ranks

BUILDERS = [
    halfstep.Adam,
    halfstep.AdamW,
    halfstep.SGD,
    halfstep.Lion,
    halfstep.AdEMAMix,
    halfstep.wrap,
]


def layer():
    return torch.nn.Linear(2, 2).bfloat16()


def shown(opt):
    lines = repr(opt).partition("Parameter Group")[0].splitlines()[1:]
    return dict(line.split(": ") for line in lines)


def test_repr_shows_clipping_the_loss_scale_and_the_format_and_then_torchs_groups():
    plain = {"max_grad_norm": "None", "loss_scale": "auto", "zero": "0"}
    assert shown(halfstep.AdamW(layer())) == plain | {"moments": "fp32", "master_weights": "True"}
    assert shown(halfstep.wrap(torch.optim.SGD(layer().parameters()))) == plain | {"wraps": "SGD"}
    groups = [{"params": layer().parameters(), "moments": "8bit"}, {"params": layer().parameters()}]
    opt = halfstep.AdamW(groups, lr=0.25, loss_scale="dynamic", master_weights=False, norm_type=1)
    opt.max_grad_norm = 2
    assert shown(opt) == {
        "max_grad_norm": "2.0",
        "loss_scale": "dynamic (torch)",
        "norm_type": "1.0",
        "moments": "8bit, fp32",
        "master_weights": "False",
        "zero": "0",
    }
    assert repr(opt).endswith(torch.optim.Optimizer.__repr__(opt).partition("\n")[2])


@on_ranks(2)
def test_repr_shows_zeros_stage():
    assert shown(halfstep.AdamW(layer(), zero=2))["zero"] == "2"


@pytest.mark.parametrize("build", BUILDERS)
def test_help_and_the_signature_have_every_keyword_with_its_default(build):
    text, parameters = (
        pydoc.render_doc(build, renderer=pydoc.plaintext),
        inspect.signature(build).parameters,
    )
    for name in Keywords.__annotations__:
        assert f"{name}={parameters[name].default!r}" in text
        assert f"\n    {name}: " in build.__doc__
    first = torch.optim.SGD(layer().parameters()) if build is halfstep.wrap else layer()
    assert shown(
        build(first, **{name: parameters[name].default for name in Keywords.__annotations__})
    )


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("max_norm", "'max_grad_norm'"),
        ("weight_decy", "'weight_decay'"),
        ("Zero", "'zero'"),
        ("beta1", "'betas'"),
        ("learning_rate", "'lr'"),
        ("grad_clip", "'max_grad_norm'"),
        ("data_group", "key of a parameter group"),
    ],
)
def test_a_misspelt_keyword_is_refused_with_the_nearest(typed, hint):
    with pytest.raises(halfstep.ArgumentTypeError, match=f"'{typed}'.*{hint}"):
        halfstep.AdamW(layer(), **{typed: 1})


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("max_grad_norm", "to the optimizer.*clip_per_group"),
        ("loss_scale", "to the optimizer"),
        ("weight_decy", "'weight_decay'"),
        ("weight-decay", "'weight_decay'"),
        ("wieght_decay", "'weight_decay'"),
        ("master_weight", "'master_weights'"),
        ("beta1", "'betas'"),
        ("LR", "'lr'"),
        ("max_grad_nrom", "'max_grad_norm'"),
        ("learning_rate", "'lr'"),
    ],
)
def test_a_group_key_that_would_be_ignored_is_refused(key, hint):
    opt, group = halfstep.AdamW(layer()), {"params": [*layer().parameters()], key: 1}
    for call in (lambda: halfstep.AdamW([group]), lambda: opt.add_param_group(group)):
        with pytest.raises(halfstep.ArgumentError, match=f"'{key}'.*{hint}"):
            call()
    assert len(opt.param_groups) == 1


def test_a_groups_own_keys_stay():
    keys = ("name", "model", "lr_scale", "initial_lr", "max_lr", "momentum", "wd_mult", "role", 7)
    opt = halfstep.AdamW([{"params": layer().parameters()} | dict.fromkeys(keys, 1)])
    assert all(opt.param_groups[0][key] == 1 for key in keys)
