"""Registers halfstep with each host once that is imported, so that no host is imported in vain.

`halfstep.run` loads this file by its path in every child process. It may therefore import only the
standard library.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A host's module, and the module and function of `halfstep.integrations` to call once it is there.
_HOSTS = {
    "transformers.training_args": ("_stock_trainer", "add_names"),
    "transformers.trainer": ("_stock_trainer", "patch_trainer"),
    "timm.optim": ("_timm", "register"),
}


def install() -> None:
    # By an attribute, since `halfstep.run` has another copy of the class.
    if not any(getattr(finder, "registers_halfstep", False) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for host in _HOSTS:
        if sys.modules.get(host) is not None:
            _register_with(host)


def _register_with(host: str) -> None:
    if importlib.util.find_spec("halfstep") is not None:
        module, function = _HOSTS[host]
        getattr(importlib.import_module(f"halfstep.integrations.{module}"), function)()


class _Finder:
    registers_halfstep = True

    def __init__(self) -> None:
        self._searching: set[str] = set()  # Another hook may in turn ask all finders.

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _HOSTS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            specs = (f.find_spec(name, path, target) for f in finders)  # type: ignore[arg-type]
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        assert spec.loader is not None
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        package, _, name = self._spec.name.rpartition(".")
        setattr(sys.modules[package], name, module)  # Python would do so only afterwards.
        _register_with(self._spec.name)
