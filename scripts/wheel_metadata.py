"""Adds to pyproject.toml's dependencies the one that only the portable wheel has.

nanobind-backend has no sdist, so as a dependency of every build it would keep a source install off
each Python that it has no wheel for.
"""

import os
from collections.abc import Mapping
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: object) -> dict[str, list[str]]:
    portable = os.environ.get("HALFSTEP_PORTABLE") == "1"
    return {"dependencies": settings["portable"] if portable else []}


def dynamic_wheel(settings: object) -> dict[str, bool]:
    return {"dependencies": True}
