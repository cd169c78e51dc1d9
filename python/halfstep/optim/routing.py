"""Sorts a model's parameters into those for Muon and those for AdamW, by their modules."""

import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor, nn

from halfstep._torch import fsdp
from halfstep.distributed import param_attributes
from halfstep.distributed.names import model_tensors, without_wrappers
from halfstep.distributed.placement import placed
from halfstep.errors import ArgumentError, ArgumentTypeError

Head: TypeAlias = Literal["auto"] | nn.Module | Tensor | Sequence[nn.Module | Tensor] | None

_HEADS = re.compile(
    r"(?!multi_)(\w+_)?heads?|classifier|output(_layer)?|score|qa_outputs|embed_out|unembed"
)
_ROUTERS = re.compile(r"(\w+_)?(gate|gating|router)|wg")
_ADAPTERS = re.compile(r"base_layer|lora_\w+")
_UNADAPTED: tuple[list[str], ...] = ([], ["base_layer"])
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
        is_table = isinstance(self.module, nn.Embedding | nn.EmbeddingBag)
        is_named = "embed" in type(self.module).__name__.lower()
        return self.param.dim() == 2 and self.key == "weight" and (is_table or is_named)

    @property
    def layer(self) -> tuple[str, ...]:
        """The path of the layer that an adapter's matrices, and those that it adapts, belong to."""
        return tuple(takewhile(lambda word: not _ADAPTERS.fullmatch(word), self.path))

    @property
    def is_linear(self) -> bool:
        """Also for other libraries' layers, which name their matrix as torch's does."""
        is_named = self.key == "weight" or (
            isinstance(self.module, nn.MultiheadAttention) and self.key.endswith("weight")
        )
        return self.param.dim() == 2 and is_named and not self.is_embedding

    def is_router(self, mixtures: Container[tuple[str, ...]]) -> bool:
        """`mixtures` are the paths of the modules that have experts."""
        if "router" in type(self.module).__name__.lower():
            return True
        if not (self.is_linear and self.layer) or self.path[len(self.layer) :] not in _UNADAPTED:
            return False
        is_named = any("router" in word for word in self.layer) or _ROUTERS.fullmatch(
            self.layer[-1]
        )
        # The gate of a SwiGLU widens.
        return bool(is_named) and (self.shape[0] < self.shape[1] or self.layer[:-1] in mixtures)

    @property
    def kind(self) -> str:
        """One of "matrix", "stack", "kernel" and, for all that is in doubt, "other"."""
        if sum(size > 1 for size in self.shape) < 2 or self.param.is_complex():
            return "other"
        if isinstance(module := self.module, _CONVOLUTIONS):
            is_hidden = module.in_channels // module.groups > _INPUT_CHANNELS
            return "kernel" if is_hidden and self.param.dim() > 2 else "other"
        if self.is_linear:
            return "matrix"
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


class HeadClues(NamedTuple):
    """What a rank knows of where the head is. The ranks may each have a part of the model."""

    tokens: int
    """The rows of its largest embedding."""
    declares_head: bool
    last_layer: str


class Router:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._uses = [
            _Use(module, [*filter(None, without_wrappers(path + ".").split("."))], key, param)
            for root in modules
            for path, module in root.named_modules()
            for key, param in module.named_parameters(recurse=False, remove_duplicate=False)
        ]
        if any(fsdp.is_fsdp1(use.param) for use in self._uses):
            raise ArgumentError("FSDP1 flattens the matrices that Muon needs. Use FSDP2, or zero=.")
        layers = (u for u in self._uses if u.is_linear or isinstance(u.module, _CONVOLUTIONS))
        self._layers = [use for use in layers if use.param.dim() > 1]

    def head_clues(self) -> HeadClues:
        tokens = max((use.shape[0] for use in self._uses if use.is_embedding), default=0)
        last = ".".join(self._layers[-1].path) if self._layers else ""
        return HeadClues(tokens, bool(self._declared_heads() or self._named_heads()), last)

    def _declared_heads(self) -> list[nn.Module]:
        """As transformers and timm name them. A model with its head cut off gives an identity."""
        inner = (module for root in self._modules for module in root.modules())
        methods = ("get_output_embeddings", "get_classifier")
        found = (getattr(module, name, lambda: None)() for module in inner for name in methods)
        return [module for module in found if isinstance(module, nn.Module)]

    def _named_heads(self) -> list[Tensor]:
        tables = {id(use.param) for use in self._uses if use.is_embedding}
        return [
            use.param
            for use in self._layers
            # A number before the name makes it a part of a repeated block, as BERT's `output` is.
            if any(map(_HEADS.fullmatch, takewhile(lambda word: not word.isdigit(), use.path)))
            or id(use.param) in tables
        ]

    def find_heads(self, all_clues: Sequence[HeadClues]) -> list[Tensor]:
        heads: list[Tensor] = [p for module in self._declared_heads() for p in module.parameters()]
        heads += self._named_heads()
        if tokens := max(clues.tokens for clues in all_clues):
            loose = [use for use in self._layers if not any(map(str.isdigit, use.path))]
            return heads + [u.param for u in (*loose, *self._layers[-1:]) if u.shape[0] == tokens]
        if any(clues.declares_head for clues in all_clues):
            return heads
        if len({clues.last_layer for clues in all_clues} - {""}) > 1:
            raise ArgumentError(
                "The ranks have different layers, and Muon cannot tell which is the output head. "
                "Name it with head=, and pass head=None on the other ranks."
            )
        return [use.param for use in self._layers[-1:]]

    def given_heads(self, head: object) -> list[Tensor]:
        params: list[Tensor] = []
        for item in head if isinstance(head, list | tuple) else () if head is None else (head,):
            if not isinstance(item, nn.Module | Tensor):
                raise ArgumentTypeError(
                    f"head must be 'auto', None, or the model's modules or tensors, not {item!r}."
                )
            params += item.parameters() if isinstance(item, nn.Module) else [item]
        if not {*map(id, params)} <= {id(use.param) for use in self._uses}:
            raise ArgumentError("head has a parameter that is not the model's.")
        return params

    def route(self, head_params: Iterable[Tensor], blocks: Mapping[str, object]) -> Routes:
        uses, heads = self._uses, set(map(id, head_params))
        routes = Routes(split={pattern: [] for pattern in blocks})
        mixtures = {
            (*u.path[:i],) for u in uses for i, w in enumerate([*u.path, u.key]) if "expert" in w
        }
        routers = {use.layer for use in uses if use.is_router(mixtures)}
        in_doubt = heads | {
            id(u.param) for u in uses if u.kind == "other" or (u.is_linear and u.layer in routers)
        }
        names = model_tensors(self._modules)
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
