"""The fused optimizers. Each takes torch's arguments, and the keywords of `halfstep.Optimizer`.

`foreach`, `fused` and `capturable` are accepted for torch's sake: there is one implementation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from halfstep import _native
from halfstep._conventions import check_adam, checked_params
from halfstep._groups import Params
from halfstep._values import fields, number
from halfstep.errors import ArgumentError
from halfstep.optimizer import Keywords, Optimizer

Betas = tuple[float | Tensor, float | Tensor]


def _numbers(group: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """The settings of these names, with `lr`, `weight_decay` and `maximize`, as C++ takes them."""
    if group.get("differentiable"):
        raise ArgumentError("differentiable=True is not supported.")
    keys = ("lr", "weight_decay", *keys)
    values = dict(zip(keys, fields("The group", group, *keys), strict=True))
    betas = values.pop("betas", (0.0, 0.0))
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ArgumentError(f"betas must be two numbers, not {betas!r}.")
    return {key: number(key, value) for key, value in values.items()} | {
        "beta1": number("betas[0]", betas[0]),
        "beta2": number("betas[1]", betas[1]),
        "maximize": bool(group.get("maximize")),
    }


def _defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    others = ("self", "params", "keywords", "__class__")
    return {key: value for key, value in arguments.items() if key not in others}


class _AdamRule(Optimizer):
    _RULE = "adamw"
    _SETTINGS = (*Optimizer._SETTINGS, "betas", "eps", "amsgrad", "decoupled_weight_decay")

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        return _native.Hyperparameters(
            **_numbers(group, "betas", "eps"),
            amsgrad=bool(group.get("amsgrad")),
            coupled_decay=not group.get("decoupled_weight_decay", True),
        )


class Adam(_AdamRule):
    """torch.optim.Adam with float32 masters, loss scaling, an overflow check and clipping."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = _defaults(locals())
        check_adam(defaults)
        super().__init__(checked_params(params), defaults, **keywords)


class AdamW(_AdamRule):
    """torch.optim.AdamW with float32 masters, loss scaling, an overflow check and clipping."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = _defaults(locals()) | {"decoupled_weight_decay": True}
        check_adam(defaults)
        super().__init__(checked_params(params), defaults, **keywords)

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        if not group.get("decoupled_weight_decay", True) and group.get("weight_decay") != 0:
            raise ArgumentError(
                "decoupled_weight_decay=False is Adam's weight decay, and this is AdamW. Use "
                "halfstep.Adam."
            )
        return _AdamRule._hyperparameters(group)


class SGD(Optimizer):
    """torch.optim.SGD with float32 masters, loss scaling, an overflow check and clipping."""

    _RULE = "sgd"
    _SETTINGS = (*Optimizer._SETTINGS, "momentum", "dampening", "nesterov")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(checked_params(params), _defaults(locals()), **keywords)

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        return _native.Hyperparameters(
            **_numbers(group, "momentum", "dampening"), nesterov=bool(group.get("nesterov"))
        )


class Lion(Optimizer):
    """Lion (Chen et al., 2023) with float32 masters, loss scaling, an overflow check and clipping.

    Each weight moves by `lr` against the sign of a blend of its gradient and its moment.
    """

    _RULE = "lion"
    _SETTINGS = (*Optimizer._SETTINGS, "betas")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(checked_params(params), _defaults(locals()), **keywords)

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        return _native.Hyperparameters(**_numbers(group, "betas"))
