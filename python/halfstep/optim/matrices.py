"""The keys of a Muon group that say how its tensors are orthogonalised."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from halfstep import _native
from halfstep._values import integer, number
from halfstep.distributed import param_attributes
from halfstep.distributed.parallel import is_sharded
from halfstep.errors import ArgumentError

KEYS = ("ns_coefficients", "ns_steps", "adjust_lr_fn", "stacked", "blocks")
QUINTIC = (3.4445, -4.775, 2.0315)
_POLAR_EXPRESS = "polar_express"


def is_list_of_steps(coefficients: Any) -> bool:
    is_list = isinstance(coefficients, list | tuple) and len(coefficients) > 0
    return is_list and isinstance(coefficients[0], list | tuple)


def watched_keys(group: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, so that an edit in place shows."""
    return {key: copy.deepcopy(group.get(key, ...)) for key in KEYS}


def matrices_of(group: Mapping[str, Any]) -> _native.Matrices:
    scales = _native.MatrixScale.__members__
    if not isinstance(scale := group.get("adjust_lr_fn") or "original", str) or scale not in scales:
        raise ArgumentError(
            f"Adjust learning rate function {scale} is not supported. There are: "
            f"{', '.join(scales)}."
        )
    if (stacked := group.get("stacked")) not in (True, False, None):
        raise ArgumentError(f"stacked must be True, False or None, not {stacked!r}.")
    if not isinstance(blocks := group.get("blocks") or (), Sequence):
        raise ArgumentError(f"A group's blocks must be a list of sizes, not {blocks!r}.")
    sizes = [integer("A block's size", size) for size in blocks]
    return _native.Matrices(_steps_of(group), scales[scale], stacked, sizes)


def _steps_of(group: Mapping[str, Any]) -> list[list[float]]:
    given = group.get("ns_coefficients", QUINTIC)
    listed = given if is_list_of_steps(given) else [given]
    count = group.get("ns_steps")
    if count is None:
        count = len(given) if is_list_of_steps(given) else 5
    if not 0 <= (count := integer("ns_steps", count)) < 100:
        raise ArgumentError(f"Number of steps must be less than 100, and at least 0, not {count}.")
    if count == 0:
        return [[1, 0, 0]]  # As in torch, the matrix is only divided by its norm.
    if isinstance(given, str) and given == _POLAR_EXPRESS:
        return [[*step] for step in _native.polar_express(count)]
    if any(
        isinstance(step, str) or not hasattr(step, "__len__") or len(step) != 3 for step in listed
    ):
        raise ArgumentError(
            "Coefficients must be a tuple of exactly 3 values, a list of those, or "
            f"{_POLAR_EXPRESS!r}, not {given!r}."
        )
    if len(listed) > count:
        raise ArgumentError(f"ns_coefficients has {len(listed)} steps, and ns_steps is {count}.")
    steps = [[number("A coefficient", value) for value in step] for step in listed]
    return steps + steps[-1:] * (count - len(steps))


def check_param(name: str, param: Tensor, matrices: _native.Matrices) -> None:
    if param.is_complex():
        raise ArgumentError(f"Muon does not support complex parameters, such as '{name}'.")
    dim = getattr(param, "partition_dim", None)
    if param_attributes.is_split(param) and (dim is None or dim < 0):
        raise ArgumentError(
            f"'{name}' is marked as split, and Muon must know how, to join its matrix. Set its "
            "partition_dim, or use halfstep.place."
        )
    if not is_sharded(param):  # The ranks check a shard's once they know its whole shape.
        _native.check_matrix(name, [*param.shape], matrices)
