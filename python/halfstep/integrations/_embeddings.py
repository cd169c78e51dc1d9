"""Keeps the embeddings of a Trainer's model out of 8-bit moments.

A format belongs to a group, so embeddings need groups of their own. State dicts hide those: with
Trainer's groups in them, a checkpoint loads whichever format or optimizer wrote it.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from halfstep._params import Group
from halfstep._torch import dcp_calls
from halfstep.optim.optimizer import Optimizer


class ExactEmbeddings:
    """Splits `groups`. The embeddings' groups come after the others."""

    def __init__(self, groups: list[Group], model: nn.Module, moments: Any) -> None:
        embeddings = _embeddings_of(model)
        self.groups = list(groups)
        self.sources = list(range(len(groups)))
        """For each of `self.groups`, the index of the given group that it comes from."""
        # For each new group, which of its source's parameters it has.
        self._masks: dict[int, list[bool]] = {}
        for index, group in enumerate(groups):
            mask = [id(param) in embeddings for param in group["params"]]
            if "moments" in group or moments != "8bit" or not any(mask):
                continue
            rest, exact = _split(group, mask)
            self.groups[index] = rest if rest["params"] else exact | {"moments": "fp32"}
            if rest["params"]:
                self._masks[len(self.groups)] = mask
                self.groups.append(exact | {"moments": "fp32"})
                self.sources.append(index)

    def hide_in_state_dicts(self, opt: Optimizer) -> None:
        if self._masks:
            opt.register_state_dict_post_hook(self._join)
            opt.register_load_state_dict_pre_hook(self.part)

    def _join(self, opt: Any, saved: dict[str, Any]) -> None:
        if dcp_calls.is_setting_state():
            return  # torch is about to fill this dict, group by group, and to load it.
        groups = saved["param_groups"]
        for index in sorted(self._masks, reverse=True):
            source = groups[self.sources[index]]
            rest, exact = iter(source["params"]), iter(groups.pop(index)["params"])
            source["params"] = [next(exact if taken else rest) for taken in self._masks[index]]

    def part(self, opt: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """`saved` with the optimizer's own groups."""
        groups = list(saved.get("param_groups", ()))
        is_joined = len(groups) + len(self._masks) == len(opt.param_groups)
        for index, mask in self._masks.items():
            source = self.sources[index]
            if is_joined and len(groups[source]["params"]) == len(mask):
                groups[source], exact = _split(groups[source], mask)
                groups.insert(index, exact)
            elif len(groups) == len(opt.param_groups):
                # torch's set_state_dict parts the groups itself, and gives only one the settings.
                rest, exact = groups[source], groups[index]
                groups[source], groups[index] = exact | rest, rest | exact
        return saved | {"param_groups": groups}


def fit_schedule(saved: Any, live: Any, sources: Sequence[int]) -> Any:
    """A scheduler's `saved` state, with its lists fitted to the `live` one's groups."""
    if isinstance(saved, dict) and isinstance(live, dict):
        return {key: fit_schedule(value, live.get(key), sources) for key, value in saved.items()}
    if not (isinstance(saved, list) and isinstance(live, list)):
        return saved
    if len(saved) == len(live):
        return [fit_schedule(*pair, sources) for pair in zip(saved, live, strict=True)]
    if sources and len(live) == len(sources) and len(saved) > max(sources):
        return [saved[source] for source in sources]
    return saved


def _split(group: Group, mask: list[bool]) -> tuple[Group, Group]:
    marked = list(zip(group["params"], mask, strict=True))
    shared = {key: value for key, value in group.items() if key != "param_names"}
    return (
        shared | {"params": [param for param, taken in marked if not taken]},
        shared | {"params": [param for param, taken in marked if taken]},
    )


def _embeddings_of(model: Any) -> set[int]:
    tables: list[nn.Module] = [
        m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    ]
    with suppress(AttributeError, NotImplementedError):
        # An adapter around the table has rows that are used as rarely.
        if isinstance(inputs := model.get_input_embeddings(), nn.Module):
            tables.append(inputs)
    return {id(param) for table in tables for param in table.parameters()}
