"""Parameters' names, for reports and errors."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from halfstep._params import Group
from halfstep._torch import module_tables
from halfstep._torch.module_tables import WRAPPED, buffers_of, children_of, parameters_of
from halfstep.distributed.placement import placed


def without_wrappers(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPED)


def _plain_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields each submodule with its prefix in the unwrapped model, the same on all ranks."""
    yield prefix, module
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    for name, child in children_of(module).items():
        if child is not None:
            word = "" if is_ddp or name in WRAPPED else f"{name}."
            yield from _plain_modules(child, prefix + word)


def modules_with(method: str, model: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """The modules that override `method`, by the key of their state in torch's state dict."""
    found = [
        (index, prefix + module_tables.EXTRA_STATE, module)
        for index, root in enumerate(model)
        for prefix, module in _plain_modules(root)
        if getattr(type(module), method) is not getattr(nn.Module, method)
    ]
    repeats = len({name for _, name, _ in found}) < len(found)
    return {f"{index}.{name}" if repeats else name: module for index, name, module in found}


@dataclass(frozen=True)
class Named:
    name: str
    tensor: Tensor
    kind: str
    aliases: list[str]
    """The other names of a tied tensor."""


def model_tensors(modules: Sequence[nn.Module]) -> dict[int, Named]:
    """The weights and the buffers that a state dict would have, by their ids."""
    return _tensors_of(modules, "buffer") | _tensors_of(modules, "weight")


def _tensors_of(modules: Sequence[nn.Module], kind: str) -> dict[int, Named]:
    """The weights or buffers by id. If names repeat, each starts with its module's index."""

    def listed(numbered: bool) -> dict[int, Named]:
        found: dict[int, Named] = {}
        for index, root in enumerate(modules):
            for prefix, module in _plain_modules(root, f"{index}." if numbered else ""):
                own = parameters_of(module) if kind == "weight" else buffers_of(module)
                for key, tensor in own.items():
                    if tensor is None or key in module_tables.non_persistent_names(module):
                        continue
                    name = placed(tensor)[0] or prefix + key
                    first = found.setdefault(id(tensor), Named(name, tensor, kind, []))
                    if name not in (first.name, *first.aliases):
                        first.aliases.append(name)
        return found

    plain = listed(False)
    given = {named.name for named in plain.values() if placed(named.tensor)[0]}
    names = [named.name for named in plain.values() if not placed(named.tensor)[0]]
    return plain if len(modules) == 1 or len(set(names) - given) == len(names) else listed(True)


class Names:
    """Names parameters from `place`, else the modules, else `param_names`, else the position."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        # Names outlast the modules, and go along with a copy of the optimizer.
        self._known: list[tuple[Tensor, str]] = []

    def of(self, groups: Sequence[Group]) -> list[list[tuple[str, Tensor]]]:
        known = {id(param): name for param, name in self._known}
        known |= {key: found.name for key, found in _tensors_of(self.modules(), "weight").items()}
        named = []
        for g, group in enumerate(groups):
            given = group.get("param_names", ())
            if len(given) != len(group["params"]):
                given = [f"param_groups[{g}][{i}]" for i in range(len(group["params"]))]
            pairs = zip(given, group["params"], strict=True)
            named.append([(placed(p)[0] or known.get(id(p), str(name)), p) for name, p in pairs])
        self._known = [(p, name) for group in named for name, p in group if id(p) in known]
        return named

    def modules(self) -> list[nn.Module]:
        return [module for ref in self._modules if (module := ref()) is not None]

    def from_modules(self) -> list[tuple[Tensor, str]]:
        """The parameters of the last call of `of` that a module has, or once had."""
        return self._known

    def __getstate__(self) -> dict[str, object]:
        return {"_modules": [], "_known": self._known}
