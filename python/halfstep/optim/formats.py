"""A parameter group's state format and update rule, which are both set by keys of the group."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from halfstep import _native
from halfstep._torch import local_tensors
from halfstep.distributed import param_attributes
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optim.matrices import is_list_of_steps

RULES = {name: _native.rule_named(name) for name in _native.rule_names()}
# These group keys say what a parameter is and what state it has, so a load leaves them as they are.
STATE_KEYS = ("rule", "moments", "master_weights", "stacked", "blocks")


class Format(NamedTuple):
    """How a group stores its state. Each field is a group key, present only if it was given."""

    moments: str = "fp32"
    master_weights: bool = True

    def native(self) -> _native.Format:
        if not isinstance(self.moments, str):
            raise ArgumentTypeError(
                f"moments must be 'fp32', 'bf16' or '8bit', not {self.moments!r}."
            )
        if not isinstance(self.master_weights, bool):
            raise ArgumentTypeError(
                f"master_weights must be True or False, not {self.master_weights!r}."
            )
        return _native.Format(*self)

    def as_keys(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}


def rule_of(group: Mapping[str, Any], default: str) -> _native.Rule:
    if not RULES[default].is_fused:
        return RULES[default]  # A wrapped optimizer may use these keys for its own ends.
    name = group.get("rule", default)
    if not (isinstance(name, str) and name in RULES and RULES[name].is_fused):
        known = ", ".join(repr(rule.name) for rule in RULES.values() if rule.is_fused)
        raise ArgumentError(f"A group's 'rule' must be one of {known}, not {name!r}.")
    return RULES[name]


def with_own_defaults(group: Any, default: str) -> Any:
    """`group` with its rule's defaults, except for `lr`, `weight_decay` and `maximize`."""
    if not isinstance(group, dict):
        return group
    if RULES[default].is_fused and is_list_of_steps(steps := group.get("ns_coefficients")):
        group = {"ns_steps": len(steps)} | group  # type: ignore[arg-type]
    if "rule" not in group:
        return group
    rule = rule_of(group, default)
    if rule.name == default:
        # Adam runs AdamW's rule with another default.
        return {"decoupled_weight_decay": True, **group} if default == "adamw" else group
    shared = ("lr", "weight_decay", "maximize")
    return {key: value for key, value in rule.defaults.items() if key not in shared} | group


def format_of(group: Mapping[str, Any]) -> Format:
    return Format(group.get("moments", "fp32"), group.get("master_weights", True))


def check_change(name: str, param: Tensor, old: Format, new: Format) -> None:
    """Refuses a change of format for which the ranks would have to compare `param` again."""
    if new != Format() and param_attributes.is_copy(param):
        raise ArgumentError(
            f"'{name}' is marked as a copy of a weight that may have another name, and so would be "
            "rounded differently. Give both one name with place() in place of the mark, or keep "
            "them exact."
        )
    weight = local_tensors.weight_of(param)
    strides = [s for s, n in zip(weight.stride(), weight.shape, strict=True) if n > 1]
    reorders = (old.moments == "8bit") != (new.moments == "8bit")
    if reorders and strides != sorted(strides, reverse=True):
        raise ArgumentError(
            f"'{name}' is not row-major, as 8-bit moments are, so on several ranks its moments "
            f"cannot turn from {old.moments} to {new.moments} in place. Use halfstep.save, and "
            "halfstep.load into a new optimizer."
        )
