"""Implements pacing for snapshot traffic, which shares a link of unknown speed with heartbeats, the store and often the
disk.

Data goes in bursts, and the receiver acknowledges each before the next is sent. So however large the buffers of the
sockets and switches are, they hold one burst of a connection at most, and a heartbeat waits behind no more than that.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

BURST_SECONDS = 0.01
SMALLEST_BURST_BYTES = 1 << 13
LARGEST_BURST_BYTES = 1 << 22
LARGEST_GROWTH = 4
LONGEST_PAUSE_SECONDS = 2.0
"""This is the longest pause after a burst. A burst that took very long met an outage, and says nothing of the link's
use."""


class BurstSize:
    """Measures how many bytes one connection delivers in `BURST_SECONDS`."""

    def __init__(self) -> None:
        self.bytes = SMALLEST_BURST_BYTES
        self._latency = math.inf

    def learn(self, sent: int, acknowledged_seconds: float, arrival_seconds: float) -> None:
        """Adjusts the size of a burst to the last one's timings. The sender timed a burst up to its acknowledgement,
        and the receiver from its first byte to its last.

        The sender's time can only be too long, so it is safe to grow by. Shrinking by it would let a queue that others
        keep full bring the transfer to a halt, so that goes by the receiver's.
        """
        self._latency = min(self._latency, acknowledged_seconds - arrival_seconds)
        if arrival_seconds > BURST_SECONDS:
            wanted = sent * BURST_SECONDS / arrival_seconds
        else:
            seconds = max(acknowledged_seconds - self._latency, BURST_SECONDS / LARGEST_GROWTH)
            wanted = max(self.bytes, sent * BURST_SECONDS / seconds)
        self.bytes = min(max(int(wanted), SMALLEST_BURST_BYTES), LARGEST_BURST_BYTES)


class DutyCycle:
    """Lets all the connections that share it have bursts under way for only `share` of the time.

    They can then take no more than that share of the link, whatever its speed. They send at the same time and pause at
    the same time, because one connection alone cannot fill a fast link.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._changed = threading.Condition()
        self._under_way = 0
        self._busy_since = self._paused_until = 0.0

    @contextmanager
    def burst(self) -> Iterator[None]:
        with self._changed:
            while True:
                now = time.monotonic()
                if self._under_way and now - self._busy_since > BURST_SECONDS:
                    self._changed.wait()
                elif now < self._paused_until:
                    self._changed.wait(self._paused_until - now)
                else:
                    break
            if not self._under_way:
                self._busy_since = now
            self._under_way += 1
        try:
            yield
        finally:
            with self._changed:
                self._under_way -= 1
                if not self._under_way:
                    now = time.monotonic()
                    pause = (now - self._busy_since) * (1 / self._share - 1)
                    self._paused_until = now + min(pause, LONGEST_PAUSE_SECONDS)
                    self._changed.notify_all()
