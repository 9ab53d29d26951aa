"""Telling a copy of a run's folder from the run itself, or from the run after a move."""

from contextlib import suppress
from pathlib import Path

from phalanx.errors import InputError
from phalanx.events import read_events
from phalanx.events.records import Record


def original_of(run_dir: Path, last_start: Record | None) -> Path | None:
    """Where this run last trained, if that is another folder which still holds it."""
    with suppress(OSError, InputError, LookupError, TypeError, StopIteration):
        earlier = Path(last_start["settings"]["run_dir"]) if last_start else run_dir
        if not earlier.samefile(run_dir) and next(read_events(earlier)) == next(read_events(run_dir)):
            return earlier
    return None
