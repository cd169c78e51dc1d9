"""Tells when any module of the process may have got a new parameter or submodule."""

import torch
from torch.nn.modules import module

_count: int | None = None


def count() -> int:
    """A counter that grows with each registration. The first call installs torch's hooks."""
    global _count
    if _count is None:
        _count = 0
        module.register_module_parameter_registration_hook(_note)
        module.register_module_module_registration_hook(_note)
    return _count


def _note(*_: object) -> None:
    global _count
    if not torch.compiler.is_compiling():  # A graph that read the count would be compiled anew.
        _count = (_count or 0) + 1
