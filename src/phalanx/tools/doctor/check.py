"""Starts the ranks of `phalanx doctor`, and turns their readings into faults, notes and a `Hardware`."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import median

from phalanx.errors import InputError
from phalanx.health.scans import Scan, of_node
from phalanx.health.sensors import SensorSample
from phalanx.plan.cluster.hardware import AttentionRate, Hardware, Link, MatmulRate
from phalanx.plan.cluster.this_machine import cores, guess_hardware
from phalanx.runtime.agent.telemetry import TelemetryReader
from phalanx.runtime.process.devices import Devices, find_devices
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.launch import launch
from phalanx.tools.doctor.readings import AttentionCase, Case, DoctorReadings, MatmulCase

WORKER = "phalanx.tools.doctor.worker"
MAX_CPU_RANKS = 8
SLOW = 0.8
"""A rank below this share of the median's speed is named."""


@dataclass(frozen=True)
class NodeDiagnosis:
    """A node's measured hardware, with its faults and notes. The node has passed if there are no faults."""

    device: str
    ranks: int
    hardware: Hardware
    faults: list[str]
    notes: list[str]
    scan: Scan
    telemetry: SensorSample = field(default_factory=dict)


def examine_node(device: str, ranks: int | None, seconds: float) -> NodeDiagnosis:
    with ForkServer() as server:
        devices = find_devices(device, server)
        ranks = ranks or devices.count or min(max(2, cores()), MAX_CPU_RANKS)
        if devices.count is not None and devices.count < ranks:
            fix = f"Use --ranks {devices.count}" if devices.count else "Use --device cpu"
            raise InputError(f"PyTorch finds {devices.count} {devices.type} devices on this node. {fix}.")
        with closing(TelemetryReader(devices.uuids[:ranks])) as telemetry_reader:
            by_rank = launch(ranks, f"{WORKER}:examine", seconds, device_type=devices.type, threads=1, server=server)
            telemetry = telemetry_reader.read(busy=True, now=0)
    found = diagnose(devices, by_rank)
    anomalies = telemetry.anomalies if telemetry else []
    faults = [*found.faults, *(anomaly.text.rstrip(".") for anomaly in anomalies if anomaly.severe)]
    notes = [*found.notes, *(anomaly.text for anomaly in anomalies if not anomaly.severe)]
    return replace(found, faults=faults, notes=notes, telemetry=telemetry_reader.sample)


def diagnose(devices: Devices, by_rank: list[DoctorReadings]) -> NodeDiagnosis:
    shared = [case for case in by_rank[0].rates if all(case in readings.rates for readings in by_rank)]
    rates = {case: min(readings.rates[case] for readings in by_rank) for case in shared}  # The slowest sets the pace.
    faults = [f"rank {rank}: {fault}" for rank, readings in enumerate(by_rank) for fault in readings.faults]
    scan = of_node({f"rank {rank}": readings.scan for rank, readings in enumerate(by_rank)})
    faults += scan.faults
    matmuls = [case for case in shared if isinstance(case, MatmulCase)]
    medians = {case: median(readings.rates[case] for readings in by_rank) for case in matmuls}
    speeds = [median(readings.rates[case] / medians[case] for case in matmuls) for readings in by_rank]
    notes = [
        f"Rank {rank} multiplies at {speed:.0%} of the median rank's speed, and the others will wait for it."
        for rank, speed in enumerate(speeds)
        if speed < SLOW
    ]
    notes += dict.fromkeys(note for readings in by_rank for note in readings.notes)
    if len(by_rank) == 1:
        notes.append("One rank has no link to measure, so node_link is an assumption.")
    if devices.type != "cpu":
        notes.append("The network between nodes was not measured. Edit rail_link in the file to match yours.")
    guess = guess_hardware(devices.type, devices.count, devices.name, devices.memory_bytes)
    return NodeDiagnosis(devices.name or devices.type, len(by_rank), _measured(guess, rates), faults, notes, scan)


def _measured(guess: Hardware, exact_rates: dict[Case, float]) -> Hardware:
    rates = {case: _rounded(rate) for case, rate in exact_rates.items()}
    matmuls = tuple(MatmulRate(**case._asdict(), flops=rates[case]) for case in rates if isinstance(case, MatmulCase))
    attention = tuple(
        AttentionRate(**case._asdict(), flops=rates[case]) for case in rates if isinstance(case, AttentionCase)
    )
    best = {rate.precision: rate.flops for rate in sorted(matmuls, key=lambda rate: rate.flops)}
    link = guess.node_link
    if "latency" in rates:
        link = Link(rates["bandwidth"], _rounded(1 / exact_rates["latency"]))
    return replace(
        guess,
        name="local",
        # MFU is measured against the vendor's peak, where the device is one that has a known peak.
        bf16_flops=max(guess.bf16_flops, best["bf16"]) if guess.best_matmul_flops else best["bf16"],
        best_matmul_flops=None if guess.on_cpu else best["bf16"],
        fp32_flops=best["fp32"],
        fp64_flops=best.get("fp64"),
        matmuls=matmuls,
        attention=attention,
        memory_bandwidth=rates["memory"],
        op_seconds=_rounded(1 / exact_rates["operators"]),
        node_link=link,
    )


def _rounded(figure: float) -> float:
    return float(f"{figure:.3g}")
