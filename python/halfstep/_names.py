"""Parameters' names, for reports and errors."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from halfstep._groups import Group


class Names:
    """Takes a name from the modules, else from the group, else makes one from the position."""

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
            named.append([(known.get(id(param), str(name)), param) for name, param in pairs])
        self._known = [(p, name) for group in named for name, p in group if id(p) in known]
        return named

    def _in_modules(self) -> dict[int, str]:
        modules = [
            (i, module) for i, ref in enumerate(self._modules) if (module := ref()) is not None
        ]
        plain: dict[int, str] = {}
        numbered: dict[int, str] = {}
        for index, module in modules:
            for name, param in module.named_parameters():
                plain.setdefault(id(param), name)
                numbered.setdefault(id(param), f"{index}.{name}")
        return plain if len(set(plain.values())) == len(plain) else numbered

    def __getstate__(self) -> dict[str, object]:
        return {"_modules": [], "_known": self._known}
