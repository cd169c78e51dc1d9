"""`Checkpoints`: the latest few of a run."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from halfstep import _native
from halfstep._params import Models
from halfstep._values import PathLike, integer
from halfstep.checkpoint.save_load import BackgroundSave, Ranks, load, meet, save
from halfstep.checkpoint.storage import Place, place_of
from halfstep.distributed import communicator
from halfstep.distributed.parallel import check_same, raise_on_all_ranks
from halfstep.errors import CheckpointError
from halfstep.optim.optimizer import Optimizer

_log = logging.getLogger("halfstep")


class Checkpoints:
    """A run's checkpoints, in the folders `step-N` of `root`. The latest `keep` of them stay."""

    def __init__(
        self, root: PathLike, keep: int = 3, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._place = place_of(root, storage_options)
        self._series = _native.CheckpointSeries(
            self._place.folder, integer("keep", keep), self._place.store
        )

    def latest(self) -> Path | str | None:
        """Local. The checkpoint of the highest step, as a path or a URL, or None."""
        with self._place.interruptible():
            if not (found := self._series.latest()):
                return None
        path, store = Path(os.fsdecode(found)), self._place.store
        return path if store is None else store.url_of(path.name)

    def save(
        self,
        step: int,
        opt: Optimizer | None,
        model: Models | None = None,
        extra: Any = None,
        wait: bool = True,
        group: Ranks = None,
        **options: Any,
    ) -> BackgroundSave | None:
        """Collective. As `halfstep.save`. Old checkpoints are removed once this one is whole."""
        world = communicator.connect(meet(opt, group)[1])
        with raise_on_all_ranks(world):
            step = integer("step", step)
        check_same(world, [f"step {step}"])
        folder = self._place_of(self._from_rank_0(world, partial(self._series.folder_for, step)))
        if not wait:
            started = save(folder, opt, model, extra, wait=False, group=group, **options)
            if world.rank == 0:
                started._once_saved.append(partial(self._remove_old, step))
            return started
        save(folder, opt, model, extra, group=group, **options)
        if world.rank == 0:
            self._remove_old(step)
        return None

    def load(
        self,
        opt: Optimizer | None,
        model: Models | None = None,
        group: Ranks = None,
        **options: Any,
    ) -> Any:
        """Collective. As `halfstep.load` of the latest checkpoint. None if there is none."""
        world = communicator.connect(meet(opt, group)[1])
        if not (folder := self._from_rank_0(world, self._series.latest)):
            return None
        return load(self._place_of(folder), opt, model, group, **options)

    def _place_of(self, folder: bytes) -> Place:
        """This rank's own way to the folder that rank 0 has named."""
        if (store := self._place.store) is None:
            return Place(folder)
        return Place(os.path.join(self._place.folder, os.path.basename(folder)), store)

    def _remove_old(self, step: int) -> None:
        try:
            with self._place.interruptible():
                self._series.remove_old(step)
        except CheckpointError as error:  # The save has succeeded, and the next one tries again.
            _log.warning("Old checkpoints were not removed: %s", error)

    def _from_rank_0(self, world: _native.Communicator, find: Callable[[], bytes]) -> bytes:
        """Collective. Other ranks' hosts may have an old listing of the folder."""
        with self._place.interruptible(), raise_on_all_ranks(world):
            found = find() if world.rank == 0 else b""
        return _native.gather(world, found)[0]
