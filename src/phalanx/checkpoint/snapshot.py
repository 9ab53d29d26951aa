"""Taking snapshots: a copy of all that this rank holds, in memory that its agent owns."""

import json
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint.plumbing import DTYPE_NAMES
from phalanx.checkpoint.staging import Defer, Staging, StagingCost, at_once
from phalanx.comm.witness import sum_of_bits
from phalanx.fleet.protocol import Held, Snapshot
from phalanx.fleet.seat import Care
from phalanx.fleet.slot import Label, Slot, expendable
from phalanx.model.piece import Piece

TIME_SHARE = 0.018
"""Snapshots come as often as they can while taking no more of the run's time than this."""
TEXT_ROOM = 1 << 20
ALIGNMENT = 64


@dataclass(frozen=True)
class _Unsealed:
    slot: Slot
    held: Held
    text_bytes: int
    keep: tuple[int, int] | None
    staging: Staging
    source_sums: list[Tensor]
    """On the host, once the staging has ended. Empty if the snapshot is not to be compared."""
    compared: threading.Event


class Snapshots:
    """All ranks take one at the same step, and only when `free` holds on all of them.

    So the last one is whole, here and on the partner nodes, before any rank overwrites the one before it.
    """

    def __init__(self, pieces: Sequence[Piece], care: Care, rank: int, ranks: int, report: Callable[..., None]) -> None:
        self._care, self._rank, self._ranks, self._report = care, rank, ranks, report
        self._sources = [piece.data for piece in pieces]
        self._on_cpu = all(source.is_cpu for source in self._sources)
        self._starts, self.bytes = [], 0
        for piece in pieces:
            self._starts.append(self.bytes)
            self.bytes += math.ceil(piece.data.nbytes / ALIGNMENT) * ALIGNMENT
        self.rename(pieces)
        self._slots = [Slot(fd) for fd in care.slot_fds]
        self._targets: dict[Slot, list[Tensor]] = {}
        self._keep: tuple[int, int] | None = None
        self._newest: Slot | None = None
        self._sealing: threading.Thread | None = None
        self._costs: deque[float] = deque(maxlen=9)
        self._unreported: deque[float] = deque()
        self._staging_cost = StagingCost()
        self._taken_at = 0.0

    def rename(self, pieces: Sequence[Piece]) -> None:
        """The same memory as ever, in which other experts may now lie."""
        self._boxes = json.dumps(
            [
                [each.name, DTYPE_NAMES[each.data.dtype], each.offset, each.data.shape, start, each.shape, each.primary]
                for each, start in zip(pieces, self._starts, strict=True)
            ]
        )

    def protect(self, restored: Snapshot) -> None:
        """Until the first new one is whole."""
        self._keep = restored.generation, restored.step

    def free(self) -> bool:
        if self._newest is None or self._sealing is None:
            return True
        return not self._sealing.is_alive() and (not self._care.fence or self._newest.copied)

    def ready(self) -> bool:
        """Free, and within its share of the time."""
        earned = TIME_SHARE * (time.monotonic() - self._taken_at)
        return self.free() and (not self._costs or statistics.median(self._costs) <= earned)

    def end_step(self) -> float:
        """Is called as each step's update is queued. Returns the seconds that snapshots have cost since the last."""
        if (cost := self._staging_cost.end_step(time.monotonic())) is not None:
            self._count(cost)
        return sum(self._unreported.popleft() for _ in range(len(self._unreported)))

    def take(self, step: int, meta: dict[str, Any], compare: bool = False, defer: Defer = at_once) -> None:
        """Starts the copy. A thread publishes the snapshot once that has ended.

        The checksum only shows that a snapshot is what was written. `compare` shows that this was the state.
        """
        slot = expendable(self._slots, self._keep)
        slot.unseal()
        first_use = slot not in self._targets  # It pays for its pages, which says nothing of the later ones.
        if first_use:
            self._targets[slot] = self._lay_out(slot)
        sums = [sum_of_bits(source) for source in self._sources] if compare else []
        sums_on_host = [torch.empty((), dtype=each.dtype, pin_memory=not each.is_cpu) for each in sums]
        # A CPU's own clock leaves out the time that the machine gave to others.
        clock = time.thread_time if self._on_cpu else time.monotonic
        self._taken_at, began = time.monotonic(), clock()
        staging = Staging(list(zip(self._targets[slot] + sums_on_host, self._sources + sums, strict=True)), defer)
        text = f"[{json.dumps(meta)},{self._boxes}]".encode()
        slot.body(self.bytes + len(text))[self.bytes :] = text
        seconds = clock() - began
        if staging.overlaps:
            self._staging_cost.follow(staging, seconds)
        held = Held(self._care.start.generation, step, self._ranks, self._rank)
        unsealed = _Unsealed(slot, held, len(text), self._keep, staging, sums_on_host, threading.Event())
        arguments = unsealed, seconds if self._on_cpu and not first_use else None
        self._newest, self._keep = slot, (held.generation, step)
        self._sealing = threading.Thread(target=self._seal, args=arguments, name="snapshot", daemon=True)
        self._sealing.start()
        if compare:  # A tensor that differs can be copied again only while the state has not changed.
            defer(unsealed.compared.wait)

    def _seal(self, unsealed: _Unsealed, cpu_seconds: float | None) -> None:
        slot, held, text_bytes = unsealed.slot, unsealed.held, unsealed.text_bytes
        try:
            unsealed.staging.finish()
            if unsealed.source_sums:
                self._mend(self._targets[slot], unsealed.source_sums, held.step)
        finally:
            unsealed.compared.set()
        began = time.thread_time()
        slot.seal(Label(held, self.bytes, text_bytes, slot.checksum(self.bytes + text_bytes)))
        if self._care.fence:
            self._report("snapshot", held=asdict(held), keep=unsealed.keep)
        if cpu_seconds is not None:  # This thread takes its time from the cores that train.
            self._count(cpu_seconds + time.thread_time() - began)

    def _mend(self, targets: list[Tensor], source_sums: list[Tensor], step: int) -> None:
        for target, source, source_sum in zip(targets, self._sources, source_sums, strict=True):
            if int(sum_of_bits(target)) != int(source_sum):
                target.copy_(source)
                evidence = f"Rank {self._rank}: a tensor in its snapshot differed from the one that it was copied from."
                blame = {"cause": "corruption", "kind": "transient", "step": step, "rank": self._rank}
                self._report("incident", **blame, evidence=evidence, action="copied it again")

    def _count(self, cost: float) -> None:
        self._costs.append(cost)
        self._unreported.append(cost)

    def _lay_out(self, slot: Slot) -> list[Tensor]:
        memory = torch.frombuffer(slot.body(self.bytes + 2 * len(self._boxes) + TEXT_ROOM), dtype=torch.uint8)
        if any(source.is_cuda for source in self._sources):
            _pin(memory)
        return [
            memory[start : start + source.nbytes].view(source.dtype).view(source.shape)
            for source, start in zip(self._sources, self._starts, strict=True)
        ]


def _pin(memory: Tensor) -> None:
    """Pinned, a copy runs at the bus's speed. Where the driver refuses, it is only slower."""

    # CUDA keeps a thread's last error for the next kernel launch to find, so another thread asks.
    def register() -> None:
        torch.cuda.set_device(device)
        torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)

    device = torch.cuda.current_device()
    (thread := threading.Thread(target=register)).start()
    thread.join()
