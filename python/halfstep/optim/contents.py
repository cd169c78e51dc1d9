"""Finds the tensors of an optimizer and a model for a checkpoint, and where each lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch
from torch import Tensor, nn

from halfstep import _native, _params
from halfstep._torch import fsdp, local_tensors
from halfstep._torch.inner_tensors import inner_tensors, is_wrapper
from halfstep._values import checked_name
from halfstep.distributed import communicator, param_attributes, torch_sharding
from halfstep.distributed.layout import Member, placements
from halfstep.distributed.names import Named, model_tensors, without_wrappers
from halfstep.distributed.parallel import Parallel, raise_on_all_ranks
from halfstep.distributed.placement import Part, placed
from halfstep.errors import ArgumentTypeError
from halfstep.optim.state_view import StateView

# The dtypes that the core stores but cannot compute with, and their safetensors names.
STORED_AS = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.int16: "I16",
    torch.uint16: "U16",
    torch.int32: "I32",
    torch.uint32: "U32",
    torch.int64: "I64",
    torch.uint64: "U64",
    torch.complex64: "C64",
}
if hasattr(torch, "float8_e8m0fnu"):  # From PyTorch 2.7.
    STORED_AS[torch.float8_e8m0fnu] = "F8_E8M0"
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.float32, 8: torch.float64}


def carried(name: str, tensor: Tensor) -> tuple[Tensor, str]:
    """A view of a type that the core has, and the name of the real type if that is another."""
    if tensor.dtype not in STORED_AS and tensor.dtype not in local_tensors.FLOATS:
        raise ArgumentTypeError(f"'{name}' is {tensor.dtype}, which safetensors cannot hold.")
    stored_as = STORED_AS.get(tensor.dtype, "")
    return tensor.detach().view(
        _CARRIERS[tensor.itemsize]
    ) if stored_as else tensor.detach(), stored_as


def typed(carrier: Tensor, stored_as: str) -> Tensor:
    """A tensor from the core, in the type that it was saved with."""
    return next((carrier.view(t) for t, name in STORED_AS.items() if name == stored_as), carrier)


# A tensor of the unsplit model, and which of a local tensor's elements belong to it, if not all.
Piece: TypeAlias = tuple[Named, _native.Placement, tuple[int, int] | None]


@dataclass
class Contents:
    native: _native.Contents
    tensors: list[Tensor] = field(default_factory=list)
    """Every tensor that a load may write."""
    pieces: list[list[Piece]] = field(default_factory=list)
    """The pieces of each of the optimizer's parameters."""

    def add(
        self,
        name: str,
        tensor: Tensor,
        kind: str,
        placement: _native.Placement | None = None,
        aliases: Sequence[str] = (),
        per_rank: bool = False,
        frozen: bool = False,
        notes: str = "",
    ) -> None:
        view, stored_as = carried(name, tensor)
        placement = placement or Part().native(name)
        self.native.add_tensor(placement, view, kind, stored_as, aliases, per_rank, frozen, notes)
        self.follow(tensor)

    def follow(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if tensor.is_cuda:
            self.native.set_stream(local_tensors.current_stream(tensor.device.index))


def contents_of(
    view: StateView | None,
    model: list[nn.Module] | None,
    parallel: Parallel | None,
    stand_ins: Mapping[int, Tensor] | None = None,
) -> Contents:
    """Collective over `parallel.group`, if there is one. Lists the tensors to save or load.

    `stand_ins` take the place of the local tensors of buffers, by those buffers' ids.
    """
    world = communicator.connect(parallel.group) if parallel else _native.Alone()
    with raise_on_all_ranks(world):
        modules = model or ([] if view is None else view.engine.names.modules())
        params = [] if view is None else list(_params.listed(view.groups))
        fsdp.reshard(params, modules)
        engine = None if view is None else view.bind()
        in_model = model_tensors(modules)
        trained = [] if view is None else _trained(view, in_model)
        held = {id(named.tensor) for named, _ in trained}
        rest = [(named, None) for key, named in in_model.items() if model and key not in held]
        listed = [*trained, *rest]
        for named, _ in listed:
            for name in (named.name, *named.aliases):
                checked_name("The tensor", name)
    members = [Member(named.name, named.tensor, data) for named, data in listed]
    if parallel is None:
        found = [Part().native(member.name) for member in members]
    else:
        found = placements(world, parallel, members, modules)

    contents = Contents(_native.Contents(engine, model is not None, world, torch.get_num_threads()))
    with raise_on_all_ranks(world):
        originals = torch_sharding.fsdp1_originals([member.param for member in members], modules)
        for index, (named, _) in enumerate(listed):
            local = (stand_ins or {}).get(id(named.tensor), local_tensors.weight_of(named.tensor))
            contents.follow(named.tensor)
            contents.follow(local)
            if is_wrapper(local_tensors.local_of(named.tensor)):
                _add_inner_tensors(contents, named, found[index])
                contents.pieces += [[]] if index < len(trained) else []
                continue
            pieces: list[Piece] = [(named, found[index], None)]
            if id(named.tensor) in originals:
                prefix = named.name.removesuffix(fsdp.FLAT_PARAM)
                pieces = []
                for names, part, span in originals[id(named.tensor)]:
                    name, *aliases = (prefix + without_wrappers(name) for name in names)
                    original = replace(named, name=name, aliases=aliases)
                    pieces.append((original, part.native(name), span))
            if index < len(trained):
                contents.pieces.append(pieces)
            frozen = not named.tensor.requires_grad
            for piece, placement, elements in pieces:
                if index < len(trained):
                    contents.native.add_location(
                        index, placement, elements, piece.aliases, frozen, local.is_complex()
                    )
                else:
                    tensor = local if elements is None else local[slice(*elements)]
                    contents.add(
                        piece.name, tensor, piece.kind, placement, piece.aliases, frozen=frozen
                    )
    return contents


def _add_inner_tensors(contents: Contents, named: Named, placement: _native.Placement) -> None:
    """Adds the plain tensors of a frozen subclass, such as a quantised weight, bit for bit."""
    tensor, local = named.tensor, local_tensors.local_of(named.tensor)
    what = f"'{named.name}' is of the tensor subclass {type(local).__name__}"
    way_out = "Save the optimizer without this tensor and without `model`, and the model by torch."
    if (inner := inner_tensors(local)) is None:
        raise ArgumentTypeError(
            f"{what}, which has no __tensor_flatten__ to say where its values are. {way_out}"
        )
    is_cut = (
        local is not tensor or placed(tensor)[1] is not None or param_attributes.is_split(tensor)
    )
    for path, plain in inner.items():
        whole = not is_cut or plain.dim() == 0
        if not whole and plain.shape != local.shape:
            raise ArgumentTypeError(
                f"{what} and is split over ranks, and nothing says how its '{path[1:]}' is cut. "
                + way_out
            )
        if whole and plain.itemsize == 1 and not plain.is_contiguous():
            # The core takes single bytes only in their order in memory.
            plain = plain.permute(sorted(range(plain.dim()), key=plain.stride, reverse=True))
        name, aliases = named.name + path, [alias + path for alias in named.aliases]
        contents.add(
            name,
            plain,
            named.kind,
            placement.renamed(name, whole),
            aliases,
            frozen=not tensor.requires_grad,
        )


def _trained(
    view: StateView, in_model: dict[int, Named]
) -> list[tuple[Named, "torch.distributed.ProcessGroup | None"]]:
    engine = view.engine.native
    held = [(p, group.get("data_group")) for group in view.groups for p in group["params"]]
    names = [without_wrappers(engine.name(index)) for index in range(len(held))]
    # DDP's named_parameters() adds this prefix.
    if all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return [
        (in_model.get(id(param)) or Named(name, param, "weight", []), data)
        for name, (param, data) in zip(names, held, strict=True)
    ]
