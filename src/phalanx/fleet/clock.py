"""Time in which this process was awake."""

import threading
import time

LONGEST_BLINK = 1.0


class AwakeClock:
    """Skips any long gap between readings, so that a job that was suspended as a whole accuses nobody on waking."""

    def __init__(self) -> None:
        self._now, self._read_at = 0.0, time.monotonic()
        self._lock = threading.Lock()

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._now += min(now - self._read_at, LONGEST_BLINK)
            self._read_at = now
            return self._now
