"""Which of a model's parameters go to Muon."""

import pytest
import torch
from torch import nn

from halfstep import ArgumentError, Muon


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4, bias=False)
        self.experts_in = nn.Parameter(torch.ones(4, 8, 16))
        self.experts_bias = nn.Parameter(torch.ones(4, 1, 16))


def language_model(head_name="lm_head", outputs=30):
    block = nn.ModuleDict(
        {
            "qkv": nn.Linear(8, 24),
            "gate": nn.Linear(8, 32, bias=False),
            "norm": nn.LayerNorm(8),
            "moe": Experts(),
            "output": nn.Linear(32, 8, bias=False),
        }
    )
    layers = {"tokens": nn.Embedding(30, 8), "blocks": nn.ModuleList([block])}
    return nn.ModuleDict(layers | {head_name: nn.Linear(8, outputs, bias=False)})


def to_muon(model, **options):
    opt = Muon(model, **options)
    held = [p for group in opt.param_groups for p in group["params"]]
    assert sorted(map(id, held)) == sorted(map(id, model.parameters()))
    own = {p for group in opt.param_groups if group.get("rule") != "adamw" for p in group["params"]}
    return {name for name, p in model.named_parameters() if p in own}


HIDDEN = {f"blocks.0.{n}" for n in ("qkv.weight", "gate.weight", "moe.experts_in", "output.weight")}


def test_hidden_matrices_and_experts_go_to_muon():
    assert to_muon(language_model()) == HIDDEN
    assert to_muon(language_model("classifier", 2)) == HIDDEN
    assert to_muon(language_model("last")) == HIDDEN  # It has a row for each token.


def test_a_tied_head_goes_to_adamw():
    model = language_model("last")
    model.last.weight = model.tokens.weight
    model["after"] = nn.Linear(8, 8, bias=False)
    assert to_muon(model) == HIDDEN | {"after.weight"}


def test_a_head_that_cannot_be_found_must_be_named():
    model = language_model("last", 5)
    with pytest.raises(ArgumentError, match=r"cannot find its output head.*head=None"):
        Muon(model)
    assert to_muon(model, head=model.last) == HIDDEN
    assert to_muon(model, head=None) == HIDDEN | {"last.weight"}
    with pytest.raises(ArgumentError, match="not the model's"):
        Muon(model, head=nn.Linear(2, 2))


def test_a_small_head_does_not_hide_the_real_one_nor_a_subclass_an_embedding():
    class Table(nn.Embedding):
        pass

    layers = {"tok": Table(30, 8), "h": nn.Linear(8, 8), "logits": nn.Linear(8, 30)}
    assert to_muon(nn.ModuleDict(layers | {"value_head": nn.Linear(8, 2)})) == {"h.weight"}


def test_the_last_layer_is_no_head_where_another_is_named():
    layers = {"head": nn.Linear(8, 2), "multi_head": nn.Linear(8, 8), "last": nn.Linear(8, 8)}
    assert to_muon(nn.ModuleDict(layers)) == {"multi_head.weight", "last.weight"}


def test_a_wide_router_goes_to_adamw_with_its_adapter():
    model = language_model()
    parts = {"base_layer": nn.Linear(8, 64), "lora_A": nn.Linear(8, 2), "lora_B": nn.Linear(2, 64)}
    model.blocks[0].moe.gate = nn.ModuleDict(parts)
    assert to_muon(model) == HIDDEN


def test_hidden_convolutions_go_to_muon():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 32, 3),
        nn.Conv1d(32, 32, 3),
        nn.Linear(32, 10),
    )
    assert to_muon(model) == {"3.weight", "4.weight"}


def test_torchs_transformer_layer():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 3))
    leaves = ("self_attn.in_proj_", "self_attn.out_proj.", "linear1.", "linear2.")
    assert to_muon(model) == {f"0.{leaf}weight" for leaf in leaves}


def test_one_learning_rate_serves_both_rules_and_repr_shows_the_routes():
    opt = Muon(
        language_model(), 0.01, adamw={"betas": (0.8, 0.9)}, blocks={"qkv.weight": (8, 8, 8)}
    )
    matrices, split, rest = opt.param_groups
    assert matrices["adjust_lr_fn"] == split["adjust_lr_fn"] == "match_rms_adamw"
    assert (rest["lr"], rest["betas"], rest["eps"]) == (0.01, (0.8, 0.9), 1e-8)
    assert "group 1, muon: blocks.*.qkv.weight\n" in repr(opt)
    assert "group 2, adamw: tokens.weight, " in repr(opt)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"blocks": {"kvq.weight": (8, 16)}}, "names none"), ({"adamw": {"beta": 0.9}}, "betas")],
)
def test_a_misspelt_setting_is_refused(options, message):
    with pytest.raises((ArgumentError, TypeError), match=message):
        Muon(language_model(), **options)
