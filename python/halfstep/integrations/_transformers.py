"""Hugging Face's Trainer, with halfstep's step."""

import copy
import inspect
import json
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

from halfstep._params import Group
from halfstep.checkpoint import save
from halfstep.distributed.parallel import Parallel
from halfstep.errors import ArgumentError, ArgumentTypeError, CommunicationError, Error
from halfstep.integrations import MissingPackageError, _common, _fsdp_files, _optim_args
from halfstep.integrations._accelerate import Accelerator, PreparedOptimizer
from halfstep.integrations._embeddings import ExactEmbeddings, fit_schedule
from halfstep.integrations._optim_args import ADAPTER_KEYS, SAVE_MASTERS, SAVE_WEIGHTS
from halfstep.optim.keywords import Keywords
from halfstep.optim.muon import Muon, route_groups
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.rules import AdamW
from halfstep.optim.wrap.wrapped import Wrapped, wrap

# What a checkpoint has beyond Trainer's own files. The masters get a folder, since some servers
# take each safetensors file beside the model for a part of it.
_MASTERS, _COUNTS = "halfstep", "halfstep_state.json"
_KEYS = (*Keywords.__annotations__, *ADAPTER_KEYS)

# An override of a method that is gone would do nothing, and say nothing.
_OVERRIDDEN = (
    "create_accelerator_and_postprocess",
    "_validate_args",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_maybe_log_save_evaluate",
    "_load_best_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)
if _gone := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
    raise MissingPackageError(
        f"The Trainer of transformers {transformers.__version__} has no {_gone[0]}, which "
        "halfstep needs. It is known to work with transformers 5.27."
    )


class _Base(transformers.Trainer):
    """The methods that replace Trainer's and do not call them.

    They come right before Trainer's in any subclass, so that no override of theirs is passed over.
    """

    accelerator: Accelerator
    optimizer: Any
    _embeddings: ExactEmbeddings | None = None

    def _stepped(self) -> PreparedOptimizer:
        if not isinstance(self.optimizer, PreparedOptimizer):
            raise ArgumentError(
                f"{type(self).__name__}.create_optimizer made an optimizer that is not halfstep's. "
                "End it with `return super().create_optimizer()`, which wraps that one."
            )
        return self.optimizer

    # The step clips and measures, unless a callback comes between the clip and the step.

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        prepared, limit = self._stepped(), self.args.max_grad_norm
        own = prepared.max_grad_norm
        # Trainer's default gives way to the optimizer's own setting.
        if own is not None and limit == transformers.TrainingArguments.max_grad_norm:
            limit = own
        if own in (None, limit) and self._shows_gradients():
            return self._clip_now(model, limit)
        prepared.clipping.request(limit, "TrainingArguments' max_grad_norm")
        return None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self._shows_gradients():
            return self._clip_now(model, self._stepped().max_grad_norm or math.inf)
        return grad_norm

    def _shows_gradients(self) -> bool:
        hooks = (callback.on_pre_optimizer_step for callback in self.callback_handler.callbacks)
        # Those of transformers itself leave the gradients alone.
        return any(not str(getattr(h, "__module__", "")).startswith("transformers.") for h in hooks)

    def _clip_now(self, model: nn.Module, limit: float) -> float:
        opt = self._stepped().optimizer
        order = opt._options.norm_type
        if not opt._options.clip_per_group:
            stock: Any = super(Accelerator, self.accelerator)
            return _as_float(stock.clip_grad_norm_(model.parameters(), limit, order))
        self.accelerator.unscale_gradients()
        parts = (group["params"] for group in opt.param_groups)
        norms = [_as_float(nn.utils.clip_grad_norm_(part, limit, order)) for part in parts]
        return float(torch.tensor(norms, dtype=torch.float64).norm(order))

    def _defer_fsdp_gradient_reduction(self) -> Any:
        if self.accelerator.sums_in_fp32():  # As in Accelerator.no_sync.
            return nullcontext()
        return super()._defer_fsdp_gradient_reduction()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        prepared, folder, split = self._stepped(), Path(checkpoint or ""), self._embeddings
        names = ("optimizer.bin", "optimizer_0") if self.is_fsdp_enabled else ("optimizer.pt",)
        has_state = any((folder / name).exists() for name in names)
        if not (checkpoint and has_state and (folder / "scheduler.pt").is_file()):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        if self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            given = plugin, self.accelerator, prepared, self.model, checkpoint
            _fsdp_files.load_optimizer(*given, regroup=split.part if split else None)
        else:
            self._load_mapped(prepared.optimizer, folder / "optimizer.pt")
        saved, live = torch.load(folder / "scheduler.pt", weights_only=True), self.lr_scheduler
        sources = split.sources if split else range(len(prepared.param_groups))
        live.load_state_dict(fit_schedule(saved, live.state_dict(), sources))
        if (folder / _COUNTS).is_file():
            prepared.skipped_steps = json.loads((folder / _COUNTS).read_text())["skipped_steps"]

    def _load_mapped(self, opt: Optimizer, file: Path) -> None:
        # Trainer would read the whole state onto each GPU, beside the copy that the step uses.
        # Mapped, the ranks share one copy, and each reads only its shard.
        saved = torch.load(file, "cpu", weights_only=True, mmap=True)
        if isinstance(opt, Wrapped):
            # What stays on the host would keep the mapping of a file that Trainer later removes.
            on_gpu = saved["state"].values() if self.args.device.type != "cpu" else ()
            moved = [t for state in on_gpu for t in state.values() if getattr(t, "ndim", 0)]
            saved = copy.deepcopy(saved, {id(tensor): tensor for tensor in moved})
        opt.load_state_dict(saved)


class Trainer(_Base):
    """A `transformers.Trainer` that always steps through halfstep. It needs no `register()`.

    It takes all of `transformers.Trainer`'s arguments. torch's AdamW, the default `optim`, becomes
    `halfstep.AdamW`, and any other torch optimizer is wrapped with `halfstep.wrap`. To combine it
    with a subclass of `transformers.Trainer`, list this class first::

        class MyTrainer(halfstep.integrations.Trainer, transformers.Seq2SeqTrainer): ...

    Args:
        halfstep: Keyword arguments of `halfstep.Optimizer`, such as `{"zero": 2}`, and
            `save_weights` and `save_masters`. The training argument `optim_args` takes the same
            keys. The two must not give one key different values.
    """

    optimizer_cls_and_kwargs: Any
    # `register` gives a trainer this class during its construction, and skips this `__init__`.
    _keywords: dict[str, Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        bases = [base for base in cls.__bases__ if base is not transformers.Trainer]
        last = max(i for i, base in enumerate(bases) if issubclass(base, transformers.Trainer))
        if not issubclass(bases[last], _Base):
            cls.__bases__ = (*bases[: last + 1], _Base, *bases[last + 1 :])
        super().__init_subclass__(**kwargs)

    def __init__(self, *args: Any, halfstep: Keywords | None = None, **kwargs: Any) -> None:
        self._keywords = dict(halfstep or {})
        if unknown := sorted(self._keywords.keys() - set(_KEYS)):
            raise ArgumentTypeError(f"halfstep= takes {', '.join(_KEYS)}, and not {unknown[0]!r}.")
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """Creates the accelerator, as a `halfstep.integrations.Accelerator`."""
        super().create_accelerator_and_postprocess()
        # Trainer has no way to name another class.
        self.accelerator.__class__ = Accelerator
        self.accelerator.only_halfstep = True

    def _validate_args(self) -> None:
        super()._validate_args()
        weights = self._given().get(SAVE_WEIGHTS)
        if weights not in (None, "masters", "ema"):
            raise ArgumentError(f"save_weights must be 'masters', 'ema' or None, not {weights!r}.")
        if weights == "ema" and self.optimizer is None and self._given().get("ema") is None:
            raise ArgumentError(
                "save_weights=ema needs an average. Add its decay, as in ema=0.999."
            )
        if weights is not None and self.args.load_best_model_at_end:
            raise ArgumentError(
                "save_weights saves the last step's weights, and load_best_model_at_end an earlier "
                "step's. Keep one. `halfstep export` gets float32 weights from any checkpoint."
            )
        given = _optim_args.for_optimizer(self._given())
        if given and self.optimizer is not None and _common.halfstep_ones([self.optimizer]):
            raise ArgumentError(
                f"The optimizer in optimizers= is already built. Give {min(given)} to it, and "
                "leave that out of halfstep= and optim_args."
            )

    # The optimizer.

    def _given(self) -> dict[str, Any]:
        """The user's keywords, from `halfstep=` and `optim_args`."""
        typed = _optim_args.parse(self.args.optim_args) if self._owns_optim_args() else {}
        typed = typed or _optim_args.parse(self._share_of_optim_args(for_halfstep=True))
        _optim_args.checked(_optim_args.rule_named_by(self.args) or AdamW, typed)
        keywords = self._keywords or {}
        if clashes := [key for key in typed if keywords.get(key, typed[key]) != typed[key]]:
            raise ArgumentError(f"halfstep= and optim_args both set {clashes[0]}. Keep one.")
        return typed | keywords

    def _owns_optim_args(self) -> bool:
        """Whether all of `optim_args` is halfstep's. transformers reads none for torch's AdamW."""
        name = _optim_args.name_in(self.args)
        return name in ("adamw_torch", "adamw_torch_fused", *_optim_args.rules())

    def _share_of_optim_args(self, for_halfstep: bool) -> str:
        """One side's share of `optim_args` for an optimizer that transformers builds."""
        pairs = [] if self._owns_optim_args() else _optim_args.pairs(self.args.optim_args or "")
        is_ours = {key: _optim_args.key_of(key) in _KEYS for key, _ in pairs}
        return ",".join(f"{key}={text}" for key, text in pairs if is_ours[key] == for_halfstep)

    @contextmanager
    def _stock_arguments(self) -> Iterator[None]:
        """Inside, the training arguments have nothing of halfstep's."""
        shown = {"optim_args": self._share_of_optim_args(for_halfstep=False) or None}
        if _optim_args.rule_named_by(self.args) is not None:
            shown["optim"] = transformers.training_args.OptimizerNames.ADAMW_TORCH
        with ExitStack() as stack:
            for name, value in shown.items():
                stack.enter_context(_common.replaced(self.args, name, value))
            yield

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        """Builds the halfstep optimizer, or wraps a given torch optimizer, and returns it."""
        model = self.model if model is None else model
        if self.optimizer is None:
            self.optimizer = self._build(model)
        if not _common.halfstep_ones([self.optimizer]):
            self.optimizer = self._wrap(self.optimizer, model)
        # Trainer clears only `p.grad`, and a run that broke off may have left sums or shards.
        _common.innermost(self.optimizer).zero_grad()
        return self.optimizer

    def _build(self, model: nn.Module) -> Any:
        given, named = self.optimizer_cls_and_kwargs, _optim_args.rule_named_by(self.args)
        self._embeddings = None
        if named is not None and given is None:
            # Subclasses know how to make torch's AdamW, which allocates nothing until it steps.
            rule, settings = named, _optim_args.settings_for(named, self.args)
            if type(made := self._build_stock(model, None)) is not torch.optim.AdamW:
                raise ArgumentError(
                    f"optim is {_optim_args.name_in(self.args)}, but {type(self).__name__} makes "
                    f"its own {type(made).__name__}. To wrap that one, leave optim alone and put "
                    "halfstep.integrations.Trainer first among the class's bases."
                )
            groups = _own_settings(made, self.args)
        else:
            with self._stock_arguments():
                rule, settings = given or self.get_optimizer_cls_and_kwargs(self.args, model)
            rule = AdamW if rule is torch.optim.AdamW else rule
            if not (isinstance(rule, type) and issubclass(rule, Optimizer)):
                return self._build_stock(model, given)
            # The base class only holds the groups, in which Trainer decides what decays.
            made = self._build_stock(model, (torch.optim.Optimizer, {"defaults": {}}))
            if type(made) is not torch.optim.Optimizer:  # Another base class has its own way.
                return made
            groups = made.param_groups
        keywords = self._completed(settings, model, shares_work=rule is Muon)
        if rule is Muon and "params" not in keywords:
            groups, keywords = route_groups(groups, model, keywords)
        split = ExactEmbeddings(groups, model, keywords.get("moments"))
        if (
            len(split.groups) > len(groups)
            and self.is_fsdp_enabled
            and not self.accelerator.is_fsdp2
        ):
            raise ArgumentError(
                "Under FSDP1, embeddings cannot be kept out of 8-bit moments. Use FSDP2, or "
                "moments=bf16."
            )
        opt = rule(**{"params": split.groups, **keywords})
        if "params" not in keywords:
            split.hide_in_state_dicts(opt)
            self._embeddings = split
        return opt

    def _build_stock(self, model: nn.Module, cls_and_kwargs: Any) -> Any:
        """The optimizer that the other base classes make."""
        create = super().create_optimizer
        takes_model = bool(inspect.signature(create).parameters)
        with (
            self._stock_arguments(),
            _common.replaced(self, "optimizer_cls_and_kwargs", cls_and_kwargs),
            _common.replaced(self, "optimizer", None),
        ):
            made = create(model) if takes_model else create()
            return self.optimizer if made is None else made

    def _wrap(self, optimizer: Any, model: nn.Module) -> Optimizer:
        name = type(optimizer).__name__
        if hasattr(optimizer, "train") or "Lomo" in name or "LayerWise" in name:
            raise ArgumentError(
                f"{name} changes the weights outside its step, so halfstep cannot wrap it. For "
                "schedule-free AdamW, use halfstep.ScheduleFreeAdamW."
            )
        return wrap(optimizer, **self._completed({}, model))

    def _completed(
        self, settings: dict[str, Any], model: nn.Module, shares_work: bool = False
    ) -> dict[str, Any]:
        """`settings`, plus the user's keywords and what the training arguments imply."""
        keywords = {"model": model} | _optim_args.merged(settings, self._given())
        if _common.is_on(self.accelerator.scaler):
            keywords.setdefault("loss_scale", "dynamic")
        zero = keywords.get("zero")
        sharded = self.is_fsdp_enabled or getattr(self, "is_distributed_loading_by_transformers", 0)
        if sharded:
            keywords.setdefault("parallel", Parallel())  # FSDP2 has yet to shard the model.
        elif self.args.world_size > 1 and not getattr(zero, "stage", zero):
            # DDP will wrap the model, but never sees the float32 sums.
            if keywords.get("accumulate_in_fp32"):
                keywords.setdefault("parallel", Parallel(data=dist.group.WORLD))
            compares = keywords.get("check_replicas_every") is not None
            keywords.setdefault("parallel", Parallel() if compares or shares_work else False)
        return keywords

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains as in transformers. A schedule-free optimizer is left in evaluation mode."""
        if isinstance(self.optimizer, PreparedOptimizer):
            self.optimizer.skipped_steps = 0  # Trainer counts its steps afresh too.
        output = super().train(*args, **kwargs)
        for opt in _common.halfstep_ones([self.optimizer]):
            opt.wait()
        _common.set_mode([self.optimizer], training=False)
        return output

    # The log.

    def _maybe_log_save_evaluate(self, loss: Any, norm: Any, *args: Any, **kwargs: Any) -> None:
        if norm is None and (report := self._stepped().report) is not None:
            norm = report.grad_norm
        super()._maybe_log_save_evaluate(loss, norm, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs as in transformers, and adds `loss_scale` and `skipped_steps` beside the loss."""
        prepared = self.optimizer
        if "loss" in logs and isinstance(prepared, PreparedOptimizer) and prepared.report:
            logs.update(loss_scale=prepared.report.loss_scale, skipped_steps=prepared.skipped_steps)
        super().log(logs, *args, **kwargs)

    # Checkpoints.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model as in transformers.

        With `save_weights="masters"` or `"ema"`, it writes the float32 master weights or their
        moving average instead of the 16-bit weights, and all ranks must call it. The checkpoints
        written during training are not affected.
        """
        _common.set_mode([self.optimizer], training=False)  # The next batch switches back.
        weights, ours = self._given().get(SAVE_WEIGHTS), _common.halfstep_ones([self.optimizer])
        is_checkpoint = _internal_call and output_dir is not None
        if weights is None or is_checkpoint or not ours:
            super().save_model(output_dir, _internal_call)
            return
        rank = None if self.args.save_on_each_node else 0
        state = ours[0].master_state_dict(weights == "ema", rank)
        if self.args.should_save:
            self._save(output_dir or self.args.output_dir, state_dict=state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_best_model(self) -> None:
        _common.set_mode([self.optimizer], training=False)  # As the weights were when saved.
        super()._load_best_model()
        for opt in _common.halfstep_ones([self.optimizer]):
            if self.state.best_global_step != self.state.global_step:
                opt.refresh_masters()  # Their low bits are a later step's.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # All ranks come here, and then one alone asks for the state.
        with self.accelerator.consolidating(self.args.save_on_each_node):
            super()._save_optimizer_and_scheduler(output_dir)
        if not isinstance(prepared := self.optimizer, PreparedOptimizer):
            return
        if self.args.should_save:
            counts = {"skipped_steps": prepared.skipped_steps}
            Path(output_dir, _COUNTS).write_text(json.dumps(counts))
        if self._given().get(SAVE_MASTERS, True) and not self.args.save_on_each_node:
            self._save_masters(prepared.optimizer, Path(output_dir, _MASTERS))

    def _save_masters(self, opt: Optimizer, folder: Path) -> None:
        """Collective. Writes what `halfstep export` reads."""
        try:
            save(folder, opt, self.model, moments=False, frozen=False)
        except CommunicationError:
            raise
        except Error as error:
            # Trainer's own files are whole, also where the ranks share no file system.
            logging.getLogger("halfstep").warning(
                "The checkpoint can be resumed, but not exported: %s To stop trying, add "
                "save_masters=false to optim_args.",
                error,
            )


def _own_settings(made: torch.optim.Optimizer, args: Any) -> list[Group]:
    """The groups of torch's AdamW, less the settings that are just its defaults or from `args`."""
    usual = torch.optim.AdamW([{"params": []}], **_optim_args.settings_for(AdamW, args)).defaults
    for kept in ("lr", "weight_decay"):
        del usual[kept]
    return [
        {key: value for key, value in group.items() if key not in usual or value != usual[key]}
        for group in made.param_groups
    ]


def _as_float(norm: Any) -> float:
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
