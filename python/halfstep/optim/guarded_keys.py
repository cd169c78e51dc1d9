"""Keys by which a rank's own state dict notices how it is stored.

The guard is in keys, since those outlast code that rebuilds the dicts and copies the tensors.
"""

import codecs
from collections.abc import Mapping
from typing import Any

from halfstep._torch import dcp_calls
from halfstep.distributed.zero.shard_saves import Part, Receipt
from halfstep.errors import ArgumentError


class GuardedKey(str):
    """A str key that refuses torch.distributed.checkpoint, and reports copying and pickling."""

    _refusal: str
    _receipt: Receipt | None
    _part: Part

    @staticmethod
    def of(text: str, refusal: str, receipt: Receipt | None, part: Part) -> "GuardedKey":
        key = GuardedKey(plain(text))
        key._refusal, key._receipt, key._part = refusal, receipt, part
        return key

    def __str__(self) -> str:
        """Raises under DCP, which calls this to make the path of a value."""
        if dcp_calls.is_calling():
            raise ArgumentError(self._refusal)
        return super().__str__()

    def __hash__(self) -> int:
        """Reports a copy: any dict that is rebuilt with this key calls this."""
        if self._receipt is not None:
            self._receipt.note_copied()
        return super().__hash__()

    def __reduce_ex__(self, protocol: object) -> Any:
        text = str(self)
        if self._receipt is not None:
            self._receipt.note_pickled(self._part)
        # Of the functions that `weights_only=True` accepts, this one can return a plain str.
        return codecs.encode, (codecs.encode(text, "rot13"), "rot13")

    def __copy__(self) -> "GuardedKey":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedKey":
        return self


def guard(
    values: Mapping[Any, Any], refusal: str, receipt: Receipt | None, part: Part
) -> dict[Any, Any]:
    """A dict of the same values, whose first key is guarded."""
    items = list(values.items())
    if isinstance(items[0][0], str):
        items[0] = GuardedKey.of(items[0][0], refusal, receipt, part), items[0][1]
    return dict(items)


def plain(key: Any) -> Any:
    return str.__str__(key) if isinstance(key, GuardedKey) else key
