"""The right to write into a run that has several nodes, kept as the name of one empty file in `RUN_DIR/.fleet`.

The name holds a number and the coordinator's address. Taking over, and starting a generation, both rename the file to
the next number. Only one such rename can succeed, none needs free space, and whoever holds an older name finds it gone.
"""

import os
import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from phalanx.errors import InputError
from phalanx.runtime.protocol import Address
from phalanx.storage.claim import AWAY_SECONDS, GONE, Claim, FolderLost
from phalanx.storage.fence import refresh_names

FOLDER = ".fleet"
FREE = "free"
ABANDONED = "abandoned"
"""Given up by a coordinator that found itself cut off."""
_PREFIX = "baton-v1"


@dataclass(frozen=True)
class LeaseRecord:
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


class LeaderLease:
    def __init__(self, run_dir: Path, claim: Claim | None = None) -> None:
        """Nothing is read or changed while `claim` is not in place. The job's secret becomes a part of that claim."""
        self.folder, self.claim = run_dir / FOLDER, claim
        self._missing_since: float | None = None
        self._held: LeaseRecord | None = None
        self._lock = threading.Lock()
        try:
            self._create()
            self.secret = (self.folder / "secret").read_bytes()
        except OSError as error:
            raise InputError(
                f"run_dir: cannot use {self.folder} ({error.strerror}). If no job is running there, delete it."
            ) from None
        if claim:
            claim.contents[self.folder / "secret"] = self.secret

    def path_for(self, generation: int, coordinator: Address) -> Path:
        """The file that exists for exactly as long as that generation may write."""
        return self.folder / LeaseRecord(generation, _holder(coordinator)).name

    def look(self) -> LeaseRecord | None:
        """None if it is being renamed just now, or if it or the run's folder has gone."""
        if not self._in_place():
            return None
        with suppress(OSError):
            for path in self.folder.glob(f"{_PREFIX}@*"):
                _, number, holder = path.name.split("@")
                with path.open("rb") as file:  # Opening makes NFS ask its server.
                    return LeaseRecord(int(number), holder, os.fstat(file.fileno()).st_mtime_ns)
        return None

    def take(self, seen: LeaseRecord, address: Address) -> bool:
        with self._lock:
            return self._in_place() and self._rename(seen, LeaseRecord(seen.number + 1, _holder(address)))

    def advance(self, number: int) -> bool:
        """With the folder lost there is no earlier generation to shut out, and the next only saves elsewhere."""
        lost = self._lost()
        with self._lock:
            return self._held is not None and (lost or self._rename(self._held, LeaseRecord(number, self._held.holder)))

    def release(self, word: str) -> None:
        lost = self._lost()
        with self._lock:
            if self._held and not lost:
                self._rename(self._held, LeaseRecord(self._held.number, word))
            self._held = None

    def renew(self) -> bool:
        """Returns False once another node has taken it. A disk that fails or a folder that has gone does not say so."""
        with self._lock:
            try:
                if self._held and self._in_place():
                    refresh_names(self.folder)
                    os.utime(self.folder / self._held.name)
                self._missing_since = None
            except OSError as error:
                if error.errno in GONE:
                    self._note_missing()
            return self._held is not None

    def mark_stranded(self, incarnation: str) -> None:
        """Tells a coordinator that this node cannot reach it, since it may be the one that is cut off."""
        with suppress(OSError):
            if self._in_place():
                (self.folder / "stranded" / incarnation).touch()

    def collect_stranded(self) -> list[str]:
        found = []
        with suppress(OSError):
            for path in (self.folder / "stranded").iterdir() if self._in_place() else ():
                path.unlink()
                found.append(path.name)
        return found

    def _in_place(self) -> bool:
        return self.claim is None or self.claim.in_place()

    def _lost(self) -> bool:
        return self.claim is not None and self.claim.lost()

    def _note_missing(self) -> None:
        """Another node has taken it only if it is there under another name. Otherwise someone has removed it."""
        if seen := self.look() or self.look():
            if self._held and seen.name != self._held.name:
                self._held = None
            return
        self._missing_since = self._missing_since or time.monotonic()
        if self.claim and time.monotonic() - self._missing_since > AWAY_SECONDS:
            with suppress(FolderLost):
                self.claim.give_up()

    def _rename(self, old: LeaseRecord, new: LeaseRecord) -> bool:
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
            (fresh / LeaseRecord(0, FREE).name).touch()
            (fresh / "stranded").mkdir()
            with suppress(OSError):  # Another node was first.
                fresh.rename(self.folder)
        finally:
            shutil.rmtree(fresh, ignore_errors=True)


def _holder(address: Address) -> str:
    return f"{address[0]}:{address[1]}"
