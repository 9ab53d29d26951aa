"""Taking snapshots: a copy of all that this rank holds, in memory that its agent owns."""

import json
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from phalanx.checkpoint.plumbing import DTYPE_NAMES
from phalanx.comm import torch_private
from phalanx.comm.witness import sum_of_bits
from phalanx.fleet.protocol import Held, Snapshot
from phalanx.fleet.seat import Care
from phalanx.fleet.slot import Label, Slot, expendable
from phalanx.model.piece import Piece

TIME_SHARE = 0.018
"""Snapshots come as often as they can while taking no more of the run's time than this."""
TEXT_ROOM = 1 << 20
ALIGNMENT = 64


class Snapshots:
    """All ranks take one at the same step, and only when `free` holds on all of them.

    So the last one is whole, here and on the partner nodes, before any rank overwrites the one before it.
    """

    def __init__(self, pieces: Sequence[Piece], care: Care, rank: int, ranks: int, report: Callable[..., None]) -> None:
        self._care, self._rank, self._ranks, self._report = care, rank, ranks, report
        self._sources = [piece.data for piece in pieces]
        self._devices = {source.device for source in self._sources if not source.is_cpu}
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
        self._taken_at = 0.0

    def rename(self, pieces: Sequence[Piece]) -> None:
        """The same memory as ever, in which other experts may now lie."""
        self._boxes = json.dumps(
            [
                [piece.name, DTYPE_NAMES[piece.data.dtype], piece.offset, piece.data.shape, start]
                for piece, start in zip(pieces, self._starts, strict=True)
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

    def seconds_spent(self) -> float:
        """Since this was last asked."""
        return sum(self._unreported.popleft() for _ in range(len(self._unreported)))

    def take(self, step: int, meta: dict[str, Any], compare: bool = False) -> None:
        """The checksum only shows that a snapshot is what was written. `compare` shows that this was the state."""
        slot = expendable(self._slots, self._keep)
        slot.unseal()
        first_use = slot not in self._targets  # It pays for its pages, which says nothing of the later ones.
        if first_use:
            self._targets[slot] = self._lay_out(slot)
        for device in self._devices:  # Waiting for the step itself is no cost of the snapshot.
            torch.accelerator.synchronize(device)
        # A CPU's own clock leaves out the time that the machine gave to others.
        clock = time.monotonic if self._devices else time.thread_time
        self._taken_at, began = time.monotonic(), clock()
        torch_private.foreach_copy_(self._targets[slot], self._sources, non_blocking=True)
        text = f"[{json.dumps(meta)},{self._boxes}]".encode()
        slot.body(self.bytes + len(text))[self.bytes :] = text
        for device in self._devices:
            torch.accelerator.synchronize(device)
        cost = None if first_use else clock() - began
        if compare:
            self._mend(self._targets[slot], step)
        held = Held(self._care.start.generation, step, self._ranks, self._rank)
        arguments = slot, held, len(text), self._keep, cost
        self._newest, self._keep = slot, (held.generation, step)
        self._sealing = threading.Thread(target=self._seal, args=arguments, name="snapshot", daemon=True)
        self._sealing.start()

    def _mend(self, targets: list[Tensor], step: int) -> None:
        for target, source in zip(targets, self._sources, strict=True):
            if int(sum_of_bits(target)) != int(sum_of_bits(source)):
                target.copy_(source)
                evidence = f"Rank {self._rank}: a tensor in its snapshot differed from the one that it was copied from."
                blame = {"cause": "corruption", "kind": "transient", "step": step, "rank": self._rank}
                self._report("incident", **blame, evidence=evidence, action="copied it again")

    def _seal(self, slot: Slot, held: Held, text_bytes: int, keep: tuple[int, int] | None, cost: float | None) -> None:
        slot.seal(Label(held, self.bytes, text_bytes, slot.checksum(self.bytes + text_bytes)))
        if self._care.fence:
            self._report("snapshot", held=asdict(held), keep=keep)
        if cost is not None:
            self._costs.append(cost + time.thread_time() * (not self._devices))
            self._unreported.append(self._costs[-1])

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
