"""The part of a rank's own state dict that notices how the dict is stored."""

import copy
from collections import OrderedDict
from typing import Any

from halfstep import _dcp
from halfstep.distributed.shard_saves import Receipt
from halfstep.errors import ArgumentError


class GuardedDict(dict[Any, Any]):
    """Refuses to be walked by torch.distributed.checkpoint, and tells when it is pickled.

    It unpickles as an OrderedDict, which `weights_only=True` accepts.
    """

    refusal = ""
    receipt: Receipt | None = None

    @staticmethod
    def of(values: dict[Any, Any], refusal: str, receipt: Receipt | None = None) -> "GuardedDict":
        made = GuardedDict(values)
        made.refusal, made.receipt = refusal, receipt
        return made

    def items(self) -> Any:
        if self.refusal and _dcp.is_calling():
            raise ArgumentError(self.refusal)
        return super().items()

    def __reduce_ex__(self, protocol: object) -> Any:
        if self.receipt is not None:
            self.receipt.note_pickled()
        return OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> "GuardedDict":
        return self.of(self, self.refusal, self.receipt)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedDict":
        return self.of(copy.deepcopy(dict(self), memo), self.refusal, self.receipt)
