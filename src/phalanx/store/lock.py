"""One writer to a folder at a time."""

import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from phalanx.errors import InputError

LOCK = ".lock"


@contextmanager
def claim_run_dir(run_dir: Path | str) -> Iterator[Path]:
    """Creates the folder, proves it writable, and keeps other jobs out until this process leaves or dies."""
    with claim(Path(run_dir), "run_dir") as folder:
        yield folder


@contextmanager
def claim(folder: Path, key: str) -> Iterator[Path]:
    """Locks `folder`. Errors tell the user to change the setting `key`."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The file stays afterwards: were it removed, two jobs could each lock a file of that name.
            lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, lock)
            _take(lock, folder, key)
            tempfile.TemporaryFile(dir=folder).close()
            os.ftruncate(lock, 0)
            os.write(lock, f"host {socket.gethostname()}, pid {os.getpid()}".encode())
            os.fsync(lock)
        except OSError as error:
            raise InputError(
                f"{key}: cannot write to {folder} ({error.strerror}). Choose a folder that you can write to."
            ) from None
        yield folder


def _take(lock: int, folder: Path, key: str) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.pread(lock, 300, 0).decode(errors="replace") or "just starting"
        raise InputError(
            f"{key}: {folder} is in use by another job ({holder}). Stop that job, or choose another {key}."
        ) from None
    except OSError as error:
        raise InputError(
            f"{key}: cannot lock {folder} ({error.strerror}). Choose a file system that supports flock."
        ) from None
