"""Reads from the call stack what torch.distributed.checkpoint (DCP) is doing."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

DCP = "torch.distributed.checkpoint"


def is_priming() -> bool:
    """Whether this step is the dummy one by which DCP has an optimizer make its state.

    Only the caller tells: a real run may also start with lr=0 and zero gradients.
    """
    return _caller("state_dict", "_init_optim_state") is not None


def is_calling() -> bool:
    """Whether any part of DCP is among the callers."""
    return next(_callers(), None) is not None


def is_fsdp1_calling() -> bool:
    """Whether `FSDP.optim_state_dict` or one of its kin is among the callers."""
    return next(_callers("torch.distributed.fsdp"), None) is not None


def load_planner() -> Any:
    """The planner that is flattening a dict to load into, if any."""
    planner: Any = _variables("default_planner", "set_up_planner").get("self")
    return planner if hasattr(planner, "load_bytes") and planner.flatten_state_dict else None


def is_setting_whole_state() -> bool:
    return bool(getattr(_setting().get("info"), "full_state_dict", False))


def is_setting_state() -> bool:
    return bool(_setting())


def is_setting_flattened_state() -> bool:
    """Whether DCP is setting a flattened dict, of which it passes on only keys that exist."""
    return bool(flattened_state())


def flattened_state() -> dict[str, Any]:
    """The flattened dict that DCP is setting. Empty if there is none."""
    given = _setting().get("state_dict") or {}
    return {} if "state" in given else given


def is_reading_files() -> bool:
    return _caller("state_dict_loader", "load") is not None


def is_getting_state() -> bool:
    """Whether DCP is getting optimizers' state, which it then keys by the parameters' names."""
    return _caller("state_dict", "_get_optim_state_dict") is not None


def wants_whole_state() -> bool:
    """Whether DCP is getting optimizers' state under `full_state_dict`."""
    return _is_getting_with("full_state_dict")


def wants_flattened_state() -> bool:
    return _is_getting_with("flatten_optimizer_state_dict")


def is_saving_alone() -> bool:
    """Whether DCP is saving with no other rank."""
    ranks = _variables("state_dict_saver", "_save_state_dict").get("distW")
    return ranks is not None and ranks.get_world_size() == 1


def stored_boxes() -> list[tuple[tuple[int, ...], tuple[int, ...]]] | None:
    """The offsets and sizes that the files have of the tensor whose reads DCP is planning."""
    stored = _variables("planner_helpers", "_create_read_items").get("md")
    return None if stored is None else [(tuple(c.offsets), tuple(c.sizes)) for c in stored.chunks]


def broadcast_sets_model() -> bool | None:
    """Whether this rank also sets the model. None unless DCP is broadcasting from rank 0."""
    info = _setting().get("info")
    broadcasts = getattr(info, "broadcast_from_rank0", False)
    return bool(getattr(info, "handle_model", False)) if broadcasts else None


def _is_getting_with(option: str) -> bool:
    info = _variables("state_dict", "_get_optim_state_dict").get("info")
    return bool(getattr(info, option, False))


def _setting() -> dict[str, Any]:
    """The variables of the function by which DCP sets optimizers' state, if it is a caller."""
    return _variables("state_dict", "_load_optim_state_dict")


def _variables(module: str, function: str) -> dict[str, Any]:
    frame = _caller(module, function)
    return {} if frame is None else dict(frame.f_locals)


def _caller(module: str, function: str) -> FrameType | None:
    named = (frame for frame in _callers() if frame.f_code.co_name == function)
    return next((f for f in named if f.f_globals["__name__"] == f"{DCP}.{module}"), None)


def _callers(package: str = DCP) -> Iterator[FrameType]:
    """The frames of a package's functions on this thread's stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(package):
            yield frame
        frame = frame.f_back
