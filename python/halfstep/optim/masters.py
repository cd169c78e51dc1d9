"""The unsplit model's state dict with masters in place of weights, and the way back."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._torch import module_tables
from halfstep._values import integer, optional, printable
from halfstep.distributed import communicator
from halfstep.distributed.names import modules_with, without_wrappers
from halfstep.distributed.parallel import raise_on_all_ranks
from halfstep.errors import ArgumentError, ArgumentTypeError
from halfstep.optim.contents import carried, contents_of, typed
from halfstep.optim.state_view import StateView


def gather(view: StateView, ema: bool, rank: int | None) -> dict[str, Any]:
    world, parallel = view.distribution.world(), view.distribution.parallel
    modules = view.engine.names.modules()
    with raise_on_all_ranks(world):
        if ema:
            view.averages.check_is_on()
        rank = optional(integer, "rank", rank)
        view.engine.native.check_intact()
    stand_ins = view.averages.by_buffer(view.engine) if ema else {}
    contents = contents_of(view, modules or None, parallel, stand_ins)
    if parallel is None and rank is not None and communicator.is_running():
        if rank != torch.distributed.get_rank():
            return {}
        rank = None
    found: dict[str, Any] = {}
    for name, aliases, tensor, stored_as, is_complex in contents.native.gather_masters(ema, rank):
        whole = torch.view_as_complex(tensor) if is_complex else typed(tensor, stored_as)
        found |= dict.fromkeys((name, *aliases), whole)
    if rank in (None, world.rank):
        with_state = modules_with("get_extra_state", modules)
        found |= {name: module.get_extra_state() for name, module in with_state.items()}
    return found


def load(view: StateView, state_dict: Mapping[str, Any], strict: bool) -> None:
    world, parallel = view.distribution.world(), view.distribution.parallel
    modules = view.engine.names.modules()
    contents = contents_of(view, modules or None, parallel)
    pieces = (named for own in contents.pieces for named, _, _ in own)
    pairs = {name for n in pieces if n.tensor.is_complex() for name in (n.name, *n.aliases)}
    given = []
    with raise_on_all_ranks(world):
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(
                f"A state dict must be a dict, not {type(state_dict).__name__}."
            )
        for name, value in state_dict.items():
            if str(name).endswith(module_tables.EXTRA_STATE):
                continue
            if type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.is_sparse:
                raise ArgumentError(f"'{name}' must be a whole, plain tensor with values.")
            value = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            is_pairs = name in pairs and value.is_complex()
            name = without_wrappers(str(name))
            given.append((name, *carried(name, torch.view_as_real(value) if is_pairs else value)))
    try:
        unmatched = contents.native.set_masters(given, bool(strict))
    except ArgumentError as error:
        if modules:
            raise
        raise ArgumentError(f"{error} For the model's names, give the optimizer model=.") from None
    finally:
        torch.autograd.graph.increment_version(contents.tensors)
        view.show_changes()
    for name, module in modules_with("set_extra_state", modules).items():
        if name in state_dict:
            module.set_extra_state(state_dict[name])
    if unmatched:
        logging.getLogger("halfstep").warning("Loaded only what matches. %s", printable(unmatched))
