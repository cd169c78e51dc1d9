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
from halfstep.checkpoint.storage import place_of, url_of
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
        self._url = self._place.store and url_of(root)
        self._options = {"storage_options": storage_options} if self._url else {}
        self._series = _native.CheckpointSeries(
            self._place.folder, integer("keep", keep), self._place.store
        )

    def latest(self) -> Path | str | None:
        """Local. The checkpoint of the highest step, as a path or a URL, or None."""
        with self._place.interruptible():
            return self._path_of(found) if (found := self._series.latest()) else None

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
        folder = self._path_of(self._from_rank_0(world, partial(self._series.folder_for, step)))
        options = self._options | options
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
        return load(self._path_of(folder), opt, model, group, **self._options | options)

    def _path_of(self, folder: bytes) -> Path | str:
        path = Path(os.fsdecode(folder))
        if not self._url:
            return path
        base, mark, query = self._url.partition("?")
        return f"{base.rstrip('/')}/{path.name}{mark}{query}"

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
