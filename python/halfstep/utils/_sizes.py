"""Sizes that must come out even."""

from halfstep._values import integer
from halfstep.errors import ArgumentError


def divide(numerator: int, denominator: int, what: str = "") -> int:
    """The exact quotient. `what` says in the error what is being divided."""
    top, bottom = integer("numerator", numerator), integer("denominator", denominator)
    if bottom == 0 or top % bottom:
        raise ArgumentError(f"{top}{what and f' ({what})'} is not divisible by {bottom}.")
    return top // bottom
