"""Finds failing hardware in a node's sensors: fans, temperatures, clock throttling, power limits and ECC errors.

Each reading is held against its own past and against the like parts beside it. `phalanx.health.telemetry_summary`
compares whole nodes.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Literal

from phalanx.health.sensors import GPU, SensorSample

IN_A_ROW = 3
"""An anomaly counts once this many samples in a row show it."""
HISTORY_SAMPLES = 360
WARMED_UP = 60
"""Before this many samples, a rising temperature is only the load arriving."""
TURNING_RPM = 300
FAN_FALL, FAN_STOP, FAN_RISE, CLOCK_FALL, LIMIT_FALL = 0.6, 0.2, 1.2, 0.8, 0.95
"""These are shares of the usual reading."""
DRIFT, RISE, HOTTER, NEAR_CRITICAL = 4.0, 10.0, 20.0, 3.0
"""These are in degrees Celsius. GPUs at the back of a chassis may run 15 above those at the front."""
LIKE_LOAD = 0.15
IDLE_OR_CAPPED, THERMAL, BRAKED = 0x5, 0x60, 0x88
"""These are NVML's reasons for a low clock. The power cap, 0x4, is normal under full load."""


@dataclass(frozen=True)
class TelemetryAnomaly:
    """Something that is wrong with one part of a node, such as a GPU or a fan."""

    part: str
    kind: Literal["thermal", "power", "clock", "memory"]
    text: str
    severe: bool = False
    """Says whether the node should be replaced."""

    def bears_on(self, local_rank: int) -> bool:
        """Returns whether it could slow the rank: it is in that rank's GPU, or in a part that the whole node shares."""
        return not self.part.startswith(GPU) or self.part == f"{GPU}{local_rank}"


def known(sample: SensorSample, reading: str) -> dict[str, float]:
    """Picks one reading out of a sample, for each part that gives it."""
    return {part: value for part, each in sample.items() if (value := each.get(reading)) is not None}


class TelemetryHistory:
    """Keeps one node's recent samples, and holds each new one against them."""

    def __init__(self) -> None:
        self._past: dict[tuple[str, str], deque[float]] = defaultdict(lambda: deque(maxlen=HISTORY_SAMPLES))
        self._streaks: dict[tuple[str, str], int] = {}
        self._fewest_errors: dict[str, float] = {}

    def note(self, sample: SensorSample, busy: bool) -> list[TelemetryAnomaly]:
        """Adds a sample, and returns the present anomalies, severe ones first. On an idle node only memory counts."""
        seen = [*self._fans(sample), *self._heat(sample), *_throttling(sample)] if busy else []
        latest = {(each.part, each.kind): each for each in seen}
        self._streaks = {key: self._streaks.get(key, 0) + 1 for key in latest}
        if busy:
            self._remember(sample, faulty={each.part for each in seen})
        lasting = [each for key, each in latest.items() if self._streaks[key] >= IN_A_ROW]
        return sorted([*lasting, *self._memory(sample)], key=lambda each: not each.severe)

    def _remember(self, sample: SensorSample, faulty: set[str]) -> None:
        for reading in ("rpm", "celsius", "watts"):
            for part, value in known(sample, reading).items():
                if part not in faulty:  # Otherwise the fault would become the usual.
                    self._past[part, reading].append(value)

    def _usual(self, sample: SensorSample, reading: str, samples: int = IN_A_ROW) -> dict[str, tuple[float, float]]:
        """Gives each part's reading now, and its median over the past."""
        pasts = {part: (value, self._past[part, reading]) for part, value in known(sample, reading).items()}
        return {part: (value, median(past)) for part, (value, past) in pasts.items() if len(past) >= samples}

    def _fans(self, sample: SensorSample) -> Iterator[TelemetryAnomaly]:
        """Yields an anomaly for each fan that seems to be failing. A controller slows its fans together, and because
        something has cooled.
        """
        rises = [now - usual for now, usual in self._usual(sample, "celsius").values()]
        cooled, warmed = min(rises, default=0) < -DRIFT, max(rises, default=0) > DRIFT
        fans = {part: (now, usual) for part, (now, usual) in self._usual(sample, "rpm").items() if usual >= TURNING_RPM}
        shares = {part: now / usual for part, (now, usual) in fans.items()}
        for part, (now, usual) in fans.items():
            others = _median_of_others(shares, part)
            alone = shares[part] < (FAN_FALL * others if others is not None else FAN_STOP)
            # When one fails the controller speeds up the others, whose zones then cool.
            covered = (others or 0) > FAN_RISE
            if shares[part] < FAN_FALL and (alone or warmed) and (covered or not cooled):
                name = f"The fan of {part}" if part.startswith(GPU) else f"Fan {part}"
                yield TelemetryAnomaly(
                    part, "thermal", f"{name} has slowed from {usual:,.0f} to {now:,.0f} rpm under load."
                )

    def _heat(self, sample: SensorSample) -> Iterator[TelemetryAnomaly]:
        celsius, watts = known(sample, "celsius"), known(sample, "watts")
        for part, critical in known(sample, "critical_celsius").items():
            if part in celsius and celsius[part] >= critical - NEAR_CRITICAL:
                yield TelemetryAnomaly(
                    part, "thermal", f"{part} is at {celsius[part]:.0f} C, and its limit is {critical:.0f}."
                )
        gpus = {part: celsius[part] for part in watts if part in celsius}
        trends, loads = self._usual(sample, "celsius", WARMED_UP), self._usual(sample, "watts", WARMED_UP)
        for part, now in gpus.items():
            alike = [gpus[each] for each in gpus if each != part and like_load(watts[part], watts[each])]
            if len(alike) > 1 and now > median(alike) + HOTTER:
                yield TelemetryAnomaly(
                    part, "thermal", f"{part} is at {now:.0f} C, and its neighbours at {median(alike):.0f}."
                )
            elif part in trends and part in loads and like_load(*loads[part]):
                _, usual = trends[part]
                if now > usual + RISE:
                    text = f"{part} has warmed from {usual:.0f} to {now:.0f} C at the same power."
                    yield TelemetryAnomaly(part, "thermal", text)

    def _memory(self, sample: SensorSample) -> Iterator[TelemetryAnomaly]:
        for part, errors in known(sample, "double_bit_errors").items():
            self._fewest_errors[part] = min(errors, self._fewest_errors.get(part, errors))  # A reset clears the count.
            if errors > self._fewest_errors[part]:
                yield TelemetryAnomaly(part, "memory", f"{part} has had a double-bit ECC error.", severe=True)
        for part, readings in sample.items():
            if readings.get("remap_failed"):
                yield TelemetryAnomaly(
                    part, "memory", f"{part} has failed to remap a bad row of its memory.", severe=True
                )
            elif readings.get("remap_pending"):
                yield TelemetryAnomaly(
                    part, "memory", f"{part} has a bad row of memory, and needs a reset to remap it."
                )


def like_load(watts: float, other: float) -> bool:
    return abs(watts - other) <= LIKE_LOAD * other


def _throttling(sample: SensorSample) -> Iterator[TelemetryAnomaly]:
    masks = {part: int(mask) for part, mask in known(sample, "throttle").items()}
    clocks, limits = known(sample, "clock_mhz"), known(sample, "limit_watts")
    for part, mask in masks.items():
        usual = _median_of_others(clocks, part)
        if mask & THERMAL:
            yield TelemetryAnomaly(part, "thermal", f"{part} is throttled by heat (reasons {mask:#x}).")
        elif mask & BRAKED:
            yield TelemetryAnomaly(part, "power", f"{part} is slowed by its hardware's brake (reasons {mask:#x}).")
        elif usual and not mask & IDLE_OR_CAPPED and clocks.get(part, usual) < CLOCK_FALL * usual:
            yield TelemetryAnomaly(
                part, "clock", f"{part} runs at {clocks[part]:,.0f} MHz, and its neighbours at {usual:,.0f}."
            )
    for part, limit in limits.items():
        usual = _median_of_others(limits, part)
        if usual and limit < LIMIT_FALL * usual:
            yield TelemetryAnomaly(
                part, "power", f"{part} is limited to {limit:.0f} W, and its neighbours to {usual:.0f}."
            )


def _median_of_others(values: dict[str, float], part: str) -> float | None:
    others = [value for each, value in values.items() if each != part]
    return median(others) if others else None
