"""An optimizer container for torchtitan."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torchtitan
from torch import Tensor, nn

from halfstep import _native
from halfstep._params import Group as ParamGroup
from halfstep.distributed import communicator
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.errors import ArgumentError, ArgumentTypeError, StepError, UnavailableError
from halfstep.optim import dcp_parts
from halfstep.optim.formats import RULES, STATE_KEYS, Format, rule_of
from halfstep.optim.groups import OWN_KEYS
from halfstep.optim.keywords import DEFAULTS
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.rules import Adam, AdamW
from halfstep.optim.run_state import RUN_KEY
from halfstep.report import Report

try:
    from torchtitan.components import optim as titan
except ImportError as error:
    if error.name != "torchtitan.components":
        raise
    raise UnavailableError(
        f"TitanOptimizers needs torchtitan 0.4 or later, not {torchtitan.__version__}.",
        name="torchtitan",
    ) from error

from torchtitan.components.checkpointer.utils import canonical_fqn

# The run's counters belong to no parameter, so that they load into any pipeline split.
_RUN = f"param_groups.{RUN_KEY}"
# The running job decides these, so files do not have them.
_NOT_STORED = (*OWN_KEYS, *Format._fields, "capturable", RUN_KEY)
# With these keywords, hooks put placeholders in `p.grad`.
_FOLLOW_BACKWARD = ("accumulate_in_fp32", "skip_spikes")
_REFUSED_KEYWORDS = {
    "model": "torchtitan gives the model",
    "zero": "torchtitan's FSDP shards the state. Set parallelism.data_parallel_shard_degree",
    "loss_scale": "torchtitan does not scale its loss, and bfloat16 needs no scale",
    "max_grad_norm": "torchtitan clips before the step. Set optim.max_norm",
}


class TitanOptimizers(titan.OptimizersContainer):
    """Replaces torchtitan's `OptimizersContainer`. It needs torchtitan 0.4 or later.

    Set `config.optim.optimizer` to a `TitanOptimizers.Config`, and torchtitan builds the container.
    One halfstep optimizer spans all model parts and ranks, so the stages of a pipeline share one
    gradient norm and one report, and skip a step together.

    Attributes:
        optimizer: The halfstep optimizer. It has a parameter group for each entry of the config.
    """

    @dataclass(kw_only=True, slots=True)
    class Group:
        """An entry of `Config.optimizers` that can choose any of halfstep's update rules.

        Args:
            pattern: A regular expression that is searched for in each parameter's name.
            settings: The group's `"rule"` (by default `"adamw"`), that rule's settings such as
                `"lr"`, and `"moments"` and `"master_weights"`.
        """

        pattern: str
        settings: dict[str, Any] = field(default_factory=dict)

    @dataclass(kw_only=True, slots=True)
    class Config(titan.OptimizersContainer.Config):
        """Replaces `OptimizersContainer.Config` in a torchtitan recipe.

        Args:
            optimizers: A list of torchtitan's `AdamW.Config` and `Adam.Config`, and of
                `TitanOptimizers.Group`. A parameter goes to the first entry whose pattern matches.
                An entry's `moment_dtype="bfloat16"` means `moments="bf16"`.
            halfstep: Keyword arguments of `halfstep.Optimizer`, except `model`, `zero`,
                `loss_scale` and `max_grad_norm`.
        """

        halfstep: dict[str, Any] = field(default_factory=dict)
        """The keywords of `halfstep.Optimizer`."""

    def __init__(
        self, config: Config, *, model_parts: list[nn.Module], enable_cuda_graph: bool = False
    ) -> None:
        keywords = _keywords(config.halfstep)
        if enable_cuda_graph:
            raise ArgumentError(
                "TitanOptimizers does not run in torchtitan's CUDA graph of the update. Set "
                "optim.enable_cuda_graph=False."
            )
        groups = _groups(config.optimizers, model_parts, keywords)
        is_coupled = any(
            rule_of(group, "adamw").name == "adamw" and not group["decoupled_weight_decay"]
            for group in groups
        )
        self.optimizer: Optimizer = (Adam if is_coupled else AdamW)(
            groups, model=model_parts, **keywords
        )
        self.optimizers, self.model_parts = [self.optimizer], model_parts
        # Models register hooks on the container, as for the balancing of experts.
        params = [param for group in groups for param in group["params"]]
        torch.optim.Optimizer.__init__(self, [{"params": params}], {})
        if torch.cuda.is_available() and any(map(keywords.get, _FOLLOW_BACKWARD)):
            for part in model_parts:
                part.register_forward_pre_hook(_refuse_capture)
        logging.getLogger("halfstep").info("torchtitan's optimizer is %r", self.optimizer)

    @property
    def report(self) -> Report | None:
        """The `Report` of the last step, or `None` before the first."""
        return self.optimizer.report

    def state_dict(self) -> dict[str, Any]:
        """Returns the state under torchtitan's flat keys, for `torch.distributed.checkpoint`.

        A parameter that has not been stepped yet gets its initial state. No dummy step is taken.
        """
        opt = self.optimizer
        dcp_parts.prepare(*opt._dict_parts(), opt._distribution.parallel, None)
        saved = opt._with_hooks(lambda: dcp_parts.own_dict(*opt._dict_parts()))
        flat = {_RUN: saved["param_groups"][0][RUN_KEY]}
        for group in saved["param_groups"]:
            settings = {key: value for key, value in group.items() if key not in _NOT_STORED}
            settings["rule"] = rule_of(group, "adamw").name
            for index, name in zip(group["params"], group["param_names"], strict=True):
                flat |= {f"state.{name}.{k}": v for k, v in saved["state"].get(index, {}).items()}
                flat |= {f"param_groups.{name}.{k}": v for k, v in settings.items()}
        return flat

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict of this container or of torchtitan's. On an error nothing changes."""
        stored: dict[str, dict[str, Any]] = defaultdict(dict)
        for path, value in state_dict.items():
            owner, _, key = path.rpartition(".")
            stored[owner][key] = value
        state, groups = {}, []
        for live in self.optimizer.param_groups:
            names = live["param_names"]
            for name, param in zip(names, live["params"], strict=True):
                if f"state.{name}" in stored:
                    state[name] = stored[f"state.{name}"]
                if param.requires_grad and not (name in state and f"param_groups.{name}" in stored):
                    raise ArgumentError(f"The state dict lacks the parameter '{name}'.")
            own = {key: value for key, value in live.items() if key not in (*OWN_KEYS, RUN_KEY)}
            # As in torchtitan, a group takes the settings of its first parameter.
            theirs = stored.get(f"param_groups.{names[0]}", {}) if names else {}
            groups.append(own | theirs | {"params": names})
        groups[0][RUN_KEY] = state_dict.get(_RUN)
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})


def _keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"halfstep must be a dict of keywords, not {given!r}.")
    keywords = dict(given)
    if setting := min(
        keywords.keys() & RULES["adamw"].defaults.keys() - DEFAULTS.keys(), default=""
    ):
        raise ArgumentError(f"halfstep= has '{setting}'. Set it in the entries of `optimizers`.")
    for key, reason in _REFUSED_KEYWORDS.items():
        if keywords.pop(key, None) not in (None, 0, "auto"):
            raise ArgumentError(f"TitanOptimizers does not take '{key}': {reason}.")
    # A pipeline's stages need each other even if none of their parameters is sharded.
    if keywords.get("parallel") is None and communicator.several_ranks():
        keywords["parallel"] = Parallel()
    return keywords


def _groups(
    entries: Sequence[Any], parts: Sequence[nn.Module], keywords: Mapping[str, Any]
) -> list[ParamGroup]:
    """Collective. The same groups on every rank, of which a pipeline stage may leave some empty."""
    parallel = keywords.get("parallel")
    world = (
        communicator.connect(parallel.group) if isinstance(parallel, Parallel) else _native.Alone()
    )
    groups, counts = [], []
    with raise_on_all_ranks(world):
        left = _trained(parts)
        modules = (module for part in parts for module in part.modules())
        tables = {id(m.weight) for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        for entry in entries:
            settings, pattern = _settings(entry), _compiled(entry.pattern)
            taken = {name: left.pop(name) for name in list(left) if pattern.search(name)}
            counts.append(len(taken))
            if keywords.get("moments") == "8bit" and "moments" not in settings:
                # An embedding's rarely used rows would lose their moments in 8 bits.
                exact = {name: taken.pop(name) for name in list(taken) if id(taken[name]) in tables}
                groups += [_group(taken, settings), _group(exact, settings | {"moments": "fp32"})]
            else:
                groups.append(_group(taken, settings))
        if left or not entries:
            raise ArgumentError(
                f"No pattern in `optimizers` matches '{next(iter(left), '')}'. Add an entry with "
                "the pattern '.*'."
            )
    told = [json.loads(text) for text in _native.gather(world, json.dumps(counts).encode())]
    for entry, *matches in zip(entries, *told, strict=False):
        if not any(matches):
            raise ArgumentError(
                f"The pattern {entry.pattern!r} is the first match of no parameter."
            )
    return groups


def _group(params: Mapping[str, Tensor], settings: Mapping[str, Any]) -> ParamGroup:
    names = [canonical_fqn(name) for name in params]
    return {**settings, "params": list(params.values()), "param_names": names}


def _trained(parts: Sequence[nn.Module]) -> dict[str, Tensor]:
    """The trainable parameters, under the names that torchtitan's patterns see."""
    found: dict[str, Tensor] = {}
    for part in parts:
        for name, param in part.named_parameters():
            if param.requires_grad and found.setdefault(name, param) is not param:
                raise ArgumentError(
                    f"Two model parts have a parameter '{name}', and a checkpoint would keep the "
                    "state of only one. Give them their names in the unsplit model."
                )
    return found


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ArgumentError(f"The pattern {pattern!r} is no regular expression: {error}.") from None


def _settings(entry: Any) -> dict[str, Any]:
    """The group settings that an entry of `Config.optimizers` stands for."""
    if isinstance(entry, TitanOptimizers.Group):
        rule = rule_of(entry.settings, "adamw")
        known = [*rule.defaults, *STATE_KEYS]
        if unknown := [key for key in entry.settings if key not in known]:
            raise ArgumentError(
                f"The group {entry.pattern!r} has the setting {unknown[0]!r}, and the rule "
                f"{rule.name} takes {', '.join(known)}."
            )
        return {**rule.defaults, **entry.settings}
    # A subclass builds another optimizer, whose update is unknown here.
    if type(entry) not in (titan.AdamW.Config, titan.Adam.Config):
        raise ArgumentTypeError(
            "TitanOptimizers takes torchtitan's AdamW.Config and Adam.Config, and "
            f"TitanOptimizers.Group, not {type(entry).__qualname__}."
        )
    settings = {key: getattr(entry, key) for key in ("lr", "betas", "eps", "weight_decay", "fused")}
    settings["foreach"] = getattr(entry, "foreach", None)
    settings["decoupled_weight_decay"] = type(entry) is titan.AdamW.Config
    return settings | ({"moments": "bf16"} if entry.moment_dtype == "bfloat16" else {})


def _refuse_capture(module: nn.Module, inputs: Any) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise StepError(
            f"{' and '.join(_FOLLOW_BACKWARD)} follow each backward pass, which torchtitan's CUDA "
            "graph would replay unseen. Set training.disable_cuda_graphs=True."
        )
