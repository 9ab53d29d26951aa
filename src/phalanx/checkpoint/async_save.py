"""Saving in the background.

Rank 0 makes a folder and announces it. Every rank writes its files there and reports. Rank 0 commits the folder or
removes it, and announces the end. All of this goes through the key-value store, because a collective from a second
thread could interleave with the training step's, and by polling, because a blocking wait would hold the shared client.
"""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from phalanx.checkpoint.commit import RankSaveReport, abandon, assemble, begin, commit
from phalanx.checkpoint.directory import checkpoints_folder
from phalanx.checkpoint.metadata import CheckpointMetadata
from phalanx.checkpoint.retention import Retention
from phalanx.checkpoint.save import write_tensor_shards
from phalanx.checkpoint.staging import Defer, Staging, at_once
from phalanx.distributed.shards import TensorShard
from phalanx.errors import InputError, RunError
from phalanx.storage.claim import Claim, FolderLost
from phalanx.storage.fence import check_writable


@dataclass(frozen=True)
class SaveSucceeded:
    step: int
    path: Path
    bytes: int
    seconds: float


@dataclass(frozen=True)
class SaveFailed:
    step: int
    message: str
    made_room: bool = False
    """Whether an anchor was given up, so that another try may succeed."""


class AsyncCheckpointWriter:
    """Every rank makes one, and calls `save` at the same steps. Outcomes are given on rank 0 only, each once."""

    def __init__(
        self,
        run_dir: Path | str,
        rank: int,
        world_size: int,
        store: dist.Store,
        keep: int,
        timeout: float = 3600.0,
        fence: Path | None = None,
        margin: int = 0,
        claim: Claim | None = None,
    ) -> None:
        """A save fails if a rank has not written its part within `timeout` seconds, or if `fence` is gone.

        If rank 0's `claim` on `run_dir` is lost, saves go to its rescue folder.
        """
        self._claim = claim
        self._run_dir, self._rank, self._world_size = Path(run_dir), rank, world_size
        self._retention, self._timeout, self._fence = Retention(keep, margin), timeout, fence
        # Counted, so that a later Saver on the same store never meets this one's keys.
        self._store = dist.PrefixStore(f"checkpoint/{store.add(f'checkpoint/savers/{rank}', 1)}", store)
        self._saves = 0
        self._thread: threading.Thread | None = None
        self._outcomes: deque[SaveSucceeded | SaveFailed] = deque()
        self._pinned: dict[str, torch.Tensor] = {}
        self._staging = Staging([], at_once)

    def save(
        self, step: int, tensor_shards: Iterable[TensorShard], metadata: CheckpointMetadata, defer: Defer = at_once
    ) -> Staging:
        """Waits for the last save, starts to copy the primary shards and returns. Rank 0's `metadata` is kept."""
        self._join()
        started, primary = time.monotonic(), [tensor_shard for tensor_shard in tensor_shards if tensor_shard.primary]
        copies = self._lay_out(primary)
        self._staging = Staging(
            [(copies[tensor_shard.name].data, tensor_shard.data.detach()) for tensor_shard in primary], defer
        )
        self._saves += 1
        if self._rank == 0:
            arguments = (step, copies, metadata.model_copy(deep=True), started)
            self._thread = threading.Thread(target=self._lead, args=arguments, name="checkpoint", daemon=True)
        else:
            self._thread = threading.Thread(target=self._follow, args=(copies,), name="checkpoint", daemon=True)
        self._thread.start()
        return self._staging

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def poll(self) -> list[SaveSucceeded | SaveFailed]:
        return [self._outcomes.popleft() for _ in range(len(self._outcomes))]

    def wait(self) -> list[SaveSucceeded | SaveFailed]:
        """Returns once the last save is committed or has failed."""
        self._join()
        return self.poll()

    def _join(self) -> None:
        if self._thread:
            self._thread.join()

    def _lay_out(self, tensor_shards: list[TensorShard]) -> dict[str, TensorShard]:
        # Only the last save's memory is kept: experts that have moved away leave theirs for those that came.
        copies, pinned, self._pinned = {}, self._pinned, {}
        for tensor_shard in tensor_shards:
            data = tensor_shard.data.detach()
            if tensor_shard.name in copies:
                raise ValueError(f"rank {self._rank} has two primary pieces of {tensor_shard.name}")
            host = pinned.get(tensor_shard.name)
            if host is None or (host.shape, host.dtype) != (data.shape, data.dtype):
                host = torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=not data.is_cpu)
            if not data.is_cpu:
                self._pinned[tensor_shard.name] = host
            copies[tensor_shard.name] = replace(tensor_shard, data=host)
        return copies

    def _lead(self, step: int, copies: dict[str, TensorShard], metadata: CheckpointMetadata, started: float) -> None:
        folder, run_dir = None, self._run_dir
        try:
            try:
                run_dir = self._claim.destination() if self._claim else run_dir
                folder = begin(run_dir, self._fence, self._claim)
                self._retention.make_room(run_dir, step)
            finally:
                self._store.set(self._key("folder"), self._name_for_others(folder))
                self._write(folder, copies)
                reports = self._gather()
            manifest = assemble(folder, step, metadata, reports)
            path = commit(folder, manifest, self._fence, self._claim)
        except Exception as error:
            if folder:
                abandon(folder, self._claim)
            message = f"The checkpoint of step {step} was not saved: {_describe(error)}."
            # Another rank's error arrives as text.
            no_room = any(os.strerror(code) in message for code in (errno.ENOSPC, errno.EDQUOT))
            made_room = no_room and self._may_delete(run_dir) and self._retention.give_up_an_anchor(run_dir, step)
            self._outcomes.append(SaveFailed(step, message, made_room))
        else:
            size = sum(files.data_bytes for files in manifest.ranks.values())
            self._outcomes.append(SaveSucceeded(step, path, size, time.monotonic() - started))
            with suppress(InputError):
                if self._may_delete(run_dir):
                    self._retention.prune(run_dir, step)
        finally:
            copies.clear()
            with suppress(dist.DistError):
                self._store.set(self._key("ended"), "")

    def _name_for_others(self, folder: Path | None) -> str:
        """Relative to the run's checkpoints, which another node may reach by another path. A rescue's is absolute."""
        if folder is None:
            return ""
        return folder.name if folder.parent == checkpoints_folder(self._run_dir) else str(folder)

    def _may_delete(self, run_dir: Path) -> bool:
        with suppress(FolderLost):
            check_writable(run_dir, self._claim, fence=None)
            return True
        return False

    def _follow(self, copies: dict[str, TensorShard]) -> None:
        # Rank 0 reports a save that failed. If it or the store is gone, the job is ending with an error of its own.
        with suppress(dist.DistError):
            if self._until(lambda: self._store.check([self._key("folder")])):
                name = self._store.get(self._key("folder")).decode()
                self._write(checkpoints_folder(self._run_dir) / name if name else None, copies)
                self._until(lambda: self._store.check([self._key("ended")]))
        copies.clear()

    def _write(self, folder: Path | None, copies: dict[str, TensorShard]) -> None:
        try:
            self._staging.finish()
            report = write_tensor_shards(folder, self._rank, copies) if folder else RankSaveReport()
        except Exception as error:
            report = RankSaveReport(error=_describe(error))
        copies.clear()
        self._store.set(self._key(f"report/{self._rank}"), report.model_dump_json())
        self._store.add(self._key("reported"), 1)

    def _gather(self) -> list[RankSaveReport]:
        keys = [self._key(f"report/{rank}") for rank in range(self._world_size)]
        if not self._until(lambda: self._store.add(self._key("reported"), 0) == self._world_size):
            silent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise RunError(f"ranks {silent[:10]} had not written their files after {self._timeout:g} s")
        reports = [RankSaveReport.model_validate_json(self._store.get(key)) for key in keys]
        # Every rank has reported, so none still looks at these.
        for key in [*keys, self._key("folder"), self._key("reported"), f"{self._saves - 1}/ended"]:
            self._store.delete_key(key)
        return reports

    def _until(self, ready: Callable[[], bool]) -> bool:
        # The longest pause grows with the job, so that all ranks together ask the store under 5,000 times a second.
        pause, longest = 0.001, 0.05 + self._world_size / 5000
        deadline = time.monotonic() + self._timeout
        while not ready():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, longest)
        return True

    def _key(self, name: str) -> str:
        return f"{self._saves}/{name}"


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, OSError | RunError) else repr(error)
