"""Estimates a run's power from its event log: by measured watts where there are any, and else by rated ones."""

from collections import Counter, deque
from contextlib import suppress
from dataclasses import asdict
from statistics import median
from typing import Any

from phalanx.events.log import Record
from phalanx.plan.cluster.power import IDLE_SHARE, PowerDraw, describe_power, device_draw, site_power
from phalanx.plan.cluster.this_machine import guess_hardware
from phalanx.spec.config.run import PowerSettings
from phalanx.tools.report.fields import mapping, number

_BASES = {
    "measured": "Busy watts are the devices' own readings; idle watts and the shape of a step are modelled.",
    "rated": "Estimated from rated watts, since the log has no readings.",
    "unknown": "Unknown: the log has no readings, and its devices no rated watts.",
}


class PowerMeter:
    """Estimates power from a log's records, taken in order. The figures are for the last ranks that took a step."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._starting: Record = {}
        self._start: Record = {}
        self._pace: Record = {}
        self._seconds: deque[float] = deque(maxlen=101)
        self._readings: list[tuple[float, float]] = []
        self._busy: list[float] = []
        """Holds a device's watts, from those readings that came between two steps."""
        self._unconfirmed: list[float] = []
        self._counts: Counter[str] = Counter()

    def add(self, record: Record) -> None:
        match event := record["event"]:
            case "step":
                if self._start is not self._starting:
                    self._start, self._pace, self._unconfirmed = self._starting, {}, []
                    self._seconds.clear()
                self._seconds.append(number(record, "seconds"))
                if self._unconfirmed:
                    self._busy += self._unconfirmed
                    self._unconfirmed = []
            case "start" | "checkpoint":
                self._counts[event] += 1
                if event == "start":
                    self._starting = record
            case "pace":
                self._pace = record
            case "telemetry" if total := number(record, "watts"):
                self._readings.append((number(record, "time"), total))
                self._unconfirmed.append(number(mapping(record, "device_watts"), "mean") or total / self._devices())

    def power(self) -> dict[str, Any]:
        """Returns the report's section on power.

        `basis` is measured, rated or unknown, and `words` holds labelled sentences. Unknown has no figures.
        """
        settings = PowerSettings()
        with suppress(ValueError):
            settings = PowerSettings.model_validate(mapping(mapping(self._start, "settings"), "power"))
        name = self._start.get("device_name")
        draw = device_draw(settings, guess_hardware("gpu", 1, name, 1) if isinstance(name, str) else None)
        basis = "rated" if draw else "unknown"
        if self._busy:
            basis = "measured"
            # A reading is of one moment, which may be a wait. The upper ones are of work.
            busy = sorted(self._busy)[len(self._busy) * 9 // 10]
            draw = PowerDraw(busy, min(busy, draw.idle if draw else IDLE_SHARE * busy))
        found = {"basis": basis, "readings": self._readings, "words": {"basis": _BASES[basis]}}
        if draw is None:
            return found
        seconds = median(self._seconds or [0.0]) or 1.0
        power = site_power(draw.times(self._devices()), seconds, self._parts(), settings.max_ramp)
        counts = {"starts": self._counts["start"], "saves": self._counts["checkpoint"]}
        return found | asdict(power) | counts | {"words": describe_power(power) | {"basis": _BASES[basis]}}

    def _devices(self) -> int:
        workers = (self._start or self._starting).get("workers")
        return max(len(workers), 1) if isinstance(workers, list) else 1

    def _parts(self) -> dict[str, float]:
        """Returns where a step's time goes: as the ranks timed it, or else as planned."""
        timed = {
            part: sum(share for share in lanes if isinstance(share, int) and 0 <= share <= 100)
            for part, lanes in mapping(self._pace, "split").items()
            if isinstance(lanes, list)
        }
        planned = mapping(mapping(self._start, "plan"), "time_seconds")
        return {**timed} or {part: number(planned, part) for part in planned}
