"""The part of an optimizer that reads and changes its settings in mid-run."""

from torch import Tensor

from halfstep._linked import Linked
from halfstep._values import number, optional
from halfstep.errors import ArgumentError
from halfstep.loss_scale import DynamicLossScale


def choose_scale(choice: float | str | DynamicLossScale | None) -> float | DynamicLossScale | None:
    """None stands for "auto" here."""
    if isinstance(choice, DynamicLossScale):
        return choice
    if not isinstance(choice, str):
        return 1.0 if choice is None else number("loss_scale", choice)
    if choice not in ("auto", "dynamic"):
        raise ArgumentError(
            "loss_scale must be 'auto', 'dynamic', None, a number or a DynamicLossScale, "
            f"not {choice!r}."
        )
    return DynamicLossScale() if choice == "dynamic" else None


class Settings(Linked):
    @property
    def max_grad_norm(self) -> float | None:
        """The norm that steps clip to. All ranks must set the same."""
        limit: float | None = self._options["max_grad_norm"]
        return limit

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        limit = optional(number, "max_grad_norm", norm)
        self._link.engine.set_max_grad_norm(limit)
        self._options["max_grad_norm"] = limit

    @property
    def loss_scale(self) -> float:
        """The scale that the next step's gradients carry; 1.0 with none."""
        return self._link.on_stream().loss_scale()

    def override_loss_scale(self, scale: float | None) -> None:
        """Pins the scale until given None. After `backward`, it waits for that step to end."""
        self._link.on_stream().override_loss_scale(optional(number, "The loss scale", scale))
        self._gradients.refresh()

    def get_lr(self) -> float:
        """The first group's learning rate."""
        return number("lr", self.param_groups[0]["lr"])

    def set_lr(self, lr: float) -> None:
        """Sets every group's learning rate. One that is a tensor is changed in place."""
        value = number("lr", lr)
        self._hyperparameters({**self.defaults, "lr": value})
        for group in self.param_groups:
            if isinstance(group.get("lr"), Tensor):
                group["lr"].detach().fill_(value)
            else:
                group["lr"] = value
        self._sync()
        # For replays of a CUDA graph, which do not come by `step`.
        self._link.send_hyperparameters(self.param_groups)
