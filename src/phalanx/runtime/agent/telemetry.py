"""Reads the node's telemetry in a process of its own, since a call to a faulty GPU can hang."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from phalanx.health import sensors
from phalanx.health.telemetry import TelemetryHistory
from phalanx.health.telemetry_summary import TelemetrySummary, summarise

STALE_SECONDS = 120.0


class TelemetryReader:
    """The agent's end of the pipe from the process that reads the sensors."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self.sample: sensors.SensorSample = {}
        self._history, self._unread = TelemetryHistory(), b""
        self._telemetry: TelemetrySummary | None = None
        self._read_at = 0.0
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", sensors.__name__, *uuids],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,
        )
        assert self._process.stdout is not None
        self._lines = self._process.stdout
        os.set_blocking(self._lines.fileno(), False)

    def read(self, busy: bool, now: float) -> TelemetrySummary | None:
        """Returns the latest summary without waiting, or None if the sensors have gone silent."""
        *lines, self._unread = (self._unread + (self._lines.read() or b"")).split(b"\n")
        for line in lines:
            if line.startswith(b"{"):  # A driver may print too.
                self.sample = sample = json.loads(line)
                self._telemetry, self._read_at = summarise(sample, self._history.note(sample, busy)), now
        return self._telemetry if now - self._read_at < STALE_SECONDS else None

    def close(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=1)
