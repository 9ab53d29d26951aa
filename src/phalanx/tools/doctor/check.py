"""Starts the ranks, and turns their readings into a verdict and a `Hardware`."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import median

from phalanx.errors import InputError
from phalanx.health.scans import Scan, of_node
from phalanx.health.sensors import Sample
from phalanx.plan.cluster.hardware import AttentionRate, Hardware, Link, MatmulRate
from phalanx.plan.cluster.this_machine import cores, guess_hardware
from phalanx.runtime.agent.telemetry import TelemetryReader
from phalanx.runtime.process.devices import Devices, find_devices
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.launch import launch
from phalanx.tools.doctor.readings import DoctorReadings, Key

WORKER = "phalanx.tools.doctor.worker"
MOST_CPU_RANKS = 8
SLOW = 0.8
"""A rank below this share of the median's speed is named."""


@dataclass(frozen=True)
class NodeDiagnosis:
    device: str
    ranks: int
    hardware: Hardware
    faults: list[str]
    notes: list[str]
    scan: Scan
    telemetry: Sample = field(default_factory=dict)


def examine_node(device: str, ranks: int | None, seconds: float) -> NodeDiagnosis:
    with ForkServer() as server:
        devices = find_devices(device, server)
        ranks = ranks or devices.count or min(max(2, cores()), MOST_CPU_RANKS)
        if devices.count is not None and devices.count < ranks:
            fix = f"Use --ranks {devices.count}" if devices.count else "Use --device cpu"
            raise InputError(f"PyTorch finds {devices.count} {devices.type} devices on this node. {fix}.")
        with closing(TelemetryReader(devices.uuids[:ranks])) as telemetry_reader:
            by_rank = launch(ranks, f"{WORKER}:examine", seconds, device_type=devices.type, threads=1, server=server)
            telemetry = telemetry_reader.read(busy=True, now=0)
    found = diagnose(devices, by_rank)
    for symptom in telemetry.anomalies if telemetry else ():
        if symptom.severe:
            found.faults.append(symptom.text.rstrip("."))
        else:
            found.notes.append(symptom.text)
    return replace(found, telemetry=telemetry_reader.sample)


def diagnose(devices: Devices, by_rank: list[DoctorReadings]) -> NodeDiagnosis:
    shared = [key for key in by_rank[0].rates if all(key in readings.rates for readings in by_rank)]
    rates = {key: min(readings.rates[key] for readings in by_rank) for key in shared}  # The slowest sets the pace.
    faults = [f"rank {rank}: {fault}" for rank, readings in enumerate(by_rank) for fault in readings.faults]
    scan = of_node({f"rank {rank}": readings.scan for rank, readings in enumerate(by_rank)})
    faults += scan.faults
    matmuls = [key for key in shared if key[0] == "matmul"]
    usual = {key: median(readings.rates[key] for readings in by_rank) for key in matmuls}
    speeds = [median(readings.rates[key] / usual[key] for key in matmuls) for readings in by_rank]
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


def _measured(guess: Hardware, exact_rates: dict[Key, float]) -> Hardware:
    rates = {key: _rounded(rate) for key, rate in exact_rates.items()}
    matmuls = tuple(MatmulRate(*key[1:], rate) for key, rate in rates.items() if key[0] == "matmul")  # type: ignore[arg-type,call-arg]
    attention = tuple(
        AttentionRate(*key[1:4], rate, *key[4:])  # type: ignore[arg-type,call-arg]
        for key, rate in rates.items()
        if key[0] == "attention"
    )
    best = {rate.precision: rate.flops for rate in sorted(matmuls, key=lambda rate: rate.flops)}
    link = guess.node_link
    if ("latency",) in rates:
        link = Link(rates["bandwidth",], _rounded(1 / exact_rates["latency",]))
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
        memory_bandwidth=rates["memory",],
        op_seconds=_rounded(1 / exact_rates["operators",]),
        node_link=link,
    )


def _rounded(figure: float) -> float:
    return float(f"{figure:.3g}")
