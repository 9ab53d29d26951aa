"""Changed frames on a socket pair give the message that was sent or an OSError, even when they are signed again."""

import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import pytest
from fuzz.mutations import changed_bytes, changed_tree, seeds, within_memory
from pydantic import TypeAdapter

from phalanx.health.flight_recorder import FlightRecord
from phalanx.runtime.protocol import (
    CompleteSnapshot,
    CoordinatorHistory,
    Failure,
    Heartbeat,
    HeartbeatReply,
    JobOutcome,
    SnapshotShardId,
    Start,
)
from phalanx.runtime.rendezvous.wire import Channel

ADDRESS, HISTORY = ("node0", 1), CoordinatorHistory({"node0": [1.5]}, 7, [("death", None)])
MESSAGES = [
    Heartbeat(
        name="node0",
        incarnation="a",
        sent=1.5,
        address=ADDRESS,
        failures=[Failure(1, "lost", "death")],
        flight_records=[FlightRecord(1, "step", False, "", {"dp": 3}, ())],
        snapshot_shards=[SnapshotShardId(1, 2, 4, 0)],
        events=[("step", {"loss": 2.5})],
        history=HISTORY,
    ),
    HeartbeatReply(
        coordinator="node0",
        heartbeat_sent=1.5,
        fenced_generation=0,
        closed_generation=0,
        known_nodes=2,
        start=Start(1, 2, 0, ADDRESS, [CompleteSnapshot(1, 2, 4, {0: [ADDRESS]})], False, HISTORY, 0, 9.0),
        end=JobOutcome("finished"),
    ),
]


class Local(socket.socket):
    def setsockopt(self, *option):
        """A socket pair has none of TCP's options."""


@pytest.fixture
def linked():
    @contextmanager
    def link():
        near, far = (Local(fileno=end.detach()) for end in socket.socketpair())
        with near, far:
            calling = thread.submit(Channel, near, b"secret", True)
            receiver = Channel(far, b"secret", False)
            yield calling.result(), receiver

    with ThreadPoolExecutor(1) as thread:
        yield link


def frame(sender, body, length=None):
    head = (length or len(body)).to_bytes(4, "big")
    return head + sender._sign(head) + body + sender._sign(body)


def received(sender, receiver, content, kind):
    """None if it is refused."""
    sender.socket.sendall(content)
    sender.socket.shutdown(socket.SHUT_WR)
    try:
        return receiver.receive(kind)
    except ConnectionError:
        return None


@pytest.mark.parametrize("message", MESSAGES, ids=["heartbeat", "reply"])
def test_a_changed_message(linked, message):
    kind, body, outcomes = type(message), json.dumps(asdict(message)).encode(), Counter()
    adapter = TypeAdapter(kind)
    with linked() as (sender, receiver):
        assert received(sender, receiver, frame(sender, body), kind) == message
    with within_memory():
        for random in seeds(20):
            with linked() as (sender, receiver):
                assert received(sender, receiver, changed_bytes(frame(sender, body), random), kind) in (None, message)
        for random in seeds(50):
            tree = changed_tree(json.loads(body), random)
            changed = changed_bytes(body, random) if random.random() < 0.3 else json.dumps(tree).encode()
            with linked() as (sender, receiver):
                found = received(sender, receiver, frame(sender, changed), kind)
            outcomes[found is None] += 1
            if found is not None:  # Raises if any field is not of its declared type.
                adapter.dump_python(found, warnings="error")
    assert outcomes[True] and outcomes[False]


@pytest.mark.parametrize(("body", "length"), [(b"[" * 50_000, None), (b"1", 2**28)], ids=["deep", "long"])
def test_a_signed_frame_that_would_take_the_stack_or_the_memory(linked, body, length):
    with linked() as (sender, receiver), within_memory():
        assert received(sender, receiver, frame(sender, body, length), Heartbeat) is None
