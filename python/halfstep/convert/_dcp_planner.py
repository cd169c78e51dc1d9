"""A load planner for torch.distributed.checkpoint (DCP) that reads a torch optimizer's files.

Such files have no masters and no loss scale, and DCP refuses a key that its files lack.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from halfstep._torch import local_tensors
from halfstep._torch.dcp_tensors import Bits, PartialTensor
from halfstep.errors import CheckpointError
from halfstep.optim.dcp import REMAINDER
from halfstep.optim.formats import STATE_KEYS
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.run_state import RUN_KEY
from halfstep.optim.state_entries import MASTERS, MOMENTS

# The keys of a group that keep their values if the files lack them. An older AdamW lacks the last.
_OWN_SETTINGS = frozenset((RUN_KEY, *STATE_KEYS, "name", "param_names", "decoupled_weight_decay"))
# The largest master whose bfloat16 weight is finite, as in src/math/master.h.
_LARGEST = float.fromhex("0x1.fefffep127")

Address = tuple[torch.device, int]


class Planner(DefaultLoadPlanner):
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        super().__init__()
        self._optimizers = optimizers
        # The keys of the remainders and of the weights that are split off float32 values.
        self._remainders: set[str] = set()
        self._weights: set[str] = set()

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        wanted, stored = self.state_dict, self.metadata.state_dict_metadata
        lacking = [key for key in wanted if key not in stored]
        # Files with another kind of master are halfstep's, and their weights lack its last bits.
        masters = [
            key
            for key in lacking
            if key.rpartition(".")[2] in MASTERS
            if not any(f"{key.rpartition('.')[0]}.{kind}" in stored for kind in MASTERS)
        ]
        left_out = {*masters, *filter(_is_own_setting, lacking)}
        self.state_dict = {key: value for key, value in wanted.items() if key not in left_out}
        plan = super().create_local_plan()
        _check_all_state_is_read(wanted, stored)
        self.state_dict |= {key: wanted[key] for key in masters}
        return replace(plan, items=[*plan.items, *self._read_masters(masters)])

    def _read_masters(self, masters: list[str]) -> list[ReadItem]:
        """Plans to read each master from its weight's place in the files."""
        assert self.metadata is not None
        # A state dict views the live tensors, and its keys are the caller's choice.
        weight_at = {
            _address(entry[kind]): _address(local_tensors.weight_of(param))
            for opt in self._optimizers
            for param, entry in opt.state.items()
            for kind in MASTERS
            if kind in entry
        }
        keys_at: dict[Address | None, list[str]] = {}
        for key, value in self.state_dict.items():
            keys_at.setdefault(_address(value), []).append(key)
        self._remainders, self._weights, items = set(), set(), []
        # Also where this rank has none of the remainder, so that all replicas round alike.
        for opt in self._optimizers if any(key.endswith(REMAINDER) for key in masters) else ():
            for param, entry in opt.state.items():
                if REMAINDER in entry and (at := _address(local_tensors.weight_of(param))):
                    self._weights.update(keys_at.get(at, ()))
        for key in masters:
            master = self.state_dict[key]
            if (address := _address(master)) is None:
                continue  # This rank has none of its elements.
            if (weight := weight_at.get(address)) is None or weight not in keys_at:
                raise CheckpointError(
                    f"The files lack '{key}', and its weight was not found to take it from. Load "
                    "the model in the same call, with no cpu_offload, and give dcp_planner() "
                    "every optimizer."
                )
            sources = keys_at[weight]
            if key.endswith(REMAINDER):
                self._remainders.add(key)
            reads = create_default_local_load_plan({sources[0]: master}, self.metadata).items
            items += [replace(read, dest_index=replace(read.dest_index, fqn=key)) for read in reads]
        return items

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        target: Tensor = super().resolve_tensor(read_item)
        if not self._is_split(read_item):
            return target
        return torch.empty(target.shape, dtype=torch.float32, device="cpu")

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        if not self._is_split(read_item):
            return
        weight, remainder = _split(tensor)
        half = remainder if read_item.dest_index.fqn in self._remainders else weight
        super().resolve_tensor(read_item).detach().view(torch.int16).copy_(half)

    def _is_split(self, read_item: ReadItem) -> bool:
        key = read_item.dest_index.fqn
        return key in self._remainders or key in self._weights


def _check_all_state_is_read(wanted: Collection[str], stored: Collection[str]) -> None:
    """A loaded setting such as `amsgrad` would otherwise start its moment afresh."""
    for key in stored:
        parameter, _, name = key.rpartition(".")
        if name in MOMENTS and key not in wanted and f"{parameter}.step" in wanted:
            raise CheckpointError(
                f"The files have '{key}', which this optimizer would not load. Build it with the "
                "settings of the run that saved them."
            )


def _is_own_setting(key: str) -> bool:
    _, is_in_group, rest = key.partition("param_groups.")
    *path, last = rest.split(".")
    return bool(is_in_group) and (last in _OWN_SETTINGS or RUN_KEY in path)


def _address(value: Any) -> Address | None:
    """Where this rank's elements of a tensor begin. None if it has none."""
    local = value.flat if isinstance(value, PartialTensor) else local_tensors.local_of(value)
    if type(local) not in (Tensor, nn.Parameter, Bits) or local.numel() == 0:
        return None
    return local.device, local.data_ptr()


def _split(master: Tensor) -> tuple[Tensor, Tensor]:
    """The bits of a float32 master's bfloat16 weight and remainder.

    The weight rounds half away from zero, where torch's cast would round to even.
    """
    kept = torch.where(master.isinf(), master, master.clamp(-_LARGEST, _LARGEST))
    bits = kept.masked_fill(master.isnan(), torch.nan).view(torch.int32)
    return ((bits + 0x8000) >> 16).to(torch.int16), bits.to(torch.int16)
