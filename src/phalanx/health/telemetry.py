"""What a node's sensors say: each reading against its own past and against the like parts beside it.

A node's sensors in a few numbers, which are compared between nodes and added up for the event log.
"""

import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median, median_low
from typing import Any, Literal, NamedTuple

from phalanx.health.scans import FEWEST_PEERS
from phalanx.health.sensors import GPU, Sample

IN_A_ROW = 3
REMEMBERED = 360
WARMED_UP = 60
"""Counts of samples. Before the last, a rising temperature is only the load arriving."""
TURNING_RPM = 300
FAN_FALL, FAN_STOP, FAN_RISE, CLOCK_FALL, LIMIT_FALL = 0.6, 0.2, 1.2, 0.8, 0.95
"""Shares of the usual reading."""
DRIFT, RISE, HOTTER, NEAR_CRITICAL = 4.0, 10.0, 20.0, 3.0
"""Degrees. GPUs at the back of a chassis may run 15 above those at the front."""
LIKE_LOAD = 0.15
IDLE_OR_CAPPED, THERMAL, BRAKED = 0x5, 0x60, 0x88
"""NVML's reasons for a low clock. The power cap, 0x4, is normal under full load."""


@dataclass(frozen=True)
class TelemetryAnomaly:
    part: str
    kind: Literal["thermal", "power", "clock", "memory"]
    text: str
    severe: bool = False
    """The node should be replaced."""

    def bears_on(self, local_rank: int) -> bool:
        return not self.part.startswith(GPU) or self.part == f"{GPU}{local_rank}"


def known(sample: Sample, reading: str) -> dict[str, float]:
    return {part: value for part, each in sample.items() if (value := each.get(reading)) is not None}


class TelemetryHistory:
    """One node's samples over time."""

    def __init__(self) -> None:
        self._past: dict[tuple[str, str], deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED))
        self._runs: dict[tuple[str, str], int] = {}
        self._fewest_errors: dict[str, float] = {}

    def note(self, sample: Sample, busy: bool) -> list[TelemetryAnomaly]:
        """The anomalies that stand now, the gravest first. An idle node's fans and clocks may do as they like."""
        seen = [*self._fans(sample), *self._heat(sample), *_throttling(sample)] if busy else []
        latest = {(each.part, each.kind): each for each in seen}
        self._runs = {key: self._runs.get(key, 0) + 1 for key in latest}
        ailing = {each.part for each in seen}
        for reading in ("rpm", "celsius", "watts") if busy else ():
            for part, value in known(sample, reading).items():
                if part not in ailing:  # Otherwise the fault would become the usual.
                    self._past[part, reading].append(value)
        lasting = [each for key, each in latest.items() if self._runs[key] >= IN_A_ROW]
        return sorted([*lasting, *self._memory(sample)], key=lambda each: not each.severe)

    def _usual(self, sample: Sample, reading: str, samples: int = IN_A_ROW) -> dict[str, tuple[float, float]]:
        """Each part's reading now, and its median."""
        pasts = {part: (value, self._past[part, reading]) for part, value in known(sample, reading).items()}
        return {part: (value, median(past)) for part, (value, past) in pasts.items() if len(past) >= samples}

    def _fans(self, sample: Sample) -> Iterator[TelemetryAnomaly]:
        """A controller slows its fans together, and because something has cooled."""
        rises = [now - usual for now, usual in self._usual(sample, "celsius").values()]
        cooled, warmed = min(rises, default=0) < -DRIFT, max(rises, default=0) > DRIFT
        fans = {part: both for part, both in self._usual(sample, "rpm").items() if both[1] >= TURNING_RPM}
        shares = {part: now / usual for part, (now, usual) in fans.items()}
        for part, (now, usual) in fans.items():
            others = _of_the_others(shares, part)
            alone = shares[part] < (FAN_FALL * others if others is not None else FAN_STOP)
            # When one fails the controller speeds up the others, whose zones then cool.
            covered = (others or 0) > FAN_RISE
            if shares[part] < FAN_FALL and (alone or warmed) and (covered or not cooled):
                name = f"The fan of {part}" if part.startswith(GPU) else f"Fan {part}"
                yield TelemetryAnomaly(
                    part, "thermal", f"{name} has slowed from {usual:,.0f} to {now:,.0f} rpm under load."
                )

    def _heat(self, sample: Sample) -> Iterator[TelemetryAnomaly]:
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
            elif part in trends and part in loads and like_load(*loads[part]) and now > trends[part][1] + RISE:
                text = f"{part} has warmed from {trends[part][1]:.0f} to {now:.0f} C at the same power."
                yield TelemetryAnomaly(part, "thermal", text)

    def _memory(self, sample: Sample) -> Iterator[TelemetryAnomaly]:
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


def _throttling(sample: Sample) -> Iterator[TelemetryAnomaly]:
    masks = {part: int(mask) for part, mask in known(sample, "throttle").items()}
    clocks, limits = known(sample, "clock_mhz"), known(sample, "limit_watts")
    for part, mask in masks.items():
        usual = _of_the_others(clocks, part)
        if mask & THERMAL:
            yield TelemetryAnomaly(part, "thermal", f"{part} is throttled by heat (reasons {mask:#x}).")
        elif mask & BRAKED:
            yield TelemetryAnomaly(part, "power", f"{part} is slowed by its hardware's brake (reasons {mask:#x}).")
        elif usual and not mask & IDLE_OR_CAPPED and clocks.get(part, usual) < CLOCK_FALL * usual:
            yield TelemetryAnomaly(
                part, "clock", f"{part} runs at {clocks[part]:,.0f} MHz, and its neighbours at {usual:,.0f}."
            )
    for part, limit in limits.items():
        if (usual := _of_the_others(limits, part)) and limit < LIMIT_FALL * usual:
            yield TelemetryAnomaly(
                part, "power", f"{part} is limited to {limit:.0f} W, and its neighbours to {usual:.0f}."
            )


def _of_the_others(values: dict[str, float], part: str) -> float | None:
    others = [value for each, value in values.items() if each != part]
    return median(others) if others else None


MOST_SYMPTOMS = 4


class SensorRange(NamedTuple):
    number: int
    total: float
    least: float
    most: float


@dataclass(frozen=True)
class TelemetrySummary:
    make: int
    """Equal on nodes that have the same sensors."""
    watts: SensorRange | None
    celsius: SensorRange | None
    """These two are the GPUs'."""
    chassis_celsius: SensorRange | None
    rpm: SensorRange | None
    """Of the fans that turn."""
    limit_watts: float | None
    anomalies: list[TelemetryAnomaly]


def summarise(sample: Sample, anomalies: list[TelemetryAnomaly]) -> TelemetrySummary:
    celsius = known(sample, "celsius")
    return TelemetrySummary(
        make=zlib.crc32(" ".join(sorted(sample)).encode()),
        watts=_spread(known(sample, "watts").values()),
        celsius=_spread(value for part, value in celsius.items() if part.startswith(GPU)),
        chassis_celsius=_spread(value for part, value in celsius.items() if not part.startswith(GPU)),
        rpm=_spread(value for value in known(sample, "rpm").values() if value >= TURNING_RPM),
        limit_watts=min(known(sample, "limit_watts").values(), default=None),
        anomalies=anomalies[:MOST_SYMPTOMS],
    )


def against_peers(nodes: Mapping[str, TelemetrySummary]) -> Iterator[tuple[str, TelemetryAnomaly]]:
    """For nodes that train together. It finds what was wrong from the start, or came too slowly to show as a trend."""
    makes: dict[int, dict[str, TelemetrySummary]] = defaultdict(dict)
    for name, telemetry in nodes.items():
        makes[telemetry.make][name] = telemetry
    for peers in (each for each in makes.values() if len(each) >= FEWEST_PEERS):
        fans = {name: each.rpm.number if each.rpm else 0 for name, each in peers.items()}
        limits = {name: each.limit_watts for name, each in peers.items() if each.limit_watts}
        heat = {
            name: (each.celsius.most, each.watts.total) for name, each in peers.items() if each.celsius and each.watts
        }
        usual_fans, usual_limit = median_low(fans.values()), median(limits.values() or [0])
        usual_heat, usual_watts = (median([both[index] for both in heat.values()] or [0]) for index in (0, 1))
        for name in peers:
            if fans[name] < usual_fans:
                yield (
                    name,
                    TelemetryAnomaly(
                        "fans", "thermal", f"{fans[name]} of its fans turn, and {usual_fans} on its peers."
                    ),
                )
            if name in limits and limits[name] < LIMIT_FALL * usual_limit:
                text = f"A GPU is limited to {limits[name]:.0f} W, and its peers' to {usual_limit:.0f}."
                yield name, TelemetryAnomaly("limit", "power", text)
            if name in heat and heat[name][0] > usual_heat + HOTTER and like_load(heat[name][1], usual_watts):
                text = f"Its hottest GPU is at {heat[name][0]:.0f} C, and its peers' at {usual_heat:.0f}."
                yield name, TelemetryAnomaly("heat", "thermal", text)


def totals(nodes: Mapping[str, TelemetrySummary]) -> dict[str, Any]:
    """The fields of a `telemetry` event, whose size does not depend on the job's. Empty if nothing is known."""
    fields: dict[str, Any] = {}
    names = {
        "watts": "device_watts",
        "celsius": "device_celsius",
        "chassis_celsius": "chassis_celsius",
        "rpm": "fan_rpm",
    }
    for reading, field in names.items():
        if spreads := [spread for each in nodes.values() if (spread := getattr(each, reading))]:
            numbers, sums, least, most = zip(*spreads, strict=True)
            mean = round(sum(sums) / sum(numbers), 1)
            fields[field] = {"count": sum(numbers), "mean": mean, "min": min(least), "max": max(most)}
    watts = [each.watts.total for each in nodes.values() if each.watts]
    unknown = dict.fromkeys(names.values())
    return fields and {"nodes": len(nodes), "watts": round(sum(watts), 1) if watts else None} | unknown | fields


def _spread(readings: Iterable[float]) -> SensorRange | None:
    values = [round(each, 1) for each in readings]
    return SensorRange(len(values), round(sum(values), 1), min(values), max(values)) if values else None
