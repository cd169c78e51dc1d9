"""Notices when nothing in Python views the engine's state any more."""

import sys
import weakref
from collections.abc import Callable, Container, Mapping
from typing import TypeAlias

from torch import Tensor

Link: TypeAlias = "weakref.ref[object]"


class StateViews:
    """Calls the method `on_unused` when the last moment or master that was shown has died.

    It watches storages, so it also sees `tensor.data = copy`. Step counts may stay behind, since
    code that moves state often leaves them. They then get memory of their own.
    """

    def __init__(self, on_unused: Callable[[], None]) -> None:
        self._on_unused = weakref.WeakMethod(on_unused)
        # Both dicts are keyed by the id of the parameter.
        self._storages: dict[int, list[Link]] = {}
        self._steps: dict[int, weakref.ref[Tensor]] = {}

    def watch(self, param: Tensor, views: Mapping[str, Tensor]) -> None:
        """Watches `views` in place of the parameter's earlier views."""
        key = id(param)
        arrays = [view for name, view in views.items() if name != "step" and view.numel() > 0]
        if arrays:
            self._storages[key] = [self._link(key, view.untyped_storage(), view) for view in arrays]
        if "step" in views:
            self._steps[key] = weakref.ref(views["step"])

    def keep_only(self, param_ids: Container[int]) -> None:
        self._storages = {k: v for k, v in list(self._storages.items()) if k in param_ids}
        self._steps = {k: v for k, v in list(self._steps.items()) if k in param_ids}

    def _link(self, key: int, watched: object, view: Tensor) -> Link:
        this, tensor, address = weakref.ref(self), weakref.ref(view), view.data_ptr()

        def died(link: Link) -> None:
            if (watcher := this()) is not None and not sys.is_finalizing():
                alive = tensor()
                is_shown = alive is not None and alive.data_ptr() == address
                watcher._remove(key, link, alive if is_shown else None)

        return weakref.ref(watched, died)

    def _remove(self, key: int, link: Link, survivor: Tensor | None) -> None:
        if key not in self._storages:
            return
        self._storages[key] = [other for other in self._storages[key] if other is not link]
        # In older torch, the collector cuts the links to a storage that only garbage refers to, as
        # after torch.save, although a tensor still uses it. The tensor is watched from then on.
        if survivor is not None:
            self._storages[key].append(self._link(key, survivor, survivor))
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
