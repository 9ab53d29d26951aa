"""What agents and their coordinator tell each other.

Each message states all that its sender is or wants, and none is a change to apply. So any of them may be lost,
repeated or overtaken.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from phalanx.health.flight_recorder import FlightRecord
from phalanx.health.scans import Scan
from phalanx.health.telemetry import TelemetrySummary

Address = tuple[str, int]

LEASE_SECONDS = 8.0
"""An agent kills its ranks this long after sending the last status that was answered."""
LOST_SECONDS = 10.0
"""A node that is silent for this long is lost. It is longer than the lease, so that node's ranks are dead by then."""


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    kind: Literal[
        "input",
        "run",
        "unsound",
        "death",
        "error",
        "lost peer",
        "bad device",
        "device memory",
        "host memory",
        "oom kill",
    ]
    """Phalanx's own three errors; a signal or a bare exit; any other exception; the mere absence of another rank; the
    ranks' verdict that `rank` computes wrongly, whichever of them tells of it; an allocation that failed; the
    kernel's kill for lack of host memory."""


OUT_OF_MEMORY = ("device memory", "host memory", "oom kill")


@dataclass(frozen=True)
class SnapshotShardId:
    """One rank's part of a snapshot. Parts belong together only if generation and step both match."""

    generation: int
    step: int
    ranks: int
    rank: int


@dataclass(frozen=True)
class CompleteSnapshot:
    """A snapshot of which every part is in some node's memory."""

    generation: int
    step: int
    ranks: int
    holders: dict[int, list[Address]]


@dataclass(frozen=True)
class CoordinatorHistory:
    """What the coordinator has learnt. Agents carry it to its successor."""

    strikes: dict[str, list[float]] = field(default_factory=dict)
    """The ages of each node's recent failures, in seconds."""
    furthest_step: int = 0
    without_progress: list[tuple[str, int | None]] = field(default_factory=list)
    """The kind and the rank of each failure since `furthest_step` was reached."""
    deprioritised: list[str] = field(default_factory=list)
    flips: dict[str, int] = field(default_factory=dict)
    """How many wrong results each node has had that did not repeat."""
    swapped_place: int | None = None
    """Where a slow node was last replaced."""


@dataclass(frozen=True)
class Inputs:
    """A node's data, tokenizer and model config: a digest of each, or why it cannot open them."""

    contents: dict[str, str] = field(default_factory=dict)
    refusal: str = ""


@dataclass(frozen=True)
class Start:
    generation: int
    nodes: int
    place: int
    store: Address
    snapshots: list[CompleteSnapshot]
    """Best first."""
    save_only: bool
    """These ranks only write a snapshot to disk, and may be on any number of nodes."""
    history: CoordinatorHistory
    failures: int
    watched_seconds: float
    """The run has had `failures` in this much time."""
    probe: list[Address] = field(default_factory=list)
    """Members to call, while a dead link may be why the run gets no further."""


@dataclass(frozen=True)
class JobOutcome:
    status: Literal["finished", "stopped", "failed", "refused"]
    message: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    too_few_nodes: bool = False
    excluded: bool = False
    """Only this node has failed."""
    out_of_memory: str | None = None
    """One of `OUT_OF_MEMORY`, if that ended the run."""
    nodes: int = 0
    """On how many nodes it ran out of memory."""


@dataclass(frozen=True, kw_only=True)
class HeartbeatReply:
    coordinator: str
    answers: float
    """The `sent` of the status that this answers."""
    floor: int
    """No generation up to this one may run."""
    judged: int
    """No more evidence is wanted on generations up to this one."""
    membership: int
    start: Start | None = None
    partner: Address | None = None
    """Where this node's snapshots are copied."""
    stop: bool = False
    standing_by: bool = False
    """A generation runs without this node."""
    end: JobOutcome | None = None
    pause: float = 0.1
    """How soon to report again if nothing changes."""
    barred: list[str] = field(default_factory=list)
    """Told only to a node without ranks that lacks some of it. Agents carry it to the next coordinator."""
    scan_after: int = 0
    """This generation hung with no suspect, so the node must scan its devices before the next."""


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    name: str
    incarnation: str
    """Tells an agent from an earlier one of the same name."""
    hardware: str = ""
    """What a bar is held against, where a name may pass from one machine to another. Otherwise that is the name."""
    sent: float
    """By the sender's own clock."""
    address: Address
    store_port: int = 0
    warm: bool = True
    inputs: Inputs | None = None
    leaving: str | None = None
    """The signal that asked this node to stop."""
    floor: int = 0
    generation: int = 0
    """The last in which this node had ranks."""
    place: int = 0
    nodes: int = 0
    running: bool = False
    overdue: bool = False
    frozen: bool = False
    result: Literal["finished", "stopped"] | None = None
    failures: list[Failure] = field(default_factory=list)
    flights: list[FlightRecord] = field(default_factory=list)
    unreachable: list[Address] = field(default_factory=list)
    held: list[SnapshotShardId] = field(default_factory=list)
    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    coordinator: str | None = None
    """The last that it heard from, which then had `membership` nodes."""
    membership: int = 0
    history: CoordinatorHistory | None = None
    barred: list[str] = field(default_factory=list)
    scan: Scan | None = None
    scanning: bool = False
    """The next generation should wait for the result."""
    scan_after: int = 0
    """The last such order that it has heard."""
    telemetry: TelemetrySummary | None = None
