"""Starts the ranks, and turns their readings into a verdict and a `Hardware`.

Compares this node's scan with those that `phalanx doctor --json` printed on other nodes.
"""

from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import BaseModel, ValidationError

from phalanx.errors import InputError
from phalanx.health.scans import FEWEST_PEERS, Scan, of_node, slow, wrong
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
    for symptom in telemetry.symptoms if telemetry else ():
        if symptom.grave:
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


HERE = "this node"


class _Saved(BaseModel):
    version: Literal[1]
    node: str
    scan: Scan


def read_peers(files: list[Path], own_name: str) -> dict[str, Scan]:
    """By node, so that each has one vote. This node's own earlier result has none."""
    peers = {}
    for file in files:
        try:
            saved = _Saved.model_validate_json(file.read_bytes())
        except (OSError, ValidationError) as error:
            why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "holds no result of a scan"
            raise InputError(
                f"--peers: {file} {why}. Write it on a peer with `phalanx doctor --json > FILE`."
            ) from None
        peers[saved.node] = saved.scan
    return {name: scan for name, scan in peers.items() if name != own_name}


def compare(own: Scan, peers: dict[str, Scan]) -> tuple[list[str], list[str]]:
    """Returns this node's faults, and notes."""
    alike = {f"Node {name}": scan for name, scan in peers.items() if scan.make == own.make}
    everyone = alike | {HERE: own}
    outliers = slow(everyone) | wrong(everyone)
    fault = outliers.pop(HERE, None)
    agreeing = sum(scan.digest == own.digest for scan in alike.values())
    notes = [f"{len(alike)} of {len(peers)} peers have this hardware and software, and {agreeing} gave the same bits."]
    if len(everyone) < FEWEST_PEERS:
        notes.append(f"It takes {FEWEST_PEERS - 1} such peers to judge a node.")
    notes += [f"{name} is suspect: {why}." for name, why in outliers.items()]
    return [f"against its peers: {fault}"] if fault and not own.faults else [], notes
