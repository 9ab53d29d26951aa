"""`phalanx profile` asks a live run for a trace by writing a small file in `RUN_DIR/profiles`."""

import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from phalanx.storage.files import write_atomically

FOLDER = "profiles"
MAX_STEPS = 100
POLL_SECONDS = 0.5


class ProfileRequest(BaseModel):
    """Which ranks should trace how many steps."""

    version: Literal[1] = 1
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern="^[0-9a-f]{32}$")
    steps: int = Field(ge=1, le=MAX_STEPS)
    ranks: list[int]

    def path(self, run_dir: Path) -> Path:
        return run_dir / FOLDER / f"{self.id}.request"

    def post(self, run_dir: Path) -> None:
        self.path(run_dir).parent.mkdir(exist_ok=True)
        write_atomically(self.path(run_dir), [self.model_dump_json().encode()])


class ProfileRequestWatcher:
    """Finds requests in a run's folder. A thread does the looking, so that a slow disk holds up no step."""

    def __init__(self, run_dir: Path, in_place: Callable[[], bool] | None = None) -> None:
        """Starts a thread that watches for requests. `in_place` says whether `run_dir` is still this job's."""
        self._in_place = in_place
        self.request: ProfileRequest | None = None
        """Holds the request that was found. Set it to None to get the next."""
        self._run_dir, self._closed = run_dir, threading.Event()
        self._look()
        threading.Thread(target=self._watch, name="profile requests", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            if self.request is None:
                self._look()

    def _look(self) -> None:
        with suppress(OSError):
            for path in filter(Path.is_file, (self._run_dir / FOLDER).glob("*.request")):
                if self._in_place and not self._in_place():
                    return
                with suppress(OSError, ValueError):
                    request = ProfileRequest.model_validate_json(path.read_bytes())
                    path.unlink()  # At once: a trace that crashes the ranks must not be tried at every restart.
                    self.request = request
                    return
