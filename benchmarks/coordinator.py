"""The coordinator's CPU time and message sizes with thousands of simulated nodes. No socket or rank is involved.

Each heartbeat and reply passes through the JSON that the wire uses. Signing, threads and the network are not counted.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import TypeAdapter
from rich import box
from rich.console import Console
from rich.table import Table

from phalanx.health.flight_recorder import CollectiveCall, FlightRecord
from phalanx.runtime.coordinator.coordinator import Coordinator
from phalanx.runtime.coordinator.event_buffer import LogEvent
from phalanx.runtime.coordinator.rank_assignment import partner_node_rank
from phalanx.runtime.coordinator.rendezvous_timer import ElasticConfig
from phalanx.runtime.process.flight_recorder import LATEST_CALLS
from phalanx.runtime.protocol import Heartbeat, HeartbeatReply, SnapshotShardId, Start
from phalanx.tools.drill.simulated_node import SimulatedNode, SimulatedWorkers

RANKS = 8
HEARTBEAT, REPLY = TypeAdapter(Heartbeat), TypeAdapter(HeartbeatReply)
SITE = "gradients in train/engine.py:100"
STACK = '  File "phalanx/train/engine.py", line 100, in gradients\n    loss.backward()\n' * 12


class Node(SimulatedNode):
    """A node whose heartbeats have the size of real ones."""

    def __init__(self, name: str) -> None:
        super().__init__(name, (name, 29400), self._start_ranks, now=0.0)
        self.nodes = 0

    def next_heartbeat(self, now: float) -> Heartbeat:
        return self.heartbeat(now, [] if self.running else self._snapshot_shards())

    def record_flights(self, stuck: int | None = None) -> None:
        """Makes flight records in which every rank waits in one collective, which the `stuck` rank has not reached."""
        everyone, self.workers.flight_records = (0, self.nodes * RANKS, 1), []
        for rank in _ranks(self.state.node_rank):
            last = 4999 if rank == stuck else 5000
            calls = tuple(
                CollectiveCall("group 0", everyone, number, "all_reduce", "4096 x float32", SITE, number == 5000)
                for number in range(last - LATEST_CALLS + 1, last + 1)
            )
            self.workers.flight_records.append(FlightRecord(rank, "training", False, STACK, {"group 0": last}, calls))

    def _start_ranks(self, start: Start) -> SimulatedWorkers:
        self.nodes, self.workers = start.nodes, SimulatedWorkers()
        self.record_flights()
        return self.workers

    def _snapshot_shards(self) -> list[SnapshotShardId]:
        if not self.nodes:
            return []
        own = self.state.node_rank
        ranks = [*_ranks(own), *_ranks(partner_node_rank(own, self.nodes))]
        generation, world_size = self.state.generation, self.nodes * RANKS
        return [SnapshotShardId(generation, step, world_size, rank) for rank in ranks for step in (1000, 1001)]


def _ranks(node_rank: int) -> range:
    return range(node_rank * RANKS, (node_rank + 1) * RANKS)


class Job:
    def __init__(self, nodes: int) -> None:
        self.nodes = [Node(f"10.0.{index // 250}.{index % 250}") for index in range(nodes + 1)]
        self.coordinator = Coordinator(ElasticConfig((nodes - 1, nodes), 1, RANKS, 600), self.nodes[0].name, 1, now=0)
        self.now, self.incidents = 0.0, []
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.bytes: dict[str, list[int]] = defaultdict(list)

    def round(self) -> None:
        """Has every node report once, and the coordinator tick."""
        self.now += 1
        for node in self.nodes:
            sent = HEARTBEAT.dump_json(node.next_heartbeat(self.now))
            with self._timed("heartbeat"):
                self.coordinator.receive(HEARTBEAT.validate_json(sent), self.now)
                answer = REPLY.dump_json(self.coordinator.reply(node.name))
            self.bytes["heartbeat"].append(len(sent))
            self.bytes["reply"].append(len(answer))
            node.state.receive(REPLY.validate_json(answer), self.now)
        with self._timed("tick"):
            commands = self.coordinator.tick(self.now)
        self.incidents += [each.fields for each in commands if isinstance(each, LogEvent) and each.event == "incident"]

    def regroup(self, nodes: int) -> None:
        before = self.coordinator.number
        for _ in range(10):
            self.round()
            if sum(node.running and node.state.generation > before for node in self.nodes) == nodes:
                return
        raise RuntimeError(f"{nodes} nodes did not start.")

    def lose_a_node(self) -> None:
        self.coordinator.lose_node(self.nodes.pop(len(self.nodes) // 2).name, "closed its connection")

    def row(self, label: str) -> list[str]:
        heartbeats, ticks = self.seconds.pop("heartbeat"), self.seconds.pop("tick")
        up, down = self.bytes.pop("heartbeat"), self.bytes.pop("reply")
        times = [f"{sum(heartbeats) + sum(ticks):.2f}", f"{sum(heartbeats) / len(heartbeats) * 1e6:,.0f}"]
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
    culprit = _ranks(job.nodes[3].state.node_rank)[5]
    job.nodes[3].record_flights(stuck=culprit)
    for node in job.nodes:
        node.workers.overdue = True
    job.round()
    job.regroup(nodes)
    if job.incidents[0].get("rank") != culprit:
        raise RuntimeError(f"The hang was not put down to rank {culprit}: {job.incidents}")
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
        headings = (
            "rounds",
            "CPU s",
            "µs a heartbeat",
            "longest tick, ms",
            "heartbeat, B",
            "reply, B",
            "all messages, MB",
        )
        table = Table("", *headings, title=f"{nodes:,} simulated nodes; sizes are the largest", box=box.SIMPLE)
        for row in measure(nodes):
            table.add_row(*row)
        Console(width=130).print(table)


if __name__ == "__main__":
    main()
