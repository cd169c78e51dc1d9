"""Checkpoints that survive a crash and load in any layout."""

from halfstep.checkpoint.extra_values import PerRank
from halfstep.checkpoint.save_load import BackgroundSave, load, save
from halfstep.checkpoint.series import Checkpoints

__all__ = ["BackgroundSave", "Checkpoints", "PerRank", "load", "save"]
