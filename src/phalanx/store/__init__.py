"""A run's folder on disk: its lock, and its checkpoints' manifests, checksums and retention."""

from phalanx.store.checkpoints import Checkpoint, DamagedCheckpoint, list_checkpoints, set_aside
from phalanx.store.lock import claim_run_dir

__all__ = ["Checkpoint", "DamagedCheckpoint", "claim_run_dir", "list_checkpoints", "set_aside"]
