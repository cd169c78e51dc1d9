"""Parameters' names, for reports and errors."""

import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from halfstep._groups import Group
from halfstep.placement import placed

# What torch.compile, FSDP1 and activation checkpointing put into names.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def plain_names(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """As in the model without its wrappers, so that all ranks use the same."""
    ddp = nn.parallel.DistributedDataParallel
    wrapped = {name for name, inner in module.named_modules() if isinstance(inner, ddp)}
    for name, param in module.named_parameters():
        words = name.split(".")
        kept = (
            word
            for i, word in enumerate(words)
            if word not in _WRAPPERS and not (wrapped and ".".join(words[:i]) in wrapped)
        )
        yield ".".join(kept), param


class Names:
    """Takes a name from `place`, else the modules, else the group, else the position."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        # Names outlast the modules, and go along with a copy of the optimizer.
        self._known: list[tuple[Tensor, str]] = []

    def of(self, groups: Sequence[Group]) -> list[list[tuple[str, Tensor]]]:
        known = {id(param): name for param, name in self._known} | self._in_modules()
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

    def _in_modules(self) -> dict[int, str]:
        plain: dict[int, str] = {}
        numbered: dict[int, str] = {}
        for index, module in enumerate(self.modules()):
            for name, param in plain_names(module):
                plain.setdefault(id(param), placed(param)[0] or name)
                numbered.setdefault(id(param), f"{index}.{name}")
        return plain if len(set(plain.values())) == len(plain) else numbered

    def __getstate__(self) -> dict[str, object]:
        return {"_modules": [], "_known": self._known}
