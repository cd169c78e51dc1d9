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
    """The latest few checkpoints of a run, each in a folder `step-N` of `root`.

    An old checkpoint is removed only once a new one is complete. After a background save, that
    happens in `wait()`, in the next `save` or `load`, or at exit. Only halfstep's own files are
    removed: other files, symbolic links and checkpoints with a missing or truncated file stay.

    Args:
        root: a folder that all ranks share, or an fsspec URL.
        keep: how many checkpoints to keep, at least 1.
        storage_options: passed on to fsspec, if `root` is a URL.
    """

    def __init__(
        self, root: PathLike, keep: int = 3, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._place = place_of(root, storage_options)
        self._series = _native.CheckpointSeries(
            self._place.folder, integer("keep", keep), self._place.store
        )

    def latest(self) -> Path | str | None:
        """The path or URL of the checkpoint with the highest step, or None if there is none.

        A save that was interrupted does not count. One rank may call this alone.
        """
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
        """Saves the checkpoint of `step`, then removes old ones. All ranks must call it.

        The other arguments and the result are those of `halfstep.save`.

        Raises:
            ArgumentError: if a later step has a checkpoint, since a resume would ignore this
                one. To go back to an earlier step, move the later checkpoints away.
        """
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
        """Loads the latest checkpoint, as `halfstep.load` does. All ranks must call it.

        Returns:
            The `extra` that was saved, or None if there is no checkpoint.

        Raises:
            CheckpointError: if the latest checkpoint is damaged. Move it away to resume from the
                one before.
        """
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
