"""Whether ZeRO may send gradients while backward runs."""

import weakref
from typing import ClassVar

from halfstep._torch import process_groups


class Overlap:
    """NCCL can hang if ranks start the collectives of two groups in different orders.

    A rank that skips a layer would, if the model communicates in backward too. So on NCCL, buckets
    leave during backward only while whole passes have shown no collective of the model's. Where a
    pass reaches two optimizers, their gradients wait for their steps.
    """

    _running: ClassVar["weakref.WeakSet[Overlap]"] = weakref.WeakSet()

    def __init__(self, needs_one_order: bool, frees: bool) -> None:
        self.frees = frees
        """Whether a gradient is freed once sent, as at stage 2."""
        self._needs_one_order = needs_one_order
        self._quiet: bool | None = None
        self._collectives = 0
        self._shares_passes = False

    def begin(self) -> None:
        if self._needs_one_order:
            self._collectives = process_groups.collectives_so_far()
            Overlap._running.add(self)
            for overlap in Overlap._running if len(Overlap._running) > 1 else ():
                overlap._shares_passes = True

    def is_safe(self) -> bool:
        return not self._needs_one_order or (bool(self._quiet) and not self._shares_passes)

    def may_send_at_end(self) -> bool:
        return not self._shares_passes

    def end(self, is_whole: bool) -> None:
        Overlap._running.discard(self)
        if is_whole and self._needs_one_order and self._quiet is not False:
            self._quiet = self._collectives == process_groups.collectives_so_far()
