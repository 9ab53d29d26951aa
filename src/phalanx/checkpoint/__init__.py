"""Saving and loading pieces with PyTorch Distributed Checkpoint, and exporting a checkpoint as a model folder."""

import warnings

from phalanx.checkpoint.read import load
from phalanx.checkpoint.saver import Failed, Saved, Saver
from phalanx.store import DamagedCheckpoint

__all__ = ["DamagedCheckpoint", "Failed", "Saved", "Saver", "load"]

# PyTorch says this whenever it is told to use no collectives. A scoped filter would not be safe in the saving thread.
warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")
