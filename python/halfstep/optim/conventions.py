"""The errors and warnings of torch's constructors, in their words, so a script runs on both."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from halfstep import _params
from halfstep._params import Params
from halfstep.distributed import communicator
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optim.groups import split_groups

# The `stacklevel` of the user's call, by way of an optimizer's constructor.
_CALLER = 3


def checked_params(params: Params) -> Params:
    """`params`, in a form that can be read again."""
    if isinstance(params, Tensor):
        raise ArgumentTypeError(
            "The params argument given to the optimizer should be an iterable of Tensors or dicts, "
            f"or a module, not {torch.typename(params)}."
        )
    if isinstance(params, set | frozenset):
        text = "The optimizer parameters need to be organized in ordered collections, not a set."
        if communicator.several_ranks():
            raise ArgumentTypeError(f"{text} Its order differs between ranks. Use a list.")
        warnings.warn(f"{text} Its order differs between runs.", FutureWarning, stacklevel=_CALLER)
    items: Any = params
    readable: Params = list(items) if isinstance(items, Iterator | set | frozenset) else params
    groups, modules = split_groups(readable)
    held = ([*map(id, _params.listed([group]))] for group in groups)
    if not modules and any(len(set(ids)) < len(ids) for ids in held):
        warnings.warn(
            "The optimizer got a parameter group with duplicate parameters, and keeps each once.",
            stacklevel=_CALLER,
        )
    return readable


def check_adam(defaults: Mapping[str, Any]) -> None:
    betas = defaults["betas"] if isinstance(defaults["betas"], list | tuple) else ()
    kinds = {isinstance(beta, Tensor) for beta in betas}
    if len(kinds) > 1:
        raise ArgumentError("As in torch, betas must be either both floats or both Tensors.")
    is_tensor = {"lr": isinstance(defaults["lr"], Tensor), "betas[0]": True in kinds}
    for name in is_tensor if defaults["foreach"] and not defaults["capturable"] else ():
        if is_tensor[name]:
            raise ArgumentError(
                f"As in torch, {name} as a Tensor is not supported for capturable=False and "
                "foreach=True. Leave foreach out: it has no effect here."
            )
