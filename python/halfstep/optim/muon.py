"""`Muon`."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from torch import Tensor, nn
from typing_extensions import Unpack

from halfstep import _native, _params
from halfstep._params import Group, Params
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Parallel, find_ddp, raise_on_all_ranks
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optim import matrices
from halfstep.optim.conventions import checked_params
from halfstep.optim.formats import RULES
from halfstep.optim.groups import split_groups
from halfstep.optim.keywords import Keywords, check_keywords, with_keywords
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.routing import Head, HeadClues, Router

Quintic = tuple[float, float, float]


@with_keywords
class Muon(Optimizer):
    """Muon with float32 master weights, for a whole model and in any parallel layout.

    With the clipped gradient g, and NS the Newton-Schulz iteration on a matrix divided by its
    norm::

        m = momentum * m + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g  # With nesterov. Otherwise, u = m.
        w = w * (1 - lr * weight_decay) - lr * scale * NS(u)

    The state holds m as `momentum_buffer`. For a matrix of r rows and c columns, `adjust_lr_fn`
    chooses the scale::

        "original"            sqrt(max(1, r / c))
        "match_rms_adamw"     0.2 * sqrt(max(r, c))
        "spectral_unclamped"  sqrt(r / c)

    As in torch, the first and the last assume that rows are outputs. In GPT-2's `Conv1D` they are
    not.

    A parameter group may have two more keys. "blocks" lists the sizes of blocks to orthogonalise
    separately. They must add up to the rows of the unsplit matrix, or else to its columns.
    "stacked" says how to read a tensor of more than two dimensions: True takes the last two as a
    matrix, and False flattens all but the first. A tensor of three dimensions needs it, and for
    more the default is False.

    Args:
        params: a module, or parameters or groups. A module's hidden matrices, convolution kernels
            and stacked experts go to Muon, and the rest to AdamW; `repr` shows which went where.
            Parameters and groups go to Muon, unless a group names another "rule".
        lr: the learning rate.
        weight_decay: the decoupled weight decay.
        momentum: the decay of m.
        nesterov: whether to use Nesterov momentum.
        ns_coefficients: the three coefficients of every Newton-Schulz step, a list with three for
            each step, or "polar_express".
        eps: the least norm that a matrix is divided by.
        ns_steps: the number of Newton-Schulz steps. The default is 5, or the length of a list of
            coefficients. A shorter list repeats its last step.
        adjust_lr_fn: the scale. The default is "match_rms_adamw" for a module, so that one `lr`
            serves both rules, and otherwise "original".
        maximize: whether to maximise the objective.
        adamw: with a module, the settings of the AdamW group, such as `{"betas": (0.9, 0.95)}`.
        head: with a module, its output layers or their parameters, which go to AdamW. "auto" looks
            for them, and None says that there are none.
        blocks: with a module, block sizes by the end of a parameter's name or by a pattern, such
            as `{"qkv.weight": (512, 128, 128)}`.

    Raises:
        ArgumentError: the module has an embedding, and `head="auto"` finds no output head.
    """

    _RULE = "muon"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Quintic | Sequence[Quintic] | str = matrices.QUINTIC,
        eps: float = 1e-7,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = None,
        *,
        maximize: bool = False,
        adamw: Mapping[str, Any] | None = None,
        head: Head = "auto",
        blocks: Mapping[str, Sequence[int]] | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        params = checked_params(params)
        modules = split_groups(params)[1]
        ddp = find_ddp(modules or _params.as_modules(keywords.get("model")))
        is_replicated = ddp is not None and not ddp.parameters_to_ignore
        if (
            ddp is not None
            and is_replicated
            and keywords.get("parallel") is None
            and not keywords.get("zero")
        ):
            keywords["parallel"] = Parallel(ddp.process_group)  # The replicas share the work.
        if modules:
            params = _groups_of(modules, adamw or {}, head, blocks or {}, keywords.get("parallel"))
            keywords["model"] = keywords.get("model") or modules
        elif adamw or blocks or not isinstance(head, str):
            raise ArgumentError(
                "adamw, head and blocks are for a module. With groups, give one the rule 'adamw', "
                "and another its 'blocks'."
            )
        if ns_steps is None:
            ns_steps = len(ns_coefficients) if matrices.is_list_of_steps(ns_coefficients) else 5
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn or ("match_rms_adamw" if modules else None),
            "maximize": maximize,
        }
        super().__init__(params, defaults, **keywords)

    def _describe(self) -> dict[str, object]:
        names, lines = map(self._engine.native.name, range(len(self._engine.params))), {}
        for index, group in enumerate(self.param_groups):
            own = [next(names, "") for _ in group["params"]]
            patterns = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in own)
            lines[f"group {index}, {group.get('rule', 'muon')}"] = ", ".join(patterns)
        return super()._describe() | lines


def route_groups(
    groups: Sequence[Group], model: nn.Module, keywords: Mapping[str, Any]
) -> tuple[list[Group], dict[str, Any]]:
    """The groups and keywords with which `Muon` routes a trainer's groups as it would `model`."""
    rest = {"adjust_lr_fn": "match_rms_adamw", **keywords}
    own = rest.pop("adamw", {}), rest.pop("head", "auto"), rest.pop("blocks", {})
    routed = _groups_of([model], *own, rest.get("parallel"))
    parted = []
    has_decay = any(group.get("weight_decay") for group in groups)
    for group, routes in product(groups, routed):
        members = set(map(id, routes["params"]))
        if params := [param for param in group["params"] if id(param) in members]:
            shared = {key: value for key, value in group.items() if key != "param_names"}
            # timm marks the groups that are to be left to AdamW.
            rule = {**own[0], "rule": "adamw"} if group.get("use_fallback") else routes
            # The trainer's choice of what does not decay holds, whatever `adamw` says.
            is_exempt = has_decay and group.get("weight_decay") == 0
            exempt = {"weight_decay": 0.0} if is_exempt else {}
            parted.append(shared | rule | exempt | {"params": params})
    return parted, rest


def _groups_of(
    modules: list[nn.Module],
    adamw: Mapping[str, Any],
    head: Head,
    blocks: Mapping[str, Sequence[int]],
    parallel: object,
) -> list[Group]:
    """Collective over a given `parallel`, whose ranks may each have a part of the model."""
    communicator.note_device(param for module in modules for param in module.parameters())
    world = (
        communicator.connect(parallel.group) if isinstance(parallel, Parallel) else _native.Alone()
    )
    with raise_on_all_ranks(world):
        if not isinstance(adamw, Mapping) or not isinstance(blocks, Mapping):
            raise ArgumentTypeError(
                "adamw must be a dict of settings, and blocks one of sizes by name."
            )
        check_keywords(adamw.keys() - {"name", *RULES["adamw"].defaults}, RULES["adamw"].defaults)
        router = Router(modules)
        clues = router.head_clues()
    all_clues = [HeadClues(*told) for told in _from_all(world, clues)]
    is_auto = isinstance(head, str) and head == "auto"
    with raise_on_all_ranks(world):
        heads = router.find_heads(all_clues) if is_auto else router.given_heads(head)
        routes = router.route(heads, blocks)
    groups: list[Group] = [
        {"params": routes.matrices, "name": "muon", "stacked": True},
        {"params": routes.kernels, "name": "muon kernels", "stacked": False},
        *(
            {"params": routes.split[p], "name": f"muon {p}", "stacked": True, "blocks": blocks[p]}
            for p in blocks
        ),
        {"params": routes.others, "name": "adamw", **adamw, "rule": "adamw"},
    ]
    own = [bool(heads) or not is_auto, *(bool(group["params"]) for group in groups)]
    has_head, *is_used = map(any, zip(*_from_all(world, own), strict=False))
    if any(clues.tokens for clues in all_clues) and not has_head:
        raise ArgumentError(
            "This model has an embedding, and Muon cannot find its output head, which would train "
            "badly with Muon. Name it, as in head=model.last_layer, or pass head=None."
        )
    for pattern, used in zip(blocks, is_used[2:], strict=False):
        if not used:
            raise ArgumentError(
                f"blocks has {pattern!r}, which names none of the linear layers that Muon has."
            )
    return [group for group, used in zip(groups, is_used, strict=True) if used]


def _from_all(world: _native.Communicator, values: Sequence[object]) -> list[list[Any]]:
    return [json.loads(text) for text in _native.gather(world, json.dumps(values).encode())]
