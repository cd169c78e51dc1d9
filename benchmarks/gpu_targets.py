"""What a step on a GPU is held against. The targets are set for an H100 at 1B parameters."""

from collections.abc import Mapping
from dataclasses import dataclass

from .compare import USUAL

EXACT = "halfstep"
COPY = "copy"
SMALLEST = "8-bit moments, no master"


@dataclass(frozen=True)
class Target:
    title: str
    least: float
    contender: str  # The row of figures that has the value.
    figure: str


TARGETS = {
    "bandwidth": Target("the exact step's share of copy bandwidth", 0.92, EXACT, "share_of_copy"),
    "recipe": Target("its speed over PyTorch's usual recipe", 2.0, USUAL, "time_over_exact"),
    "8-bit": Target(f"{SMALLEST}: speed over the exact step", 1.7, SMALLEST, "speed_over_exact"),
}
Rows = Mapping[str, Mapping[str, float]]


def judge(rows: Rows) -> dict[str, dict[str, float | bool]]:
    """The verdict on each target that these contenders' figures bear on."""
    return {
        name: {"value": value, "target": target.least, "met": value >= target.least}
        for name, target in TARGETS.items()
        if (value := rows.get(target.contender, {}).get(target.figure)) is not None
    }


def describe(verdicts: Rows) -> str:
    return "\n".join(
        f"  {TARGETS[name].title}: {verdict['value']:.3f}. Target {verdict['target']}: "
        + ("met" if verdict["met"] else "MISSED")
        for name, verdict in verdicts.items()
    )
