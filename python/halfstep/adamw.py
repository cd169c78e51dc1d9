"""AdamW."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep import _native
from halfstep._groups import Models, Params
from halfstep._values import fields, number
from halfstep.errors import ArgumentError
from halfstep.loss_scale import DynamicLossScale
from halfstep.optimizer import Optimizer
from halfstep.parallel import Choice
from halfstep.zero import Zero


class AdamW(Optimizer):
    """torch.optim.AdamW with float32 masters, loss scaling, an overflow check and clipping.

    Args:
        params: a module, a list of modules, or parameters, named parameters or groups.
        lr, betas, eps, weight_decay, maximize: as in torch.
        foreach, capturable, fused: accepted for torch's sake; there is one implementation.
        max_grad_norm: clip the gradients to this norm.
        norm_type: any p >= 1, or inf.
        clip_per_group: clip each group by its own norm.
        loss_scale: "auto" is dynamic if any parameter is float16, and else none. Or "dynamic",
            None, a number, or a DynamicLossScale.
        max_skipped_steps: raise NonFiniteError after this many skips in a row that a lower loss
            scale cannot cure. None never raises.
        offload: keep the state of GPU parameters in pinned host memory, and update it there.
        parallel: the ranks that step together. None finds out from the parameters, and False
            keeps the step local.
        zero: in place of DDP, 1 shards the state and 2 the gradients too. Or a Zero.
        model: gives the parameters' names when `params` does not.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        norm_type: float | str = 2.0,
        clip_per_group: bool = False,
        loss_scale: float | str | DynamicLossScale | None = "auto",
        max_skipped_steps: int | None = 100,
        offload: bool = False,
        parallel: Choice = None,
        zero: int | Zero = 0,
        model: Models | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            norm_type=norm_type,
            clip_per_group=clip_per_group,
            loss_scale=loss_scale,
            max_skipped_steps=max_skipped_steps,
            offload=offload,
            parallel=parallel,
            zero=zero,
            model=model,
        )

    @staticmethod
    def _hyperparameters(group: Mapping[str, Any]) -> _native.Hyperparameters:
        lr, betas, eps, decay = fields("The group", group, "lr", "betas", "eps", "weight_decay")
        for unsupported in ("amsgrad", "differentiable"):
            if group.get(unsupported):
                raise ArgumentError(f"{unsupported}=True is not supported.")
        if not group.get("decoupled_weight_decay", True) and decay != 0:
            raise ArgumentError(
                "decoupled_weight_decay=False is Adam's weight decay, and this is AdamW."
            )
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ArgumentError(f"betas must be two numbers, not {betas!r}.")
        return _native.Hyperparameters(
            number("lr", lr),
            number("betas[0]", betas[0]),
            number("betas[1]", betas[1]),
            number("eps", eps),
            number("weight_decay", decay),
            bool(group.get("maximize")),
        )
