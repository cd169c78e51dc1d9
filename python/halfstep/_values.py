"""Turns users' values into plain numbers, or says which one is of the wrong type.

Ranges are checked in C++.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import torch

from halfstep import _native
from halfstep.errors import ArgumentError, ArgumentTypeError

T = TypeVar("T")
PathLike: TypeAlias = "str | bytes | os.PathLike[str]"


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ArgumentError(f"Tensor {name} must be 1-element, not of {value.numel()}.")
        if value.is_complex():
            raise ArgumentTypeError(f"{name} must be a real number, not {value.dtype}.")
        value = value.detach()
    if not isinstance(value, str | bytes | bool):
        try:
            return float(value)
        except OverflowError:
            raise ArgumentError(f"{name} is too large for a float.") from None
        except (TypeError, ValueError):
            pass
    raise ArgumentTypeError(f"{name} must be a number, not {value!r}.")


def integer(name: str, value: Any) -> int:
    real = number(name, value)
    if not (real.is_integer() and abs(real) < 2**62):
        raise ArgumentError(f"{name} must be a whole number under 2^62, not {value!r}.")
    return value if type(value) is int else int(real)


def norm_order(value: Any) -> float:
    return torch.inf if value == "inf" else number("norm_type", value)


def checked_seed(value: Any) -> int:
    """A seed that torch.manual_seed accepts, as an int64 with the same bits."""
    seed = value if type(value) is int else integer("seed", value)
    if not -(2**63) <= seed < 2**64:
        raise ArgumentError(f"seed must fit in 64 bits, and {seed} does not.")
    return (seed + 2**63) % 2**64 - 2**63


def checked_name(what: str, name: str) -> str:
    """Validates that `name` encodes as UTF-8, in which logs and checkpoints hold names."""
    try:
        name.encode()
    except UnicodeEncodeError:
        raise ArgumentError(
            f"{what} {name!a} has a lone surrogate, and so is not valid text. Rename it."
        ) from None
    return name


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot steer the terminal."""
    return _native.printable(text.encode(errors="backslashreplace"))


def local_path(path: PathLike) -> bytes:
    """`path` as bytes, with a leading ~ expanded. A URL is refused."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentTypeError(f"The first argument is the path, not a {torch.typename(path)}.")
    try:
        encoded = os.fsencode(path)
    except UnicodeEncodeError:
        encoded = b""
    if not encoded or b"\0" in encoded:
        raise ArgumentError(f"{path!r} is not a path.")
    return _native.local_path(encoded)


def optional(convert: Callable[[str, Any], T], name: str, value: Any) -> T | None:
    return None if value is None else convert(name, value)


def fields(what: str, saved: Any, *keys: str) -> list[Any]:
    """The values of `keys` in a saved dict that must have them all."""
    if not isinstance(saved, Mapping):
        raise ArgumentError(f"{what} must be a dict, not {type(saved).__name__}.")
    if missing := [key for key in keys if key not in saved]:
        raise ArgumentError(f"{what} lacks {', '.join(map(repr, missing))}.")
    return [saved[key] for key in keys]


def check_version(what: str, saved: Any, newest: int) -> None:
    (version,) = fields(what, saved, "format_version")
    if not 1 <= integer("format_version", version) <= newest:
        raise ArgumentError(
            f"{what} has format_version {version}, and this halfstep reads 1 up to {newest}. "
            "A newer one needs a newer halfstep."
        )


def divide(numerator: int, denominator: int, what: str = "") -> int:
    """The exact quotient. `what` says in the error what is being divided."""
    top, bottom = integer("numerator", numerator), integer("denominator", denominator)
    if bottom == 0 or top % bottom:
        raise ArgumentError(f"{top}{what and f' ({what})'} is not divisible by {bottom}.")
    return top // bottom
