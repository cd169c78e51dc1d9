"""The layout of a state dict: torch's, with the loss scale and counters in the first group."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from halfstep import _native
from halfstep._params import Group
from halfstep._values import fields
from halfstep.errors import ArgumentError
from halfstep.optim import dcp
from halfstep.optim.engine import Engine
from halfstep.optim.formats import RULES, STATE_KEYS, rule_of, with_own_defaults
from halfstep.optim.groups import OWN_KEYS
from halfstep.optim.guarded_keys import guard, plain
from halfstep.optim.run_state import RUN_KEY, load_run, save_run

# Under ZeRO, the tag that says whose shard a state dict is, and the tag's key.
Mark = dict[str, Any] | None
_MARK = "zero"


def pack(
    engine: Engine,
    groups: list[Group],
    entries: Iterable[dict[str, Any]],
    further: dict[str, Any],
    mark: Mark,
) -> dict[str, Any]:
    """Builds a state dict from each parameter's `entries`, in order, and `further` keys."""
    native = engine.native
    packed = [
        {**group, "params": [native.index_of(param) for param in group["params"]]}
        for group in groups
    ]
    for group in packed:
        group.pop("data_group", None)
    run = save_run(native.run_state())
    if mark:
        run[_MARK] = mark
    sharded = map(dcp.as_sharded, engine.params, entries)
    state = {index: entry for index, entry in enumerate(sharded) if entry}
    packed[0][RUN_KEY] = run
    if not (refusal := dcp.refusal(bool(mark), engine.params_with_codes())):
        return {"state": state, "param_groups": packed, **further}
    # The caller may hand the dict to DCP later, and may flatten either half first.
    saves = engine.shard_saves if mark else None
    receipt = None if saves is None else saves.note_taken(native, run["steps"], bool(state))
    state = {index: guard(entry, refusal, receipt, "state") for index, entry in state.items()}
    packed[0][RUN_KEY] = guard(run, refusal, receipt, "groups")
    saved = guard({"state": state, "param_groups": packed, **further}, refusal, receipt, "state")
    if receipt is not None:
        receipt.note_handed_out()
    return saved


def unpack(
    saved: dict[str, Any], engine: Engine, live: list[Group], defaults: Group, mark: Mark
) -> tuple[list[Group], dict[Tensor, Any], _native.RunState | None]:
    """The groups, state and run that loading `saved` into `live` would give. Changes nothing."""
    saved_groups, saved_state = fields("The state dict", saved, "param_groups", "state")
    state = _match(engine, live, saved_groups, saved_state)
    groups: list[Group] = []
    is_fused = RULES[engine.rule].is_fused
    for group, theirs in zip(live, saved_groups, strict=True):
        own = {key: group[key] for key in OWN_KEYS if key in group}
        base = {"name": group["name"]} if "name" in group else {}
        loaded = {key: value for key, value in theirs.items() if key not in OWN_KEYS}
        if is_fused:
            _check_rule(len(groups), rule_of(group, engine.rule).name, theirs.get("rule"))
            # The state is converted to the optimizer's format.
            own |= {key: group[key] for key in STATE_KEYS if key in group}
            loaded = {key: value for key, value in loaded.items() if key not in STATE_KEYS}
            shared = {key: value for key, value in defaults.items() if key not in STATE_KEYS}
            base = shared | with_own_defaults(own | base, engine.rule)
        groups.append({**base, **copy.deepcopy(loaded), **own})
    popped = [group.pop(RUN_KEY, None) for group in groups]
    runs = [run for run in popped if run is not None]
    if RUN_KEY in live[0]:
        dcp.reserve_run_key(groups)
    run = load_run(runs[0]) if runs else None
    if runs:
        _check_mark(runs[0], mark)
    return groups, state, run


def _check_rule(index: int, own: str, saved: Any) -> None:
    if isinstance(saved, str) and saved in RULES and saved != own:
        raise ArgumentError(
            f"Parameter group {index} was saved with the rule {saved}, and has {own}."
        )


def _match(
    engine: Engine, groups: list[Group], saved_groups: Any, saved_state: Any
) -> dict[Tensor, dict[str, Any]]:
    """Each parameter's entry in a state dict, by name if both sides have the same ones."""
    if not isinstance(saved_groups, list | tuple) or not isinstance(saved_state, Mapping):
        raise ArgumentError("A state dict needs a list of 'param_groups' and a dict of 'state'.")
    if len(saved_groups) != len(groups):
        raise ArgumentError(
            "The state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, and the optimizer has {len(groups)}."
        )
    state = {}
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        (listed,) = fields(f"Saved parameter group {index}", saved, "params")
        keys = list(dict.fromkeys(listed))  # torch keeps a parameter that was listed twice.
        removed = engine.frozen_subclasses.positions_in(index)
        if len(keys) == len(group["params"]) + len(removed):
            keys = [key for position, key in enumerate(keys) if position not in removed]
        if len(keys) != len(group["params"]):
            raise ArgumentError(
                f"Parameter group {index} has {len(keys)} parameters in the state dict, which "
                f"doesn't match the size of the optimizer's group, {len(group['params'])}."
            )
        names, saved_names = group.get("param_names", ()), saved.get("param_names", ())
        kept = set(keys)
        by_name = {name: key for name, key in zip(saved_names, listed, strict=False) if key in kept}
        if len(by_name) == len(names) == len(keys) and by_name.keys() == set(names):
            keys = [by_name[name] for name in names]
        for key, param in zip(keys, group["params"], strict=True):
            if key in saved_state:
                entry = saved_state[key]
                is_dict = isinstance(entry, Mapping)
                state[param] = {plain(k): v for k, v in entry.items()} if is_dict else entry
    return state


def _check_mark(run: Mapping[str, Any], own: Mark) -> None:
    if (mark := run.get(_MARK)) is None or mark == own:
        return
    rank, size = fields("The state dict's mark of its shard", mark, "rank", "size")
    if own is None:
        here = "this optimizer is not sharded"
    elif (rank, size) != (own["rank"], own["size"]):
        here = f"this is rank {own['rank']} of {own['size']}"
    else:
        here = "this optimizer has other parameters, orders in memory or another group_size"
    raise ArgumentError(
        f"The state dict is the ZeRO shard of rank {rank} of {size}, but {here}. Save and load "
        "each rank's own, or use consolidated_state_dict(), which loads anywhere."
    )
