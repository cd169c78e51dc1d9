"""The fused optimizers. Each takes torch's arguments, and the keywords of `halfstep.Optimizer`.

`foreach`, `fused` and `capturable` are accepted for torch's sake: there is one implementation.
"""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from halfstep._params import Group, Params
from halfstep.errors import ArgumentError
from halfstep.optim.conventions import check_adam, checked_params
from halfstep.optim.keywords import Keywords, with_keywords
from halfstep.optim.optimizer import Optimizer

Betas = tuple[float | Tensor, float | Tensor]


def _defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    others = ("self", "params", "keywords", "__class__")
    return {key: value for key, value in arguments.items() if key not in others}


@with_keywords
class Adam(Optimizer):
    """`torch.optim.Adam` with float32 master weights, loss scaling, overflow checks and clipping.

    It takes torch's arguments and defaults. For the master weight w and its unscaled, clipped
    gradient g, step t is::

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        w = w - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    With `amsgrad`, the last line uses the largest v so far. With `decoupled_weight_decay`, the
    decay is `AdamW`'s. In `state[p]`, m is "exp_avg", v is "exp_avg_sq", and the largest v is
    "max_exp_avg_sq".

    `foreach`, `fused` and `capturable` have no effect, and `differentiable=True` is refused.
    """

    _RULE = "adamw"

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


@with_keywords
class AdamW(Optimizer):
    """`torch.optim.AdamW` with float32 master weights, loss scaling, overflow checks and clipping.

    It takes torch's arguments and defaults. The rule is from Loshchilov and Hutter, "Decoupled
    Weight Decay Regularization". For the master weight w and its unscaled, clipped gradient g, step
    t is::

        w = w * (1 - lr * weight_decay)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        w = w - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    With `amsgrad`, the last line uses the largest v so far. In `state[p]`, m is "exp_avg", v is
    "exp_avg_sq", and the largest v is "max_exp_avg_sq".

    `foreach`, `fused` and `capturable` have no effect, and `differentiable=True` is refused.
    """

    _RULE = "adamw"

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

    def _check_kind(self, group: Group) -> None:
        is_coupled = not group.get("decoupled_weight_decay", True)
        if is_coupled and group.get("weight_decay") != 0 and group.get("rule", "adamw") == "adamw":
            raise ArgumentError(
                "decoupled_weight_decay=False is Adam's weight decay, and this is AdamW. Use "
                "halfstep.Adam."
            )


@with_keywords
class SGD(Optimizer):
    """`torch.optim.SGD` with float32 master weights, loss scaling, overflow checks and clipping.

    It takes torch's arguments and defaults. For the master weight w and its unscaled, clipped
    gradient g, a step is::

        g = g + weight_decay * w
        if momentum:
            b = momentum * b + (1 - dampening) * g
            g = g + momentum * b if nesterov else b
        w = w - lr * g

    As in torch, the first step with a momentum sets b = g, and the parameter's step count starts
    again there. In `state[p]`, b is "momentum_buffer".

    `foreach` and `fused` have no effect, and `differentiable=True` is refused.
    """

    _RULE = "sgd"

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


@with_keywords
class Lion(Optimizer):
    """Lion with float32 master weights, loss scaling, overflow checks and clipping.

    The rule is from Chen et al., "Symbolic Discovery of Optimization Algorithms". For the master
    weight w and its unscaled, clipped gradient g, a step is::

        w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    The sign of 0 is 0. In `state[p]`, m is "exp_avg".
    """

    _RULE = "lion"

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


@with_keywords
class AdEMAMix(Optimizer):
    """AdEMAMix with float32 master weights, loss scaling, overflow checks and clipping.

    The rule is from Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older". It adds a
    slow moment s to AdamW. The arguments are those of pytorch-optimizer's class with
    `weight_decouple=True`. For the master weight w and its unscaled, clipped gradient g, step t
    is::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        s = beta3 * s + (1 - beta3) * g
        w = w * (1 - lr * weight_decay)
        w = w - lr * (m / (1 - beta1^t) + alpha * s) / (sqrt(v / (1 - beta2^t)) + eps)

    Over the first `t_alpha_beta3` steps, alpha grows linearly from 0, and the half-life of s grows
    linearly from that of beta1 to that of beta3. In `state[p]`, m is "exp_avg", v is "exp_avg_sq",
    and s is "exp_avg_slow".
    """

    _RULE = "ademamix"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0,
        *,
        alpha: float = 5.0,
        t_alpha_beta3: float | None = None,
        eps: float = 1e-8,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(checked_params(params), _defaults(locals()), **keywords)
