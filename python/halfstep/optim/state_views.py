"""Notices when nothing in Python views the engine's state any more."""

import sys
import weakref
from collections.abc import Callable, Container, Mapping

from torch import Tensor


class StateViews:
    """Calls the method `on_unused` when the last moment or master that was shown has died.

    It watches storages, so it also sees `tensor.data = copy`. Step counts may stay behind, since
    code that moves state often leaves them. They then get memory of their own.
    """

    def __init__(self, on_unused: Callable[[], None]) -> None:
        self._on_unused = weakref.WeakMethod(on_unused)
        # Both dicts are keyed by the id of the parameter.
        self._storages: dict[int, list[weakref.ref[object]]] = {}
        self._steps: dict[int, weakref.ref[Tensor]] = {}

    def watch(self, param: Tensor, views: Mapping[str, Tensor]) -> None:
        """Watches `views` in place of the parameter's earlier views."""
        key, this = id(param), weakref.ref(self)

        def died(storage: "weakref.ref[object]") -> None:
            if (watcher := this()) is not None and not sys.is_finalizing():
                watcher._remove(key, storage)

        arrays = [view for name, view in views.items() if name != "step" and view.numel() > 0]
        if arrays:
            self._storages[key] = [weakref.ref(view.untyped_storage(), died) for view in arrays]
        if "step" in views:
            self._steps[key] = weakref.ref(views["step"])

    def keep_only(self, param_ids: Container[int]) -> None:
        self._storages = {k: v for k, v in list(self._storages.items()) if k in param_ids}
        self._steps = {k: v for k, v in list(self._steps.items()) if k in param_ids}

    def _remove(self, key: int, storage: "weakref.ref[object]") -> None:
        if key not in self._storages:
            return
        self._storages[key] = [other for other in self._storages[key] if other is not storage]
        if self._storages[key]:
            return
        del self._storages[key]
        if self._storages or (on_unused := self._on_unused()) is None:
            return
        # One allocation holds the counts and the arrays.
        steps, self._steps = self._steps, {}
        for reference in steps.values():
            if (step := reference()) is not None:
                step.data = step.clone()
        on_unused()
