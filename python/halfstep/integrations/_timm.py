"""Adds halfstep's rules to timm's registry of optimizers."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import nn

from halfstep.errors import UnavailableError
from halfstep.integrations._optim_args import rules
from halfstep.optim.groups import split_groups
from halfstep.optim.muon import Muon, route_groups
from halfstep.optim.optimizer import Optimizer

_PREFIX = "halfstep_"
# timm reads only the last word of a name, so it needs each rule under a name of one word too.
_JOINED = "halfstep"


def register() -> None:
    """Makes "halfstep_adamw", and each other rule, a name that timm's factory takes."""
    # Not at the top: the import of timm.optim may itself call this function.
    from timm import __version__, optim

    registry = getattr(getattr(optim, "_optim_factory", None), "default_registry", None)
    if registry is None:
        raise UnavailableError(
            f"timm {__version__} has no registry of optimizers: pip install 'timm>=1.0.12'",
            name="timm",
        )
    known = set(registry.list_optimizers())
    for rule in rules().values():
        word = rule.__name__.lower()
        if _PREFIX + word not in known:
            registry.register(
                optim.OptimInfo(_PREFIX + word, _muon if rule is Muon else rule, **_traits(rule))
            )
            registry.register_alias(_JOINED + word, _PREFIX + word)
    if getattr(registry.create_optimizer, "func", None) is not _create:
        registry.create_optimizer = partial(_create, registry, registry.create_optimizer)


def _traits(rule: type[Optimizer]) -> dict[str, Any]:
    takes = inspect.signature(rule.__init__).parameters
    return {
        "description": f"halfstep.{rule.__name__}, fused, with float32 master weights",
        "has_eps": "eps" in takes,
        "has_momentum": "momentum" in takes,
        "has_betas": "betas" in takes or rule is Muon,
        "num_betas": len(takes["betas"].default) if "betas" in takes else 2,
        # timm's "sgd" is Nesterov's, and the prefix must not change the update.
        "defaults": {"nesterov": True} if "nesterov" in takes else None,
    }


def _create(
    registry: Any,
    create: Callable[..., Any],
    /,
    model_or_params: Any,
    opt: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The registry's `create_optimizer`, which would take "halfstep_adamw" for torch's "adamw"."""
    before, prefix, word = opt.lower().replace(_PREFIX, _JOINED).rpartition(_JOINED)
    if not prefix:
        return create(model_or_params, opt, *args, **kwargs)
    rule = registry.get_optimizer_info(_PREFIX + word).opt_class
    if "foreach" not in inspect.signature(rule).parameters:
        kwargs.pop("foreach", None)
    if isinstance(model_or_params, nn.Module):
        kwargs.setdefault("model", model_or_params)  # timm's groups have no names.
    return create(model_or_params, before + prefix + word, *args, **kwargs)


@wraps(Muon, updated=())
def _muon(params: Any, **keywords: Any) -> Muon:
    """timm sorts the parameters into groups by their decay, and Muon must route those."""
    # As in timm's own Muon, `betas` and `eps` are those of its AdamW.
    adamw = {key: keywords[key] for key in ("betas", "eps") if key in keywords}
    keywords.pop("betas", None)
    if (model := keywords.get("model")) is not None:
        keywords["adamw"] = adamw | keywords.get("adamw", {})
        params, keywords = route_groups(split_groups(params)[0], model, keywords)
    return Muon(params, **keywords)
