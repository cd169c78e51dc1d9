"""The part of an optimizer that shows what it holds: masters, moments, their owners and size."""

import torch
from torch import Tensor

from halfstep import _local, _state
from halfstep._linked import Linked
from halfstep.errors import ArgumentError


class Holdings(Linked):
    def master(self, param: Tensor) -> Tensor:
        """A copy of the master weight: float32, or float64 for a float64 parameter.

        Under ZeRO it is collective over the parameter's data group.
        """
        index = self._index_of("master", param)
        self._link.bind_weight(index, self.param_groups, self._held)
        master = self._link.engine.master(index)
        return _local.like(param, torch.view_as_complex(master) if param.is_complex() else master)

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Copies of this rank's moments as float32 or wider, whatever their format, by name.

        Under ZeRO they are its flat shard.
        """
        index = self._index_of("moments", param)
        engine = self._link.engine
        found = {
            key: value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
            for key, value in _state.decoded(engine.state(index), self._RULE).items()
            if key in _state.MOMENTS
        }
        if param.is_complex() and engine.shard(index) is None:
            # The lean formats have no complex type, and hold pairs.
            return {k: v if v.is_complex() else torch.view_as_complex(v) for k, v in found.items()}
        return found

    def refresh_masters(self) -> None:
        """Sets every master to its weight, dropping the bits that the weight lacks."""
        for index, param in enumerate(self._sync().params()):
            if self._held.get(param):
                self._link.bind_weight(index, self.param_groups, self._held)
        self._link.engine.refresh_masters()

    def memory(self) -> dict[str, int]:
        """Bytes of `weights`, `gradients`, `masters`, `moments` and `buffers`."""
        params = self._sync().params()
        use = self._link.engine.memory()
        found = (_local.gradient_of(p) for p in params)
        grads = [getattr(g, "gradient", g) for g in found if g is not None]
        grads = [g if isinstance(g, Tensor) else g.value for g in grads]
        return {
            "weights": sum(_local.weight_of(p).nbytes for p in params),
            "gradients": sum(g.nbytes for g in grads if g is not None and g.layout == torch.strided)
            + use.mean_gradients,
            "masters": use.masters,
            "moments": use.moments,
            "buffers": use.buffers,
        }

    def owners(self, param: Tensor) -> dict[int, range]:
        """The ranks of `param`'s data group that have a part of its state, and which elements.

        Ranks count in the parallel group, and elements in the weight's order in memory.
        """
        engine, index = self._link.engine, self._index_of("owners", param)
        if engine.shard(index) is None:
            return {self._world().rank: range(_local.weight_of(param).numel())}
        return {rank: range(begin, end) for rank, begin, end in sorted(engine.owners(index))}

    def _index_of(self, caller: str, param: Tensor) -> int:
        index = self._sync().index_of(param)
        if index is None:
            raise ArgumentError(
                f"{caller}() got something that is not a parameter of this optimizer."
            )
        return index
