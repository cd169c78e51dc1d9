"""The layout of a state dict: torch's, with the loss scale and counters in the first group.

A rank's own dict notices how it is stored. The guard is in keys, since those outlast code that
rebuilds the dicts and copies the tensors.
"""

import codecs
import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from halfstep import _native
from halfstep._params import Group
from halfstep._torch import dcp_calls
from halfstep._values import fields
from halfstep.distributed.zero.shard_saves import Part, Receipt
from halfstep.errors import ArgumentError
from halfstep.optim import dcp
from halfstep.optim.engine import Engine, State
from halfstep.optim.formats import RULES, STATE_KEYS, rule_of, with_own_defaults
from halfstep.optim.groups import OWN_KEYS
from halfstep.optim.run_state import RUN_KEY, load_run, save_run
from halfstep.optim.update import Update

# Under ZeRO, the tag that says whose shard a state dict is, and the tag's key.
Mark = dict[str, Any] | None
_MARK = "zero"


def own_dict(
    engine: Engine, update: Update, groups: list[Group], state: State, mark: Mark
) -> dict[str, Any]:
    """This rank's state dict."""
    saved = pack(engine, groups, *update.entries(engine, state), mark)
    update.finish_dict(saved)
    return saved


def pack(
    engine: Engine,
    groups: list[Group],
    entries: Iterable[dict[str, Any]],
    further: dict[str, Any],
    mark: Mark,
    for_dcp: bool = False,
) -> dict[str, Any]:
    """Builds a state dict from each parameter's `entries`, in order, and `further` keys.

    Entries `for_dcp` say themselves which part they are, and so need no guard.
    """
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
    if for_dcp or not (refusal := dcp.refusal(bool(mark), engine.params_with_codes())):
        return {"state": state, "param_groups": packed, **further}
    # The caller may hand the dict to DCP later, and may flatten either half first.
    saves = engine.shard_saves if mark else None
    receipt = None if saves is None else saves.note_taken(native, run["steps"], bool(state))
    state = {index: _guard(entry, refusal, receipt, "state") for index, entry in state.items()}
    packed[0][RUN_KEY] = _guard(run, refusal, receipt, "groups")
    saved = _guard({"state": state, "param_groups": packed, **further}, refusal, receipt, "state")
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
    # Averages that no step has moved may be of weights that were loaded since.
    for entry in state.values() if run and not run.ema_steps else ():
        if isinstance(entry, dict):
            entry.pop(_native.AVERAGE, None)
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
                state[param] = {_plain(k): v for k, v in entry.items()} if is_dict else entry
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


def pickled_as_str(text: str) -> Any:
    """What `__reduce_ex__` of a str subclass returns, to load as a plain str."""
    # Of the functions that `weights_only=True` accepts, this one can return one.
    return codecs.encode, (codecs.encode(text, "rot13"), "rot13")


class GuardedKey(str):
    """A str key that refuses torch.distributed.checkpoint, and reports copying and pickling."""

    _refusal: str
    _receipt: Receipt | None
    _part: Part

    @staticmethod
    def of(text: str, refusal: str, receipt: Receipt | None, part: Part) -> "GuardedKey":
        key = GuardedKey(_plain(text))
        key._refusal, key._receipt, key._part = refusal, receipt, part
        return key

    def __str__(self) -> str:
        """Raises under DCP, which calls this to make the path of a value."""
        if dcp_calls.is_calling():
            raise ArgumentError(self._refusal)
        return super().__str__()

    def __hash__(self) -> int:
        """Reports a copy: any dict that is rebuilt with this key calls this."""
        if self._receipt is not None:
            self._receipt.note_copied()
        return super().__hash__()

    def __reduce_ex__(self, protocol: object) -> Any:
        text = str(self)
        if self._receipt is not None:
            self._receipt.note_pickled(self._part)
        return pickled_as_str(text)

    def __copy__(self) -> "GuardedKey":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedKey":
        return self


def _guard(
    values: Mapping[Any, Any], refusal: str, receipt: Receipt | None, part: Part
) -> dict[Any, Any]:
    """A dict of the same values, whose first key is guarded."""
    items = list(values.items())
    if isinstance(items[0][0], str):
        items[0] = GuardedKey.of(items[0][0], refusal, receipt, part), items[0][1]
    return dict(items)


def _plain(key: Any) -> Any:
    return str.__str__(key) if isinstance(key, GuardedKey) else key
