"""From modules, parameters and groups as users give them to torch's `param_groups`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._params import Group, Params, as_list
from halfstep.errors import ArgumentError, ArgumentTypeError

# The group keys that say which parameters a group has and where, not how they are updated.
OWN_KEYS = ("params", "param_names", "data_group")


def split_groups(params: Params) -> tuple[list[Group], list[nn.Module]]:
    """An optimizer's first argument as groups that can be read again, and its modules if any."""
    items: list[Any] = [params] if isinstance(params, nn.Module) else as_list("params", params)
    modules = items if all(isinstance(item, nn.Module) for item in items) else []
    if modules:
        items = [param for module in modules for param in module.parameters()]
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    for group in groups:
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return groups, modules


def bare_groups(params: Params) -> tuple[list[Group], list[nn.Module]]:
    """As `split_groups`, with nothing but the parameters, their names and the data groups."""
    given, modules = split_groups(params)
    groups = (complete_group(group, {}) for group in given)
    return [{key: group[key] for key in OWN_KEYS if key in group} for group in groups], modules


def complete_groups(given: Iterable[Group], defaults: Mapping[str, Any]) -> list[Group]:
    """`complete_group` for each group, in time that is linear in their number."""
    groups: list[Group] = []
    holders: dict[int, tuple[str, Group]] = {}
    has_names = None
    for one in given:
        groups.append(group := complete_group(one, defaults, holders))
        for name, param in zip(group.get("param_names", ()), group["params"], strict=False):
            holders[id(param)] = name, group
        if not group["params"]:
            continue  # An empty group goes with named and unnamed groups alike.
        if has_names not in (None, "param_names" in group):
            raise ArgumentError(
                "As in torch, all optimizer param groups should be with/without names. cannot add "
                f"param group {'without' if has_names else 'with'} names to the optimizer."
            )
        has_names = "param_names" in group
    return groups


def complete_group(
    given: Group,
    defaults: Mapping[str, Any],
    holders: Mapping[int, tuple[str, Group]] | None = None,
) -> Group:
    """A copy of `given` with its defaults, and each parameter once.

    `holders` has the name and group of earlier groups' parameters, by id. A tied weight that one of
    those holds under another name, with equal settings, stays there.
    """
    if not isinstance(given, dict):
        raise ArgumentTypeError(f"A parameter group must be a dict, not {type(given).__name__}.")
    if "params" not in given:
        raise ArgumentError(f"A parameter group needs the key 'params'; it has {list(given)}.")
    group = {"params": [], **defaults, **given}
    items = given["params"]
    items = [items] if isinstance(items, Tensor) else as_list("params", items)
    seen = set()
    params, names = [], []
    for item in items:
        name, param = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        first = holders.get(id(param)) if holders and name is not None else None
        is_tie = first is not None and first[0] != name and _alike(first[1], group)
        if id(param) not in seen and not is_tie:
            seen.add(id(param))
            params.append(param)
            names.append(name)
    group["params"] = params
    if any(name is not None for name in names):
        if None in names:
            raise ArgumentError(
                "In a group, all optimizer params should be with/without names. Some param names "
                "are missing."
            )
        group["param_names"] = names
    return group


def check_params(named: Iterable[tuple[str, Any]]) -> None:
    """Refuses non-leaf and repeated parameters. C++ validates the tensors' contents."""
    seen: dict[int, str] = {}
    for name, param in named:
        if not isinstance(param, Tensor):
            raise ArgumentTypeError(
                f"Only tensors can be optimized, but '{name}' is {torch.typename(param)}."
            )
        if not (param.is_leaf or param.retains_grad):
            raise ArgumentError(f"Parameter '{name}' is not a leaf tensor, so gets no gradient.")
        if param.is_neg() or param.is_conj():
            how, cure = ("negated", "neg") if param.is_neg() else ("conjugated", "conj")
            raise ArgumentError(f"Parameter '{name}' is a {how} view. Call resolve_{cure}() on it.")
        if id(param) in seen:
            raise ArgumentError(
                "In this optimizer some parameters appear in more than one parameter group, or "
                f"twice in one. List '{seen[id(param)]}' once."
            )
        seen[id(param)] = name


def _alike(a: Group, b: Group) -> bool:
    keys = (a.keys() | b.keys()) - {"params", "param_names", "name"}
    return all(_plain(a.get(key)) == _plain(b.get(key)) for key in keys)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
