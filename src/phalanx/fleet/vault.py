"""A node's snapshots: two slots for each of its ranks, and two for each rank of the node that copies to it."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from phalanx.fleet.pacing import DutyCycle
from phalanx.fleet.protocol import Address, Held
from phalanx.fleet.slot import Label, Slot, anonymous_memory, expendable
from phalanx.fleet.wire import Channel, Port

RETRY_SECONDS = 0.5
COMPLAIN_SECONDS = 30.0
LINK_SHARE = 1 / 3
"""The most of its link that a node's copies take together. A recovery's reads may take all, since the run waits."""


@dataclass(frozen=True)
class Copy:
    label: Label
    keep: tuple[int, int] | None


@dataclass(frozen=True)
class Offer:
    label: Label | None
    """None if the part is missing or damaged."""


class Vault:
    def __init__(self, ranks: int) -> None:
        self.own = [_pair() for _ in range(ranks)]
        self.partner: Address | None = None
        self.trouble: str | None = None
        """Why a copy has been failing for long. No new snapshot is taken meanwhile."""
        self._copies: list[list[Slot]] = []
        self._secret = b""
        self._floor = 0
        self._duty_cycle = DutyCycle(LINK_SHARE)
        self._lock = threading.Lock()
        self._filling: dict[int, Channel] = {}
        self._filling_locks = [threading.Lock() for _ in range(ranks)]

    def serve(self, port: Port, secret: bytes) -> None:
        self._copies, self._secret = [_pair() for _ in self.own], secret
        port.services |= {"copy": self._accept_copy, "read": self._answer_reads}

    def held(self) -> list[Held]:
        return [label.held for slot in self._slots() if (label := slot.label())]

    def raise_floor(self, floor: int) -> None:
        """From now on nothing from a generation up to `floor` changes a slot, so that `held` stays true."""
        with self._lock:
            self._floor, self.trouble = floor, None
            self._duty_cycle = DutyCycle(LINK_SHARE)  # A burst to a lost node would hold up the old one.
            for channel in self._filling.values():
                channel.hang_up()

    def replicate(self, held: Held, keep: tuple[int, int] | None) -> None:
        """Copies a rank's new snapshot to the partner in the background. The rank takes no other until that is done."""
        pair = self.own[held.rank % len(self.own)]
        for slot in pair:
            if (label := slot.label()) and label.held == held:
                threading.Thread(target=self._send_copy, args=(slot, Copy(label, keep)), daemon=True).start()

    def _send_copy(self, slot: Slot, copy: Copy) -> None:
        began, duty_cycle = time.monotonic(), self._duty_cycle
        while copy.label.held.generation > self._floor:
            try:
                if partner := self.partner:
                    with Channel.to(partner, self._secret) as channel:
                        channel.send("copy")
                        channel.send(copy)
                        channel.send_bulk(slot.body(copy.label.size), duty_cycle)
                        channel.receive(bool)
            except OSError as error:
                if time.monotonic() - began > COMPLAIN_SECONDS:
                    self.trouble = self.trouble or f"Snapshots cannot be copied to the node at {partner}: {error}"
                time.sleep(RETRY_SECONDS)
                continue
            with self._lock:
                if copy.label.held.generation > self._floor:
                    slot.mark_copied()
            self.trouble = None
            return

    def _accept_copy(self, channel: Channel) -> None:
        copy = channel.receive(Copy)
        local_rank, generation = copy.label.held.rank % len(self.own), copy.label.held.generation
        with self._filling_locks[local_rank]:
            with self._lock:
                if generation <= self._floor:
                    return
                slot = expendable(self._copies[local_rank], copy.keep)
                slot.unseal()
                self._filling[local_rank] = channel
            try:
                channel.receive_bulk(slot.body(copy.label.size))
            finally:
                with self._lock:
                    del self._filling[local_rank]
            slot.seal(copy.label)
        channel.send(True)

    def _answer_reads(self, channel: Channel) -> None:
        wanted = channel.receive(Held)
        for slot in self._slots():
            if label := slot.intact(wanted):
                channel.send(Offer(label))
                with suppress(OSError):
                    while True:
                        start, stop = channel.receive(list[int])
                        channel.send_bulk(slot.body(label.size)[start:stop])
                return
        channel.send(Offer(None))

    def _slots(self) -> list[Slot]:
        return [slot for pair in self.own + self._copies for slot in pair]


def _pair() -> list[Slot]:
    return [Slot(anonymous_memory("snapshot")) for _ in range(2)]
