"""Hugging Face's Trainer, with halfstep's step."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

from halfstep.distributed.parallel import Parallel
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.integrations import MissingPackageError, _common
from halfstep.integrations._accelerate import Accelerator, PreparedOptimizer
from halfstep.optim.keywords import Keywords
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.rules import AdamW
from halfstep.optim.wrap.wrapped import Wrapped, wrap

# An override of a method that is gone would do nothing, and say nothing.
_OVERRIDDEN = (
    "create_accelerator_and_postprocess",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_maybe_log_save_evaluate",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)
if _gone := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
    raise MissingPackageError(
        f"The Trainer of transformers {transformers.__version__} has no {_gone[0]}, which "
        "halfstep.integrations.Trainer needs. It is known to work with transformers 5.27."
    )


class Trainer(transformers.Trainer):
    """Takes the place of `transformers.Trainer`, or comes before one of its subclasses as a base.

    The AdamW that the arguments describe becomes `halfstep.AdamW`, and any other torch optimizer
    is wrapped.

    Args:
        halfstep: keywords of `halfstep.Optimizer` for that optimizer, such as `{"zero": 2}`.
    """

    accelerator: Accelerator
    optimizer: Any
    optimizer_cls_and_kwargs: Any

    def __init__(self, *args: Any, halfstep: Keywords | None = None, **kwargs: Any) -> None:
        self._keywords: dict[str, Any] = dict(halfstep or {})
        if unknown := sorted(self._keywords.keys() - Keywords.__annotations__.keys()):
            raise ArgumentTypeError(
                f"halfstep= takes {', '.join(Keywords.__annotations__)}, and not {unknown[0]!r}."
            )
        super().__init__(*args, **kwargs)
        if self._keywords and isinstance(self.optimizer, Optimizer):
            raise ArgumentError(
                "The optimizer in optimizers= is already built. Give it the keywords of halfstep=."
            )

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # Trainer has no way to name another class.
        self.accelerator.__class__ = Accelerator

    # The optimizer.

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        model = self.model if model is None else model
        if self.optimizer is None:
            self.optimizer = self._build(model)
        if not _common.halfstep_ones([self.optimizer]):
            self.optimizer = self._wrap(self.optimizer, model)
        # Trainer clears only `p.grad`, and a run that broke off may have left sums or shards.
        _common.innermost(self.optimizer).zero_grad()
        return self.optimizer

    def _build(self, model: nn.Module) -> Any:
        given = self.optimizer_cls_and_kwargs
        rule, settings = given or self.get_optimizer_cls_and_kwargs(self.args, model)
        rule = AdamW if rule is torch.optim.AdamW else rule
        if not (isinstance(rule, type) and issubclass(rule, Optimizer)):
            return super().create_optimizer(model)
        # The base class only holds the groups, in which Trainer decides what decays.
        self.optimizer_cls_and_kwargs = (torch.optim.Optimizer, {"defaults": {}})
        try:
            made = super().create_optimizer(model)
        finally:
            self.optimizer, self.optimizer_cls_and_kwargs = None, given
        if type(made) is not torch.optim.Optimizer:  # Another base class has its own way.
            return made
        return rule(**{"params": made.param_groups, **self._completed(settings, model)})

    def _wrap(self, optimizer: Any, model: nn.Module) -> Optimizer:
        name = type(optimizer).__name__
        if hasattr(optimizer, "train") or "Lomo" in name or "LayerWise" in name:
            raise ArgumentError(
                f"{name} changes the weights outside its step, so halfstep cannot wrap it."
            )
        return wrap(optimizer, **self._completed({}, model))

    def _completed(self, settings: dict[str, Any], model: nn.Module) -> dict[str, Any]:
        """`settings`, plus the `halfstep` keywords and what the training arguments imply."""
        keywords = {"model": model, **settings, **self._keywords}
        if _common.is_on(self.accelerator.scaler):
            keywords.setdefault("loss_scale", "dynamic")
        zero = keywords.get("zero")
        sharded = self.is_fsdp_enabled or getattr(self, "is_distributed_loading_by_transformers", 0)
        if self.args.world_size > 1 and not sharded and not getattr(zero, "stage", zero):
            # DDP will wrap the model, but never sees the float32 sums.
            if keywords.get("accumulate_in_fp32"):
                keywords.setdefault("parallel", Parallel(data=dist.group.WORLD))
            compares = keywords.get("check_replicas_every") is not None
            keywords.setdefault("parallel", Parallel() if compares else False)
        return keywords

    def _stepped(self) -> PreparedOptimizer:
        if not isinstance(self.optimizer, PreparedOptimizer):
            raise ArgumentError(
                f"{type(self).__name__}.create_optimizer made an optimizer that is not halfstep's. "
                "End it with `return super().create_optimizer()`, which wraps that one."
            )
        return self.optimizer

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        for opt in _common.halfstep_ones([self.optimizer]):
            opt.wait()
        return output

    # The step clips and measures, and the log reads its report.

    def _clip_grad_norm(self, model: nn.Module) -> None:
        prepared, limit = self._stepped(), self.args.max_grad_norm
        # Trainer's default gives way to the optimizer's own setting.
        if prepared.max_grad_norm is None or limit != transformers.TrainingArguments.max_grad_norm:
            prepared.clipping.request(limit, "TrainingArguments' max_grad_norm")

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        return None

    def _maybe_log_save_evaluate(self, loss: Any, _norm: Any, *args: Any, **kwargs: Any) -> None:
        report = self._stepped().report
        super()._maybe_log_save_evaluate(loss, report and report.grad_norm, *args, **kwargs)

    # Checkpoints.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # All ranks come here, and then one alone asks for the state.
        with self.accelerator.consolidating(self.args.save_on_each_node):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        files = [Path(checkpoint or "", name) for name in ("optimizer.pt", "scheduler.pt")]
        opt = self._stepped().optimizer
        if not (checkpoint and all(file.is_file() for file in files)) or self.is_fsdp_enabled:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # Trainer would read the whole state onto each GPU, beside the copy that the step uses.
        # Mapped, the ranks share one copy, and each reads only its shard.
        saved = torch.load(files[0], "cpu", weights_only=True, mmap=True)
        if isinstance(opt, Wrapped):
            # What stays on the host would keep the mapping of a file that Trainer later removes.
            on_gpu = saved["state"].values() if self.args.device.type != "cpu" else ()
            moved = [t for state in on_gpu for t in state.values() if getattr(t, "ndim", 0)]
            saved = copy.deepcopy(saved, {id(tensor): tensor for tensor in moved})
        opt.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))
