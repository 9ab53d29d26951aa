"""The right to write into a run that has several nodes, kept as the name of one empty file in `RUN_DIR/.fleet`.

The name holds a number and the coordinator's address. Taking over, and starting a generation, both rename the file to
the next number. Only one such rename can succeed, none needs free space, and whoever holds an older name finds it gone.
"""

import os
import secrets
import shutil
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from phalanx.errors import InputError
from phalanx.fleet.protocol import Address

FOLDER = ".fleet"
FREE = "free"
ABANDONED = "abandoned"
"""Given up by a coordinator that found itself cut off."""
_PREFIX = "baton-v1"


@dataclass(frozen=True)
class Sighting:
    number: int
    holder: str
    """`HOST:PORT`, `free`, `abandoned`, or the status with which the job ended."""
    renewed: int = 0

    @property
    def name(self) -> str:
        return f"{_PREFIX}@{self.number}@{self.holder}"

    @property
    def ended(self) -> bool:
        return self.address is None and self.holder not in (FREE, ABANDONED)

    @property
    def address(self) -> Address | None:
        host, colon, port = self.holder.rpartition(":")
        return (host, int(port)) if colon else None


class Baton:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / FOLDER
        self._held: Sighting | None = None
        self._lock = threading.Lock()
        try:
            self._create()
            self.secret = (self.folder / "secret").read_bytes()
        except OSError as error:
            raise InputError(
                f"run_dir: cannot use {self.folder} ({error.strerror}). If no job is running there, delete it."
            ) from None

    def path_for(self, generation: int, coordinator: Address) -> Path:
        """The file that exists for exactly as long as that generation may write."""
        return self.folder / Sighting(generation, _holder(coordinator)).name

    def look(self) -> Sighting | None:
        """None if it is being renamed just now."""
        with suppress(OSError):
            for path in self.folder.glob(f"{_PREFIX}@*"):
                _, number, holder = path.name.split("@")
                with path.open("rb") as file:  # Opening makes NFS ask its server.
                    return Sighting(int(number), holder, os.fstat(file.fileno()).st_mtime_ns)
        return None

    def take(self, seen: Sighting, address: Address) -> bool:
        with self._lock:
            return self._rename(seen, Sighting(seen.number + 1, _holder(address)))

    def advance(self, number: int) -> bool:
        with self._lock:
            return self._held is not None and self._rename(self._held, Sighting(number, self._held.holder))

    def release(self, word: str) -> None:
        with self._lock:
            if self._held:
                self._rename(self._held, Sighting(self._held.number, word))
            self._held = None

    def renew(self) -> bool:
        """Returns False once another node has taken it. A disk that merely fails does not say that."""
        with self._lock:
            try:
                if self._held:
                    os.utime(self.folder / self._held.name)
            except FileNotFoundError:
                self._held = None
            except OSError:
                pass
            return self._held is not None

    def mark_stranded(self, incarnation: str) -> None:
        """Tells a coordinator that this node cannot reach it, since it may be the one that is cut off."""
        with suppress(OSError):
            (self.folder / "stranded" / incarnation).touch()

    def collect_stranded(self) -> list[str]:
        found = []
        with suppress(OSError):
            for path in (self.folder / "stranded").iterdir():
                path.unlink()
                found.append(path.name)
        return found

    def _rename(self, old: Sighting, new: Sighting) -> bool:
        with suppress(OSError):  # NFS can report a failure for a rename that worked.
            (self.folder / old.name).rename(self.folder / new.name)
        self._held = new if os.access(self.folder / new.name, os.F_OK) else None
        return self._held is not None

    def _create(self) -> None:
        if self.folder.exists():
            return
        fresh = Path(tempfile.mkdtemp(prefix=f"{FOLDER}-", dir=self.folder.parent))  # For its owner's eyes only.
        try:
            (fresh / "secret").touch(mode=0o600)
            (fresh / "secret").write_bytes(secrets.token_bytes(32))
            (fresh / Sighting(0, FREE).name).touch()
            (fresh / "stranded").mkdir()
            with suppress(OSError):  # Another node was first.
                fresh.rename(self.folder)
        finally:
            shutil.rmtree(fresh, ignore_errors=True)


def _holder(address: Address) -> str:
    return f"{address[0]}:{address[1]}"
