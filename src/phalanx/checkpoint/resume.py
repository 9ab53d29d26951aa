"""Which checkpoint a run resumes from."""

from contextlib import suppress
from pathlib import Path

from phalanx.checkpoint.directory import DamagedCheckpoint, list_checkpoints
from phalanx.data.position import Position
from phalanx.errors import InputError


def saved_position(run_dir: Path) -> Position | None:
    """Returns the data position of the newest checkpoint that has a readable one. Restoring reports the others."""
    for checkpoint in list_checkpoints(run_dir):
        with suppress(DamagedCheckpoint, InputError):
            return checkpoint.metadata.position
    return None
