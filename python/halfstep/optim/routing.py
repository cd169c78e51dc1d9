"""Sorts a model's parameters into those for Muon and those for AdamW, by their modules."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Literal, TypeAlias

from torch import Tensor, nn

from halfstep._torch import fsdp
from halfstep.distributed import param_attributes
from halfstep.distributed.names import model_tensors, without_wrappers
from halfstep.distributed.placement import placed
from halfstep.errors import ArgumentError, ArgumentTypeError

Head: TypeAlias = Literal["auto"] | nn.Module | Tensor | Sequence[nn.Module | Tensor] | None

_HEADS = re.compile(r"(\w+_)?heads?|classifier|output(_layer)?|score|qa_outputs|embed_out|unembed")
_ROUTERS = re.compile(r"(\w+_)?(gate|gating|router)|wg")
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# An image has at most this many channels, so a convolution with no more is an input layer.
_INPUT_CHANNELS = 4


@dataclass(frozen=True)
class _Use:
    """A parameter as one module holds it. A tied one has several uses."""

    module: nn.Module
    path: list[str]
    key: str
    param: Tensor

    @property
    def shape(self) -> list[int]:
        """The unsplit shape, so that all layouts are routed alike. An unknown size is large."""
        shape = [*self.param.shape]
        if (part := placed(self.param)[1]) is not None and part.shape and not part.flat:
            return part.shape[len(part.shape) - len(shape) :]
        if param_attributes.is_split(self.param) and shape:
            shape[getattr(self.param, "partition_dim", 0)] = sys.maxsize
        return shape

    @property
    def is_embedding(self) -> bool:
        return (
            self.param.dim() == 2
            and self.key == "weight"
            and "embed" in type(self.module).__name__.lower()
        )

    @property
    def is_linear(self) -> bool:
        """Also for other libraries' layers, which name their matrix as torch's does."""
        is_named = self.key == "weight" or (
            isinstance(self.module, nn.MultiheadAttention) and self.key.endswith("weight")
        )
        return self.param.dim() == 2 and is_named and not self.is_embedding

    @property
    def is_router(self) -> bool:
        narrows = self.shape[0] < self.shape[1]  # The gate of a SwiGLU widens.
        is_named = any("router" in word for word in self.path) or (
            self.path and _ROUTERS.fullmatch(self.path[-1])
        )
        return "router" in type(self.module).__name__.lower() or bool(is_named and narrows)

    @property
    def kind(self) -> str:
        """ "matrix", "stack", "kernel" or, for all that is in doubt, "other"."""
        if sum(size > 1 for size in self.shape) < 2 or self.param.is_complex():
            return "other"
        if isinstance(module := self.module, _CONVOLUTIONS):
            is_hidden = module.in_channels // module.groups > _INPUT_CHANNELS
            return "kernel" if is_hidden and self.param.dim() > 2 else "other"
        if self.is_linear:
            return "other" if self.is_router else "matrix"
        words = " ".join([*self.path, self.key, type(module).__name__]).lower()
        is_stack = self.param.dim() == 3 and min(self.shape[1:]) > 1 and "bias" not in self.key
        return "stack" if is_stack and re.search("expert|moe", words) else "other"


@dataclass
class Routes:
    matrices: list[Tensor] = field(default_factory=list)
    """Matrices, and stacks of them."""
    kernels: list[Tensor] = field(default_factory=list)
    split: dict[str, list[Tensor]] = field(default_factory=dict)
    """The matrices that have blocks, by their pattern."""
    others: list[Tensor] = field(default_factory=list)
    has_embedding: bool = False
    has_head: bool = False


def route(modules: Sequence[nn.Module], head: Head, blocks: Mapping[str, object]) -> Routes:
    uses = [
        _Use(module, [*filter(None, without_wrappers(path + ".").split("."))], key, param)
        for root in modules
        for path, module in root.named_modules()
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    if any(fsdp.is_fsdp1(use.param) for use in uses):
        raise ArgumentError("FSDP1 flattens the matrices that Muon needs. Use FSDP2, or zero=.")
    is_auto = isinstance(head, str) and head == "auto"
    heads = {*map(id, _find_heads(modules, uses) if is_auto else _given_heads(head, uses))}
    routes = Routes(split={pattern: [] for pattern in blocks}, has_head=bool(heads) or not is_auto)
    routes.has_embedding = any(use.is_embedding for use in uses)
    in_doubt = heads | {id(use.param) for use in uses if use.kind == "other"}
    names = model_tensors(modules)
    for key, use in {id(use.param): use for use in uses}.items():
        name = names[key].name
        matches = (p for p in blocks if fnmatchcase(name, p) or f".{name}".endswith(f".{p}"))
        part = placed(use.param)[1]
        if key not in heads and part and part.flat and len(part.shape or ()) > use.param.dim():
            raise ArgumentError(
                f"'{name}' is a flat range of a matrix, and Muon needs rows or columns. Cut it "
                "that way, or list it in head= to leave it to AdamW."
            )
        if key in in_doubt:
            routes.others.append(use.param)
        elif (pattern := next(matches, None)) is not None and use.kind != "kernel":
            routes.split[pattern].append(use.param)
        else:
            (routes.kernels if use.kind == "kernel" else routes.matrices).append(use.param)
    return routes


def _given_heads(head: object, uses: list[_Use]) -> list[Tensor]:
    params: list[Tensor] = []
    for item in head if isinstance(head, list | tuple) else () if head is None else (head,):
        if not isinstance(item, nn.Module | Tensor):
            raise ArgumentTypeError(
                f"head must be 'auto', None, or modules or parameters of the model, not {item!r}."
            )
        params += item.parameters() if isinstance(item, nn.Module) else [item]
    if not {*map(id, params)} <= {id(use.param) for use in uses}:
        raise ArgumentError("head has a parameter that is not the model's.")
    return params


def _find_heads(modules: Sequence[nn.Module], uses: list[_Use]) -> Iterable[Tensor]:
    for module in (module for root in modules for module in root.modules()):
        # As transformers and timm name them.
        for method in ("get_output_embeddings", "get_classifier"):
            if isinstance(found := getattr(module, method, lambda: None)(), nn.Module):
                yield from found.parameters()
    layers = [use for use in uses if use.is_linear or isinstance(use.module, _CONVOLUTIONS)]
    layers = [use for use in layers if use.param.dim() > 1]
    embeddings = [use for use in uses if use.is_embedding]
    for use in layers:
        # A number before the name makes it a part of a repeated block, as BERT's `output` is.
        outside_blocks = takewhile(lambda word: not word.isdigit(), use.path)
        if any(map(_HEADS.fullmatch, outside_blocks)) or any(
            use.param is e.param for e in embeddings
        ):
            yield use.param
    if layers and (not embeddings or any(layers[-1].shape[0] == e.shape[0] for e in embeddings)):
        yield layers[-1].param
