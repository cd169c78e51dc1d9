"""The wrapped optimizers' state dicts, made and loaded by their own methods."""

import copy
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep import _native, _params
from halfstep._params import Group
from halfstep._torch import local_tensors
from halfstep._torch.dcp_calls import DCP
from halfstep._torch.subclasses import tree_leaves, tree_map_only
from halfstep.distributed.parallel import raise_on_all_ranks
from halfstep.errors import ArgumentError
from halfstep.optim.groups import OWN_KEYS
from halfstep.optim.run_state import RUN_KEY
from halfstep.optim.update import Entry
from halfstep.optim.wrap import standins
from halfstep.optim.wrap.standins import Inner

# The state dict key for what each optimizer saves beside groups and per-parameter state.
RESTS = "wrapped"
_PRETENDED = "pretended"


def read(inner: Inner) -> tuple[list[Entry], dict[str, Any]]:
    """Each parameter's state, and the rest of its state dict but for the groups."""
    with standins.standing_in(inner, standins.placeholders(inner)):
        rest = dict(inner.state_dict())
    state, groups = dict(rest.pop("state")), rest.pop("param_groups")
    entries = [dict(state.pop(key, {})) for key in _params.listed(groups)]
    return entries, rest | ({"state": state} if state else {})


def rests_in(saved: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The rest of each optimizer's dict, as `read` gave it. A torch dict is the first one's."""
    if RESTS in saved:
        if len(rests := list(saved[RESTS])) != count:
            raise ArgumentError(f"The state dict is of {len(rests)} optimizers, not of {count}.")
        return rests
    keys = set(_params.listed(saved["param_groups"]))
    shared = {k: v for k, v in saved["state"].items() if k not in keys and not isinstance(k, int)}
    first = {key: value for key, value in saved.items() if key != "param_groups"}
    return [first | {"state": shared}, *({} for _ in range(count - 1))]


def tag(run: dict[str, Any], is_pretended: bool, rests: list[dict[str, Any]] | None) -> None:
    """Marks placeholder state, and keeps `rests` where `get_state_dict` does not drop them.

    Both go inside "steps", since DCP needs equal keys on both sides and takes a list as one value.
    """
    tags: list[Any] = [_PRETENDED] if is_pretended else []
    if rests is not None:
        if any(map(local_tensors.is_dtensor, tree_leaves(rests))):
            raise ArgumentError(
                f"The wrapped optimizer has a DTensor that is no parameter's state, of which {DCP} "
                "would keep only one rank's part. Give DCP the optimizer itself, after a step."
            )
        tags.append((RESTS, copy.deepcopy(_copied(rests, "cpu"))))
    if tags:
        run["steps"] = [run["steps"], *tags]


def untagged(saved: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """`saved` as it was before `tag`, less any placeholder state, and whether it had such."""
    groups = saved.get("param_groups")
    first = groups[0] if isinstance(groups, list) and groups else None
    run = first.get(RUN_KEY) if isinstance(first, Mapping) else None
    steps = run.get("steps") if isinstance(run, Mapping) else None
    if run is None or not isinstance(steps, list) or len(steps) < 2:
        return saved, False
    unmarked = {**saved["param_groups"][0], RUN_KEY: {**run, "steps": steps[0]}}
    plain, is_pretended = saved | {"param_groups": [unmarked, *saved["param_groups"][1:]]}, False
    for found in steps[1:]:
        match found:
            case str() if found == _PRETENDED:
                is_pretended = True
                plain["state"] = {
                    key: {"master": entry["master"]}
                    for key, entry in saved["state"].items()
                    if isinstance(entry, Mapping) and "master" in entry
                }
            case [str(key), rests] if key == RESTS:
                plain[RESTS] = rests
            case _:
                return saved, False  # The check of the step count refuses it.
    return plain, is_pretended


def write_rest(inner: Inner, rest: Mapping[str, Any]) -> None:
    """Loads what `read` gave beside the parameters' state."""
    if rest.keys() - {"state"}:
        write(inner, inner.param_groups, inner.state, rest)
        return
    for key in standins.shared_state(inner):
        del inner.state[key]
    inner.state.update(rest.get("state", {}))


def write(
    inner: Inner, groups: list[Group], state: Mapping[Tensor, Any], rest: Mapping[str, Any]
) -> None:
    """Loads into `inner` with stand-ins, since torch casts state to the parameters' dtype."""
    params = list(_params.listed(groups))
    numbers = iter(range(len(params)))
    entries = {i: state[param] for i, param in enumerate(params) if param in state}
    saved = {
        **rest,
        "state": _copied({**rest.get("state", {}), **entries}),
        "param_groups": [
            {key: value for key, value in group.items() if key != "data_group"}
            | {"params": [next(numbers) for _ in group["params"]]}
            for group in groups
        ],
    }
    needed = [group.keys() & inner.defaults.keys() for group in inner.param_groups]
    with standins.standing_in(inner, standins.placeholders(inner)):
        inner.load_state_dict(saved)
    for group, given, keys in zip(inner.param_groups, groups, needed, strict=True):
        if lacking := sorted(keys - group.keys()):
            raise ArgumentError(
                f"The state dict's groups lack {lacking}, so it is not from a "
                f"{type(inner).__name__}."
            )
        group.update({key: given[key] for key in OWN_KEYS if key in given})


def _copied(value: Any, device: str | None = None) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), value)


@contextmanager
def all_or_nothing(optimizers: Sequence[Inner]) -> Iterator[None]:
    """Restores the optimizers' groups and state if a load in the block fails."""
    before = [(inner, inner.param_groups, dict(inner.state)) for inner in optimizers]
    try:
        yield
    except BaseException:
        for inner, groups, state in before:
            inner.param_groups = groups
            inner.state.clear()
            inner.state.update(state)
        raise


def consolidate(
    world: _native.Communicator, engine: _native.Engine, entries: list[Entry], rank: int | None
) -> list[Entry]:
    """Collective. Gives `rank`, or all if None, the entries that ZeRO gave to other ranks."""
    owners = {i: min(found)[0] for i in range(len(entries)) if (found := engine.owners(i))}
    file = io.BytesIO()
    with raise_on_all_ranks(world):
        # Copies, since a view would take the storage of all masters along.
        own = {i: entries[i] for i in owners if world.rank in [r for r, *_ in engine.owners(i)]}
        torch.save({engine.name(i): _copied(entry, "cpu") for i, entry in own.items()}, file)
    text = file.getvalue()
    sent = _native.exchange(world, [text if rank in (None, r) else b"" for r in range(world.size)])
    whole = list(entries)
    with raise_on_all_ranks(world):
        if rank in (None, world.rank):
            heard = {
                r: torch.load(io.BytesIO(sent[r]), weights_only=True) for r in {*owners.values()}
            }
            for index, owner in owners.items():
                whole[index] = heard[owner][engine.name(index)]
    return whole
