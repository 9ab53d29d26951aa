"""The coordinator's CPU time and message sizes with thousands of simulated nodes. No socket or rank is involved.

Each status and order passes through the JSON that the wire uses. Signing, threads and the network are not counted.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pydantic import TypeAdapter
from rich import box
from rich.console import Console
from rich.table import Table

from phalanx.health.flight_recorder import CollectiveCall, FlightRecord
from phalanx.runtime.agent.state import AgentState
from phalanx.runtime.coordinator.coordinator import Coordinator
from phalanx.runtime.coordinator.event_buffer import LogEvent
from phalanx.runtime.coordinator.membership import partner_place
from phalanx.runtime.coordinator.rendezvous_timer import ElasticConfig
from phalanx.runtime.process.flight_recorder import LATEST_CALLS
from phalanx.runtime.protocol import Failure, Heartbeat, HeartbeatReply, SnapshotShardId

RANKS = 8
STATUS, ORDER = TypeAdapter(Heartbeat), TypeAdapter(HeartbeatReply)
STACK = '  File "phalanx/train/engine.py", line 100, in gradients\n    loss.backward()\n' * 12


@dataclass
class Node:
    name: str
    member: AgentState = field(default_factory=AgentState)
    running: bool = False
    overdue: bool = False
    stuck: int | None = None
    failures: list[Failure] = field(default_factory=list)

    def status(self, now: float) -> Heartbeat:
        member = self.member
        self.running &= member.may_run(now)
        idle = member.generation > 0 and not self.running
        evidence = idle and member.judged < member.generation
        places = (member.place, partner_place(member.place, member.nodes)) if idle else ()
        parts = [(step, rank) for place in places for rank in _ranks(place) for step in (1000, 1001)]
        return Heartbeat(
            name=self.name,
            incarnation="0" * 32,
            sent=now,
            address=(self.name, 29400),
            overdue=self.overdue,
            failures=self.failures if evidence else [],
            flights=[self._flight(rank) for rank in _ranks(member.place)] if evidence else [],
            held=[SnapshotShardId(member.generation, step, member.nodes * RANKS, rank) for step, rank in parts],
            **member.fields(self.running),
        )

    def obey(self, order: HeartbeatReply, now: float) -> None:
        self.member.hear(order)
        if order.start and self.member.begin(order.start, now):
            self.running = True

    def _flight(self, rank: int) -> FlightRecord:
        everyone, last = (0, self.member.nodes * RANKS, 1), 5000 - (rank == self.stuck)
        calls = tuple(
            CollectiveCall(
                "group 0", everyone, n, "all_reduce", "4096 x float32", "gradients in train/engine.py:100", n == 5000
            )
            for n in range(last - LATEST_CALLS + 1, last + 1)
        )
        return FlightRecord(rank, "training", False, STACK, {"group 0": last}, calls)


def _ranks(place: int) -> range:
    return range(place * RANKS, (place + 1) * RANKS)


class Job:
    def __init__(self, nodes: int) -> None:
        self.nodes = [Node(f"10.0.{index // 250}.{index % 250}") for index in range(nodes + 1)]
        self.coordinator = Coordinator(ElasticConfig((nodes - 1, nodes), 1, RANKS, 600), self.nodes[0].name, 1, now=0)
        self.now, self.incidents = 0.0, []
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.bytes: dict[str, list[int]] = defaultdict(list)

    def round(self) -> None:
        """Every node reports once, and the coordinator ticks."""
        self.now += 1
        for node in self.nodes:
            sent = STATUS.dump_json(node.status(self.now))
            with self._timed("status"):
                self.coordinator.hear(STATUS.validate_json(sent), self.now)
                answer = ORDER.dump_json(self.coordinator.order(node.name))
            self.bytes["status"].append(len(sent))
            self.bytes["order"].append(len(answer))
            node.obey(ORDER.validate_json(answer), self.now)
        with self._timed("tick"):
            commands = self.coordinator.tick(self.now)
        self.incidents += [each.fields for each in commands if isinstance(each, LogEvent) and each.event == "incident"]

    def regroup(self, nodes: int) -> None:
        before = self.coordinator.number
        for _ in range(10):
            self.round()
            if sum(node.running and node.member.generation > before for node in self.nodes) == nodes:
                return
        raise RuntimeError(f"{nodes} nodes did not start.")

    def lose_a_node(self) -> None:
        self.coordinator.lose(self.nodes.pop(len(self.nodes) // 2).name, "closed its connection")

    def row(self, label: str) -> list[str]:
        statuses, ticks = self.seconds.pop("status"), self.seconds.pop("tick")
        up, down = self.bytes.pop("status"), self.bytes.pop("order")
        times = [f"{sum(statuses) + sum(ticks):.2f}", f"{sum(statuses) / len(statuses) * 1e6:,.0f}"]
        sizes = [f"{max(up):,}", f"{max(down):,}", f"{(sum(up) + sum(down)) / 1e6:,.1f}"]
        return [label, str(len(ticks)), *times, f"{max(ticks) * 1e3:,.1f}", *sizes]

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds[what].append(time.thread_time() - began)


def measure(nodes: int) -> Iterator[list[str]]:
    job = Job(nodes)
    job.regroup(nodes)
    yield job.row("first start")
    job.round()
    job.row("")
    job.round()
    yield job.row("training")
    job.nodes[3].stuck = culprit = _ranks(job.nodes[3].member.place)[5]
    for node in job.nodes:
        node.overdue = True
    job.round()
    for node in job.nodes:
        node.overdue = False
    job.regroup(nodes)
    if job.incidents[0].get("rank") != culprit:
        raise RuntimeError(f"The hang was not put down to rank {culprit}: {job.incidents}")
    job.nodes[3].stuck = None
    yield job.row("hang")
    job.lose_a_node()
    job.regroup(nodes)
    yield job.row("spare takes over")
    job.lose_a_node()
    job.regroup(nodes - 1)
    yield job.row("shrink")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[2048], help=f"each has {RANKS} ranks")
    for nodes in parser.parse_args().nodes:
        headings = "rounds", "CPU s", "µs a status", "longest tick, ms", "status, B", "order, B", "all messages, MB"
        table = Table("", *headings, title=f"{nodes:,} simulated nodes; sizes are the largest", box=box.SIMPLE)
        for row in measure(nodes):
            table.add_row(*row)
        Console(width=130).print(table)


if __name__ == "__main__":
    main()
