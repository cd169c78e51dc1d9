"""What torch.distributed.checkpoint (DCP) needs of a wrapper's state dict beyond torch's layout.

Under ZeRO a parameter's state is whole on one rank, so DCP stores it as that rank's own keys.
"""

from collections.abc import Mapping
from typing import Any

from halfstep import _params
from halfstep._torch import dcp_calls
from halfstep._torch.dcp_calls import DCP
from halfstep.errors import ArgumentError
from halfstep.optim.dcp import ONLY_A_PART
from halfstep.optim.state_entries import AVERAGE

_ELSEWHERE = "zero_elsewhere"


class _NotHere(dict[str, Any]):
    """An empty dict, which adds no key to DCP's files. It refuses to be stored in other ways."""

    def items(self) -> Any:
        """DCP calls this to list what it will write."""
        if dcp_calls.is_saving_alone():
            raise ArgumentError(ONLY_A_PART)
        return super().items()

    def __reduce_ex__(self, protocol: object) -> Any:
        if not dcp_calls.is_calling():
            raise ArgumentError(ONLY_A_PART)
        return dict, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_NotHere":
        return _NotHere()


def entry_elsewhere() -> dict[str, Any]:
    """The entry of a parameter whose state another rank has. DCP wants one for each parameter."""
    # Flattening leaves nothing of an empty dict, and an older DCP refuses one.
    return {} if dcp_calls.wants_flattened_state() else {_ELSEWHERE: _NotHere()}


def check_not_elsewhere(name: str, entry: Mapping[str, Any]) -> None:
    if _ELSEWHERE in entry:
        raise ArgumentError(
            f"The state dict is one ZeRO rank's, and another rank had the state of '{name}'. To "
            f"change the layout, save it with {DCP} and load the files."
        )


def with_flattened_masters(saved: dict[str, Any]) -> dict[str, Any]:
    """`saved` with its masters. Of a flattened dict, DCP passes on only the inner state's keys."""
    if not (flattened := dcp_calls.flattened_state()):
        return saved
    state = dict(saved["state"])
    for name in _params.listed(saved["param_groups"]):
        for key in ("master", AVERAGE):
            if (array := flattened.get(f"state.{name}.{key}")) is not None:
                state[name] = {**state.get(name, {}), key: array}
    return saved | {"state": state}
