"""Sums up a node's sensors in a few numbers, which are compared between nodes and added up for the event log."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median, median_low
from typing import Any, NamedTuple

from phalanx.health.scans import MIN_PEERS
from phalanx.health.sensors import GPU, SensorSample
from phalanx.health.telemetry import HOTTER, LIMIT_FALL, TURNING_RPM, TelemetryAnomaly, known, like_load

MAX_ANOMALIES = 4
_EVENT_FIELDS = {
    "watts": "device_watts",
    "celsius": "device_celsius",
    "chassis_celsius": "chassis_celsius",
    "rpm": "fan_rpm",
}


class SensorRange(NamedTuple):
    """The count, the sum and the extremes of one reading over a node's parts."""

    number: int
    total: float
    least: float
    most: float


@dataclass(frozen=True)
class TelemetrySummary:
    """What a node's heartbeat carries of its sensors. `watts` and `celsius` are those of its GPUs."""

    make: int
    """This is equal on nodes that have the same sensors."""
    watts: SensorRange | None
    celsius: SensorRange | None
    chassis_celsius: SensorRange | None
    rpm: SensorRange | None
    """Only the fans that turn count."""
    limit_watts: float | None
    anomalies: list[TelemetryAnomaly]


def summarise(sample: SensorSample, anomalies: list[TelemetryAnomaly]) -> TelemetrySummary:
    celsius = known(sample, "celsius")
    return TelemetrySummary(
        make=zlib.crc32(" ".join(sorted(sample)).encode()),
        watts=_range(known(sample, "watts").values()),
        celsius=_range(value for part, value in celsius.items() if part.startswith(GPU)),
        chassis_celsius=_range(value for part, value in celsius.items() if not part.startswith(GPU)),
        rpm=_range(value for value in known(sample, "rpm").values() if value >= TURNING_RPM),
        limit_watts=min(known(sample, "limit_watts").values(), default=None),
        anomalies=anomalies[:MAX_ANOMALIES],
    )


def against_peers(nodes: Mapping[str, TelemetrySummary]) -> Iterator[tuple[str, TelemetryAnomaly]]:
    """Compares nodes that train together, to find what was wrong from the start or came too slowly to be a trend."""
    makes: dict[int, dict[str, TelemetrySummary]] = defaultdict(dict)
    for name, telemetry in nodes.items():
        makes[telemetry.make][name] = telemetry
    for peers in makes.values():
        if len(peers) >= MIN_PEERS:
            yield from _outliers(peers)


def totals(nodes: Mapping[str, TelemetrySummary]) -> dict[str, Any]:
    """Gives the fields of a `telemetry` event, whose size does not depend on the job's, or none if nothing is known."""
    fields: dict[str, Any] = {}
    for reading, field in _EVENT_FIELDS.items():
        ranges = [getattr(node, reading) for node in nodes.values()]
        fields[field] = _merged([each for each in ranges if each])
    if not any(fields.values()):
        return {}
    watts = [node.watts.total for node in nodes.values() if node.watts]
    return {"nodes": len(nodes), "watts": round(sum(watts), 1) if watts else None, **fields}


def _outliers(peers: dict[str, TelemetrySummary]) -> Iterator[tuple[str, TelemetryAnomaly]]:
    fans = {name: node.rpm.number if node.rpm else 0 for name, node in peers.items()}
    limits = {name: node.limit_watts for name, node in peers.items() if node.limit_watts}
    hottest, watts = {}, {}
    for name, node in peers.items():
        if node.celsius and node.watts:
            hottest[name], watts[name] = node.celsius.most, node.watts.total
    usual_fans, usual_limit = median_low(fans.values()), median(limits.values() or [0])
    usual_heat, usual_watts = median(hottest.values() or [0]), median(watts.values() or [0])
    for name in peers:
        if fans[name] < usual_fans:
            text = f"{fans[name]} of its fans turn, and {usual_fans} on its peers."
            yield name, TelemetryAnomaly("fans", "thermal", text)
        if name in limits and limits[name] < LIMIT_FALL * usual_limit:
            text = f"A GPU is limited to {limits[name]:.0f} W, and its peers' to {usual_limit:.0f}."
            yield name, TelemetryAnomaly("limit", "power", text)
        if name in hottest and hottest[name] > usual_heat + HOTTER and like_load(watts[name], usual_watts):
            text = f"Its hottest GPU is at {hottest[name]:.0f} C, and its peers' at {usual_heat:.0f}."
            yield name, TelemetryAnomaly("heat", "thermal", text)


def _range(readings: Iterable[float]) -> SensorRange | None:
    values = [round(each, 1) for each in readings]
    return SensorRange(len(values), round(sum(values), 1), min(values), max(values)) if values else None


def _merged(ranges: list[SensorRange]) -> dict[str, float] | None:
    if not ranges:
        return None
    count = sum(each.number for each in ranges)
    return {
        "count": count,
        "mean": round(sum(each.total for each in ranges) / count, 1),
        "min": min(each.least for each in ranges),
        "max": max(each.most for each in ranges),
    }
