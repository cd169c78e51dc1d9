"""Runs code that must not reach other ranks."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class CollectiveCalledError(Exception):
    pass


class NoCollectives(TorchDispatchMode):
    """Inside, a collective or a send raises CollectiveCalledError before it starts."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise CollectiveCalledError(str(op))
        return op(*args, **(kwargs or {}))
