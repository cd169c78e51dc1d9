"""Whether ZeRO may send gradients while backward runs."""

from halfstep._torch import process_groups


class Overlap:
    """NCCL can hang if ranks start the collectives of two groups in different orders.

    A rank that skips a layer would, if the model communicates in backward too. So on NCCL, buckets
    leave during backward only while whole passes have shown no collective of the model's.
    """

    def __init__(self, needs_one_order: bool, frees: bool) -> None:
        self.frees = frees
        """At stage 2, a gradient that has been sent is gone."""
        self._needs_one_order = needs_one_order
        self._quiet: bool | None = None
        self._collectives = 0

    def begin(self) -> None:
        if self._needs_one_order:
            self._collectives = process_groups.collectives_so_far()

    def is_safe(self) -> bool:
        return not self._needs_one_order or bool(self._quiet)

    def end(self) -> None:
        if self._needs_one_order and self._quiet is not False:
            self._quiet = self._collectives == process_groups.collectives_so_far()
