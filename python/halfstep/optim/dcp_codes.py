"""The scales of 8-bit moments, where torch.distributed.checkpoint (DCP) cuts a tensor anywhere.

A scale serves 32 neighbours in a rank's own tensor. Where those are not 32 neighbours of the whole
tensor, DCP gets each element's scale, in the shape of the codes. That is right in any layout.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep import _native
from halfstep._native import CODES_PER_SCALE
from halfstep._torch import local_tensors
from halfstep._torch.dcp_tensors import PartialTensor, own_elements
from halfstep.distributed.torch_sharding import dtensor_part
from halfstep.errors import ArgumentError
from halfstep.optim.formats import RULES
from halfstep.optim.state_entries import MOMENTS


def coded(entry: dict[str, Any]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name, codes and scales of each 8-bit moment. A load's checks refuse malformed ones."""
    for moment in MOMENTS:
        match entry.get(f"{moment}_codes"), entry.get(f"{moment}_scales"):
            case Tensor(dtype=torch.uint8) as codes, Tensor(dtype=torch.bfloat16) as scales:
                yield moment, codes, scales


def scale_count(codes: int) -> int:
    return -(-codes // CODES_PER_SCALE)


def per_element(scales: Tensor, codes: Tensor) -> Tensor:
    """The scale of each of a rank's codes."""
    return scales.repeat_interleave(CODES_PER_SCALE)[: codes.numel()].view(codes.shape)


def positions(tensor: Tensor) -> Tensor:
    """The row-major index in the whole of each element that this rank has of a split tensor."""
    if (count := own_elements(tensor).numel()) in (0, tensor.numel()):
        return torch.arange(count, device="cpu")
    if isinstance(tensor, PartialTensor):
        parts = [[[(at, at + n)] for at, n in zip(*box, strict=True)] for box in tensor.part.boxes]
    else:
        parts = [dtensor_part("", tensor).indices]
    found = []
    for part in parts:
        index = torch.zeros((), dtype=torch.int64, device="cpu")
        for size, spans in zip(tensor.shape, part, strict=True):
            along = torch.cat([torch.arange(*span, device="cpu") for span in spans])
            index = index[..., None] * size + along
        found.append(index.flatten())
    return torch.cat(found)


def _recode(moment: str, codes: Tensor, scales: Tensor, values: Tensor, to_codes: bool) -> None:
    rule = next(rule for rule in RULES.values() if moment in rule.moments)
    _native.recode(rule.name, list(rule.moments).index(moment), codes, scales, values, to_codes)


def encoded(moment: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest codes and their scales, for float32 values on the host."""
    codes = torch.empty(values.shape, dtype=torch.uint8, device="cpu")
    scales = torch.empty(scale_count(codes.numel()), dtype=torch.bfloat16, device="cpu")
    _recode(moment, codes, scales, values, True)
    return codes, scales


def regrouped(moment: str, codes: Tensor, each: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and a scale for every 32, given one for `each`. Only mixed groups are encoded anew."""
    bits = each.reshape(-1).view(torch.int16)
    first = bits[::CODES_PER_SCALE].clone(memory_format=torch.contiguous_format)
    differing = (per_element(first, bits) != bits).nonzero()[:, 0].cpu()
    if not len(differing):
        return codes, first.view(torch.bfloat16)
    # C++ decodes only groups, so it makes a table of all 256 codes for each scale that occurs.
    distinct, rows = bits.cpu().unique(return_inverse=True)
    table = torch.empty((len(distinct), 256), dtype=torch.float32, device="cpu")
    every = torch.arange(256, device="cpu").to(torch.uint8).repeat(len(distinct), 1)
    scales = distinct.repeat_interleave(scale_count(256)).view(torch.bfloat16)
    _recode(moment, every, scales, table, False)
    old = codes.cpu()
    new, scales = encoded(moment, table[rows, old.reshape(-1).long()].view(codes.shape))
    is_mixed = torch.zeros(len(first), dtype=torch.bool, device="cpu")
    is_mixed[differing // CODES_PER_SCALE] = True
    kept = first.cpu().view(torch.bfloat16)
    return new.where(per_element(is_mixed, old), old), scales.where(is_mixed, kept)


def gathered(param: Any, codes: Tensor, scales: Tensor, is_aligned: bool) -> Tensor:
    """Collective. A DTensor's scales for `full_state_dict`, as a plain tensor."""
    each: Any = local_tensors.like(
        param, per_element(scales, codes).to(param.device_mesh.device_type)
    )
    whole: Tensor = each.full_tensor()
    return whole.reshape(-1)[::CODES_PER_SCALE].clone() if is_aligned else whole.clone()


def with_own_scales(name: str, entry: dict[str, Any], is_whole: bool) -> dict[str, Any]:
    """A loaded entry with the scales that this rank keeps. `is_whole` is `full_state_dict`."""
    for moment, codes, scales in coded(entry):
        if is_whole and local_tensors.is_dtensor(codes) and not local_tensors.is_dtensor(scales):
            if scales.shape not in (codes.shape, (scale_count(codes.numel()),)):
                raise ArgumentError(f"The state of '{name}' lacks the whole '{moment}_scales'.")
            shared_by = 1 if scales.shape == codes.shape else CODES_PER_SCALE
            each = scales.reshape(-1)[positions(codes) // shared_by]
        elif scales.shape == codes.shape:
            each = local_tensors.local_of(scales)
        else:
            continue
        own, scales = regrouped(moment, local_tensors.local_of(codes), each)
        entry = entry | {
            f"{moment}_codes": local_tensors.like(codes, own),
            f"{moment}_scales": scales,
        }
    return entry
