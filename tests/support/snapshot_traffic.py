"""Runs two nodes' snapshot stores on a shaped link, with heartbeats beside their traffic. Prints what it measured, as
JSON.

    python tests/support/snapshot_traffic.py MEGABITS_A_SECOND MEGABYTES_A_RANK

It makes a network with `scripts/network`, and so needs root. Node 0 copies its ranks' snapshots to node 1, and then
fetches them back as a recovery does. The heartbeats share the stores' processes, as an agent's do.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from phalanx.runtime.protocol import SnapshotShardId
from phalanx.runtime.rendezvous.wire import Channel, Port
from phalanx.runtime.snapshots import BufferLabel, SnapshotOffer, SnapshotStore

NETWORK = Path(__file__).parents[2] / "scripts" / "network"
ADDRESSES = [("10.77.0.1", 29400), ("10.77.1.1", 29400)]
RANKS, SECRET = 8, b"s" * 32


def measure(megabits, megabytes):
    """Returns None if no network can be made here."""
    name = f"traffic{os.getpid()}"
    if subprocess.run([NETWORK, "start", name, "2", "1", f"{megabits}mbit"], check=False).returncode:
        return None

    def on_node(node):
        arguments = map(str, (megabits, megabytes, name, node))
        return [NETWORK, "run", name, str(node), sys.executable, __file__, *arguments]

    try:
        for node in (0, 1):
            # The queue is the switch's, which a sender cannot see. Reno fills it at once, and Cubic in the end.
            inside = ["-n", f"phalanx-{name}-{node}"]
            subprocess.run(["tc", *inside, "qdisc", "delete", "dev", "rail0", "root"], check=True)
            route = ["route", "change", ADDRESSES[1 - node][0], "dev", "rail0", "congctl", "reno"]
            subprocess.run(["ip", *inside, *route], check=True)
        with subprocess.Popen(on_node(1), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as partner:
            partner.stdout.readline()
            return json.loads(subprocess.run(on_node(0), stdout=subprocess.PIPE, check=True, timeout=200).stdout)
    finally:
        subprocess.run([NETWORK, "stop", name], check=True)


def queued_bytes(name):
    """Returns the kernel's own count, for the switch's longest queue."""
    shown = subprocess.check_output(["tc", "-n", f"phalanx-{name}-switch", "-s", "-j", "qdisc", "show"])
    return max(queue["backlog"] for queue in json.loads(shown))


def start_snapshot_store(node):
    def echo(channel):
        while True:
            channel.send(channel.receive(str))

    snapshot_store, port = SnapshotStore(RANKS), Port(ADDRESSES[node], SECRET)
    snapshot_store.serve(port, SECRET)
    port.services["heartbeat"] = echo
    return snapshot_store


def watch(work, name, line_seconds):
    """Runs `work` for every rank at once."""
    delays, queues = [], []

    def sample_queues():
        while not all(each.done() for each in working):
            queues.append(queued_bytes(name))
            time.sleep(0.03)

    with Channel.to(ADDRESSES[1], SECRET) as channel, ThreadPoolExecutor(RANKS + 1) as pool:
        channel.send("heartbeat")
        began = time.monotonic()
        working = [pool.submit(work, rank) for rank in range(RANKS)]
        sampling = pool.submit(sample_queues)
        while not sampling.done():
            sent = time.monotonic()
            channel.send("status")
            channel.receive(str)
            delays.append(time.monotonic() - sent)
            time.sleep(0.02)
        seconds = max(each.result() for each in working) - began
    return {"link_share": line_seconds / seconds, "longest_heartbeat": max(delays), "most_queued": max(queues)}


def drive(megabits, size, name):
    snapshot_store = start_snapshot_store(0)
    snapshot_store.partner, contents = ADDRESSES[1], os.urandom(size)
    for rank, (buffer, _) in enumerate(snapshot_store.own):
        buffer.body(size)[:] = contents
        buffer.seal(BufferLabel(SnapshotShardId(1, 1, RANKS, rank), size - 1, 1, buffer.checksum(size)))

    def copy(rank):
        snapshot_store.replicate(SnapshotShardId(1, 1, RANKS, rank), None)
        while not snapshot_store.own[rank][0].copied:
            time.sleep(0.01)
        return time.monotonic()

    def fetch(rank):
        with Channel.to(ADDRESSES[1], SECRET, seconds=60) as channel:
            channel.send("read")
            channel.send(SnapshotShardId(1, 1, RANKS, rank))
            channel.receive(SnapshotOffer)
            channel.send([0, size])
            channel.receive_bulk(memoryview(fetched := bytearray(size)))
        assert fetched == contents
        return time.monotonic()

    line_seconds = RANKS * size * 8 / (megabits * 1e6)
    return {"copy": watch(copy, name, line_seconds), "fetch": watch(fetch, name, line_seconds)}


if __name__ == "__main__":
    match sys.argv[1:]:
        case [megabits, megabytes]:
            print(json.dumps(measure(float(megabits), float(megabytes))))
        case [megabits, megabytes, name, "0"]:
            print(json.dumps(drive(float(megabits), int(float(megabytes) * 1e6), name)))
        case [_, _, _, "1"]:
            start_snapshot_store(1)
            print("listening", flush=True)
            sys.stdin.read()
